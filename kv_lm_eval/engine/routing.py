"""The one attention function, and the calls that send a model through it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from kv_lm_eval.engine.kernels import AttentionRule
from kv_lm_eval.engine.recurrence import Recurrence, Runs
from kv_lm_eval.errors import UnsupportedModelError

IMPLEMENTATION = "kv_lm_eval"

# (layer, q, k, v, rule) -> (tokens, heads, d). q is (heads, tokens, d); k and v have KV heads.
Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionRule], Tensor]


class Pass(NamedTuple):
    """All that a forward pass needs beside its tokens."""

    positions: Tensor
    attend: Attend
    runs: Sequence[Runs]


def joined(passes: Sequence[Pass]) -> Pass:
    """One pass for the tokens of all, in turn."""
    sizes = [len(each.positions) for each in passes]

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        pieces = zip(passes, *(x.split(sizes, 1) for x in (q, k, v)), strict=True)
        return torch.cat([each.attend(layer, own_q, own_k, own_v, rule) for each, own_q, own_k, own_v in pieces])

    if len(passes) == 1:
        return passes[0]
    return Pass(torch.cat([each.positions for each in passes]), attend, [x for each in passes for x in each.runs])


# Some models pass no keyword argument on to their attention. Attention layers are numbered as they call.
_current_pass: ContextVar[tuple[Iterator[int], Attend]] = ContextVar("current_pass")


class _Finished(Exception):
    """Ends a forward pass whose remaining work nobody reads."""


def routed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    for name, extra in {"attention_mask": attention_mask, **extras}.items():
        if isinstance(extra, Tensor):
            raise UnsupportedModelError(f"its attention takes {name}, which the engine does not apply")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    rule = AttentionRule(scale, softcap, sliding_window or None, None if s_aux is None else s_aux.detach().flatten())
    layers, attend = _current_pass.get()
    with torch.autocast(query.device.type, enabled=False):  # under autocast, RoPE leaves q and k wider than v
        out = attend(next(layers), query[0].to(value.dtype), key[0].to(value.dtype), value[0], rule)
    return out[None], None


AttentionInterface.register(IMPLEMENTATION, routed_attention)


@contextmanager
def using_attention(model: Any, implementation: str) -> Iterator[None]:
    """Switches a model's attention and turns dropout off; afterwards the model is as it was."""
    config = model.config
    parts = {"": config} | {name: part for name in config.sub_configs if (part := getattr(config, name)) is not None}
    before = {name: part._attn_implementation for name, part in parts.items()}
    training = [module for module in model.modules() if module.training]
    try:
        model.eval()
        model.set_attn_implementation(implementation)
        yield
    finally:
        model.set_attn_implementation(before)
        for module in training:
            module.training = True


def input_device(model: Any) -> torch.device:
    """Where a model takes its tokens. One whose first weights are offloaded names no real device."""
    return model.device if model.device.type != "meta" else torch.device("cpu")


@dataclass(frozen=True)
class RoutedModel:
    """Runs packed tokens through a model that is `using_attention(model, IMPLEMENTATION)`."""

    model: Any
    layers: int  # that `feed` runs
    anchor: int | None = None  # a position added to every pass, to make LongRoPE choose its long frequencies
    plain_head: bool = False
    recurrence: Recurrence = field(default_factory=Recurrence)
    full_layers: frozenset[int] = frozenset()  # any window that these name spans all positions, and is dropped

    @cached_property
    def device(self) -> torch.device:
        return input_device(self.model)

    def tensor(self, values: Sequence[Any], dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def logits(self, tokens: Tensor, positions: Tensor, attend: Attend, runs: Sequence[Runs] | None = None) -> Tensor:
        """(tokens, vocabulary)."""
        if self.anchor is None:
            return self._forward(tokens, positions, attend, runs)

        def without_anchor(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
            return F.pad(attend(layer, q[:, :-1], k[:, :-1], v[:, :-1], rule), (0, 0, 0, 0, 0, 1))

        anchored = F.pad(tokens, (0, 1)), F.pad(positions, (0, 1), value=self.anchor)
        return self._forward(*anchored, without_anchor, runs)[:-1]

    def _forward(self, tokens: Tensor, positions: Tensor, attend: Attend, runs: Sequence[Runs] | None) -> Tensor:
        def without_idle_window(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
            return attend(
                layer, q, k, v, replace(rule, window=None) if rule.window and layer in self.full_layers else rule
            )

        before = _current_pass.set((count(), without_idle_window))
        try:
            with self.recurrence.mixing(runs):
                output = self.model(input_ids=tokens[None], position_ids=positions[None].long(), use_cache=False)
        finally:
            _current_pass.reset(before)
        return output.logits[0]

    def feed(self, tokens: Tensor, positions: Tensor, attend: Attend, runs: Sequence[Runs] | None = None) -> None:
        """Runs only until the last layer's attention has seen its keys and values, unless a mixer may follow it."""
        if self.recurrence:
            self.hidden(tokens, positions, attend, runs)
            return

        def until_last_layer(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
            out = attend(layer, q, k, v, rule)
            if layer == self.layers - 1:
                raise _Finished
            return out

        with suppress(_Finished):
            self.logits(tokens, positions, until_last_layer, runs)

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend, runs: Sequence[Runs] | None = None) -> Tensor:
        """What the head would get, (tokens, width). The head itself does not run."""
        captured = []

        def capture(_: Any, inputs: tuple[Tensor, ...]) -> None:
            captured.append(inputs[0][0, : len(tokens)])
            raise _Finished

        with self.model.get_output_embeddings().register_forward_pre_hook(capture), suppress(_Finished):
            self.logits(tokens, positions, attend, runs)
        return captured[0]

    def head(self, hidden: Tensor) -> Tensor:
        """Logits. Where the model scales or caps them, the states replace those of a one-token pass."""
        head = self.model.get_output_embeddings()
        if self.plain_head:
            return head(hidden)
        with head.register_forward_pre_hook(lambda *_: hidden[None]):
            return self._forward(self.tensor([0]), self.tensor([0]), ignore_context, runs=[])


def ignore_context(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
    return q.new_zeros(q.shape[1], q.shape[0], v.shape[-1])
