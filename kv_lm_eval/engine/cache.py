"""The ragged cache: per layer one flat store, in which each (fork, KV head) owns a run of entries.

It is sized before prefill, holds only what is kept, and is read-only afterwards. Tokens fed later go to slots of
their own (see kernels.Layout), so any number of tails can read one fork.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from kv_lm_eval.engine.anatomy import POSITION_DTYPE, Anatomy, LayerShape
from kv_lm_eval.engine.results import CacheSize
from kv_lm_eval.methods import Entries

PADDING = -(2**30)  # a position that no query can see


@dataclass(frozen=True)
class Rectangle:
    """Entries as (forks, KV heads, length, ...)."""

    padded: bool  # with entries at PADDING
    keys: Tensor
    values: Tensor
    positions: Tensor
    bias: Tensor | None
    totals: Tensor | None


class LayerCache:
    def __init__(self, shape: LayerShape, budgets: Sequence[float]) -> None:
        self.shape = shape
        self.offsets = list(accumulate((round(budget * shape.kv_heads) for budget in budgets), initial=0))  # per fork
        self.keys = torch.empty(self.offsets[-1], shape.head_dim, dtype=shape.dtype, device=shape.device)
        self.values = torch.empty_like(self.keys)
        self.positions = torch.empty(self.offsets[-1], dtype=POSITION_DTYPE, device=shape.device)
        self.lengths = torch.tensor(budgets).long()[:, None].repeat(1, shape.kv_heads)  # (forks, KV heads), on the host
        self.totals: Tensor | None = None  # attention received, where an online method goes on adding to it
        self.bias: Tensor | None = None  # added to logits, once any fork has one

    def _region(self, forks: range) -> slice:
        return slice(self.offsets[forks.start], self.offsets[forks.stop])

    def write(self, forks: range, entries: Entries, first_position: int, totals: Tensor | None = None) -> None:
        """Fills neighbouring forks of one budget. Entries that miss the budget do not fit, and raise."""
        region = self._region(forks)
        self.keys[region].view(entries.keys.shape).copy_(entries.keys)
        self.values[region].view(entries.values.shape).copy_(entries.values)
        self.positions[region].view(entries.indices.shape).copy_(entries.indices + first_position)
        if totals is not None:
            self.totals = torch.zeros_like(self.positions, dtype=torch.float32) if self.totals is None else self.totals
            self.totals[region] = totals.flatten()
        if entries.bias is not None:
            self.bias = torch.zeros_like(self.positions, dtype=torch.float32) if self.bias is None else self.bias
            self.bias[region] = entries.bias.flatten()
        if entries.lengths is not None:
            self.lengths[forks.start : forks.stop] = entries.lengths.cpu()

    def keep(self, forks: Sequence[int]) -> None:
        regions = [self._region(range(fork, fork + 1)) for fork in forks]
        for name in ("keys", "values", "positions", "totals", "bias"):
            if (store := getattr(self, name)) is not None:
                setattr(self, name, torch.cat([store[region] for region in regions]))
        self.offsets = list(accumulate((region.stop - region.start for region in regions), initial=0))
        self.lengths = self.lengths[list(forks)]
        vars(self).pop("run_table", None)

    @cached_property
    def run_table(self) -> tuple[Tensor, Tensor]:
        """Each run's start and length, (forks, KV heads) on the layer's device. Valid once all forks are written."""
        starts = self.lengths.flatten().cumsum(0).view_as(self.lengths) - self.lengths
        return starts.to(self.shape.device), self.lengths.to(self.shape.device)

    def rectangle(self, forks: range) -> Rectangle:
        """Neighbouring forks of one budget. These are views, unless heads are uneven: then a padded copy."""
        region, lengths = self._region(forks), self.lengths[forks.start : forks.stop]
        stores = self.keys, self.values, self.positions, self.bias, self.totals
        longest = int(lengths.max())
        if int(lengths.min()) == longest:
            parts: Any = (None if x is None else x[region].view(*lengths.shape, longest, *x.shape[1:]) for x in stores)
            return Rectangle(False, *parts)
        starts, lengths = (table[forks.start : forks.stop, :, None] for table in self.run_table)
        steps = torch.arange(longest, device=lengths.device)
        index = (starts + steps).clamp(max=region.stop - 1).flatten()
        parts = (
            None if x is None else x.index_select(0, index).view(*lengths.shape[:2], longest, *x.shape[1:])
            for x in stores
        )
        copied = Rectangle(True, *parts)
        copied.positions.masked_fill_(steps >= lengths, PADDING)
        return copied


class Cache:
    def __init__(self, anatomy: Anatomy, shapes: Sequence[tuple[float, ...]]) -> None:
        """`shapes` gives each fork's entries per KV head in every layer, on average over the heads."""
        self.anatomy, self.shapes = anatomy, shapes
        self.layers = [
            LayerCache(layer, budgets) for layer, budgets in zip(anatomy.layers, zip(*shapes, strict=True), strict=True)
        ]
        self.states = anatomy.recurrence.zeros(len(shapes))

    def keep(self, forks: Sequence[int]) -> None:
        """Frees all other forks, a layer at a time, and numbers these from 0."""
        self.shapes, self.states = [self.shapes[fork] for fork in forks], self.states.take(forks)
        for layer in self.layers:
            layer.keep(forks)

    def size(self, fork: int, length: int, shrunk: bool) -> CacheSize:
        """Measures a fork of a context of `length` tokens."""
        held = [(layer.offsets[fork + 1] - layer.offsets[fork]) / layer.shape.kv_heads for layer in self.layers]
        return self.anatomy.size(held, length, shrunk)

    def kept_positions(self, fork: int) -> list[list[list[int]]]:
        """[layer][KV head] -> the positions of its entries."""
        kept = []
        for layer in self.layers:
            positions = layer.positions[layer.offsets[fork] : layer.offsets[fork + 1]].cpu()
            kept.append([run.tolist() for run in positions.split(layer.lengths[fork].tolist())])
        return kept
