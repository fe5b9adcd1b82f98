"""What the engine is checked against: the stock model, with a plain masked attention that shares no code with it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from kv_lm_eval.engine.routing import using_attention

Kept = Sequence[Sequence[Sequence[int]]]  # [layer][KV head] -> positions


@torch.no_grad()
def next_logprobs(model: Any, context: Sequence[int], tail: Sequence[int]) -> Tensor:
    """The distribution that each token of the tail is drawn from, (tail, vocabulary)."""
    ids = torch.tensor([[*context, *tail[:-1]]], device=model.device)
    return model(ids).logits[0, len(context) - 1 :].float().log_softmax(-1)


def stock_logprobs(model: Any, context: Sequence[int], tail: Sequence[int]) -> list[float]:
    return next_logprobs(model, context, tail)[range(len(tail)), list(tail)].tolist()


@contextmanager
def hiding(model: Any, layers: int, hide: Callable[[int, Tensor], None]) -> Iterator[None]:
    """A dense run in which `hide(layer, visible)` clears parts of each causal mask, (KV heads, queries, keys)."""
    numbers = cycle(range(layers))  # by call, as some models run one module several times

    def attention(
        module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, scaling: float | None = None, **extras: Any
    ) -> tuple[Tensor, None]:
        group, total = q.shape[1] // k.shape[1], q.shape[2]
        distance = torch.arange(total)[:, None] - torch.arange(total)
        visible = ((distance >= 0) & (distance < (extras.get("sliding_window") or total))).repeat(k.shape[1], 1, 1)
        hide(next(numbers), visible)
        logits = q.float() @ k.float().repeat_interleave(group, 1).mT * (scaling or q.shape[-1] ** -0.5)
        if cap := extras.get("softcap"):
            logits = cap * (logits / cap).tanh()
        logits = logits.masked_fill(~visible.to(q.device).repeat_interleave(group, 0), -torch.inf)
        if (sinks := extras.get("s_aux")) is not None:
            logits = torch.cat([logits, sinks.view(1, -1, 1, 1).expand(*logits.shape[:3], 1)], 3)
        weights = logits.softmax(-1)[..., :total].to(v.dtype)
        return (weights @ v.repeat_interleave(group, 1)).transpose(1, 2).contiguous(), None

    AttentionInterface.register("kv_lm_eval_reference", attention)
    with using_attention(model, "kv_lm_eval_reference"):
        yield


def hiding_evicted(model: Any, kept: Kept, length: int) -> AbstractContextManager[None]:
    """A dense run in which tokens from `length` on see, of those before it, only the kept ones."""

    def evicted(layer: int, visible: Tensor) -> None:
        for head, positions in enumerate(kept[layer]):
            visible[head, length:, sorted(set(range(length)) - set(positions))] = False

    return hiding(model, len(kept), evicted)


def masked_logprobs(model: Any, kept: Kept, context: Sequence[int], tail: Sequence[int]) -> list[float]:
    with hiding_evicted(model, kept, len(context) - 1):
        return stock_logprobs(model, context, tail)
