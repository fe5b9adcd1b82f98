"""What the engine knows about a model, and what a setting keeps of a context in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from kv_lm_eval.engine.recurrence import Recurrence
from kv_lm_eval.engine.results import CacheSize
from kv_lm_eval.errors import UnsupportedModelError, UsageError
from kv_lm_eval.methods import Budget, Setting
from kv_lm_eval.methods.kvzip import KVzip
from kv_lm_eval.methods.palu import Palu
from kv_lm_eval.methods.rotation import Rotation

POSITION_DTYPE = torch.int32


@dataclass(frozen=True)
class LayerShape:
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    softcap: float | None
    dtype: torch.dtype
    device: torch.device
    rotation: Rotation | None = None  # None where positions are not just a rotation of the keys

    def visible(self, length: int) -> int:
        """How many of a context's entries the next token can still see."""
        return length if self.window is None else min(length, self.window - 1)

    @property
    def token_bytes(self) -> int:
        """Keys and values of one token in all heads."""
        return 2 * self.kv_heads * self.head_dim * self.dtype.itemsize

    @property
    def position_bytes(self) -> int:
        return self.kv_heads * POSITION_DTYPE.itemsize


@dataclass(frozen=True)
class Allotment:
    """What a setting keeps of a context, per layer."""

    budgets: tuple[Budget | None, ...]  # None where the layer stays as it is
    lengths: tuple[int, ...]  # entries per KV head
    shrunk: bool

    @property
    def cuts(self) -> bool:
        return any(self.budgets)


@dataclass(frozen=True)
class Anatomy:
    layers: tuple[LayerShape, ...]
    vocabulary: int
    max_length: int | None  # positions the model may be given
    rope_switch: int | None  # LongRoPE: a pass with more positions than this uses other frequencies
    plain_head: bool = False  # logits are the head's output as it is
    recurrence: Recurrence = field(default_factory=Recurrence)  # `layers` are only the attention layers

    @cached_property
    def compressed(self) -> list[int]:
        """The full-attention layers, or all layers where every one slides."""
        full = [index for index, layer in enumerate(self.layers) if layer.window is None]
        return full or list(range(len(self.layers)))

    @cached_property
    def devices(self) -> set[torch.device]:
        return {layer.device for layer in self.layers}

    def cut_layers(self, setting: Setting) -> list[int]:
        return [index for index in self.compressed if index not in getattr(setting.method, "skip_layers", ())]

    def refuse_recurrence(self, what: object) -> None:
        if self.recurrence:
            raise UnsupportedModelError(f"{what} does not run on a model with recurrent layers.")

    def check(self, setting: Setting) -> None:
        method, cut = setting.method, [self.layers[index] for index in self.cut_layers(setting)]
        if max(getattr(method, "skip_layers", ()), default=0) >= len(self.layers) or not cut:
            raise UsageError(
                f"{setting}: skip_layers must lie below the model's {len(self.layers)}, and leave one to cut."
            )
        if isinstance(method, KVzip | Palu):
            self.refuse_recurrence(setting)
        if getattr(method, "rerotate", False) and not all(layer.rotation for layer in cut):
            raise UsageError(f"{setting}: rerotate needs RoPE whose frequencies do not change with length.")
        if getattr(method, "recompresses", False) and any(layer.window for layer in cut) and setting.cuts_while_feeding:
            raise UsageError(f"{setting} cannot cut sliding layers while it feeds them.")
        if (method.needs_rope or (setting.quantize and setting.quantize.needs_rope)) and not all(
            layer.rotation for layer in cut
        ):
            raise UsageError(f"{setting} needs RoPE whose frequencies do not change with length.")
        if setting.cuts_while_feeding and len({layer.window for layer in cut}) > 1:
            raise UsageError(f"{setting}: cutting while feeding needs one window size in all layers that are cut.")

    def allot(self, setting: Setting, length: int) -> Allotment:
        lengths = [layer.visible(length) for layer in self.layers]
        cut = self.cut_layers(setting)
        plans = {visible: setting.allot(visible, len(cut)) for visible in set(lengths)}
        budgets: list[Budget | None] = [None] * len(lengths)
        shrunk = False
        for rank, index in enumerate(cut):
            if plan := plans[lengths[index]]:
                shrunk |= plan[rank].shrunk
                if plan[rank].total < lengths[index] or not getattr(setting.method, "only_evicts", False):
                    budgets[index], lengths[index] = plan[rank], plan[rank].total
        return Allotment(tuple(budgets), tuple(lengths), shrunk)

    def bytes_for(self, lengths: Sequence[float]) -> int:
        """Of a cache with these entries per KV head, and with any recurrent state."""
        entries = (round(length * layer.token_bytes) for length, layer in zip(lengths, self.layers, strict=True))
        return sum(entries) + self.recurrence.state_bytes

    def stream_bytes(self, setting: Setting, length: int) -> int:
        """The most that an online row's private cache holds while it grows to `length` tokens."""
        spare = getattr(setting.method, "decode_interval", None) or 0
        return self.bytes_for([min(length, kept + spare) for kept in self.allot(setting, length).lengths])

    def size(self, held: Sequence[float], length: int, shrunk: bool) -> CacheSize:
        """Of a cache that holds these entries per KV head and layer, after `length` tokens."""
        visible = [layer.visible(length) for layer in self.layers]
        return CacheSize(
            seen=sum(visible[index] for index in self.compressed) / len(self.compressed),
            kept=round(sum(held[index] for index in self.compressed) / len(self.compressed), 9),
            bytes=self.bytes_for(held),
            dense_bytes=self.bytes_for(visible),
            position_bytes=sum(
                round(count * layer.position_bytes) for count, layer in zip(held, self.layers, strict=True)
            ),
            shrunk=shrunk,
        )
