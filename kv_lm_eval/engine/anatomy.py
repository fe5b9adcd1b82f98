"""What the engine knows about a model, and what a setting keeps of a context in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from kv_lm_eval.methods import Budget, Setting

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

    budgets: tuple[Budget | None, ...]  # None where the layer keeps all it can see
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

    @cached_property
    def compressed(self) -> list[int]:
        """The full-attention layers, or all layers where every one slides."""
        full = [index for index, layer in enumerate(self.layers) if layer.window is None]
        return full or list(range(len(self.layers)))

    @cached_property
    def devices(self) -> set[torch.device]:
        return {layer.device for layer in self.layers}

    def allot(self, setting: Setting, length: int) -> Allotment:
        lengths = [layer.visible(length) for layer in self.layers]
        plans = {visible: setting.allot(visible, len(self.compressed)) for visible in set(lengths)}
        budgets: list[Budget | None] = [None] * len(lengths)
        shrunk = False
        for rank, index in enumerate(self.compressed):
            if plan := plans[lengths[index]]:
                shrunk |= plan[rank].shrunk
                if plan[rank].total < lengths[index]:
                    budgets[index], lengths[index] = plan[rank], plan[rank].total
        return Allotment(tuple(budgets), tuple(lengths), shrunk)

    def bytes_for(self, lengths: Sequence[int]) -> int:
        return sum(length * layer.token_bytes for length, layer in zip(lengths, self.layers, strict=True))
