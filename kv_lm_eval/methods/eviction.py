"""The selection step that all scoring methods share."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from kv_lm_eval.methods.base import Compressor, Entries, Layer
from kv_lm_eval.methods.budget import Budget


def with_protected(middle: Tensor, length: int, budget: Budget) -> Tensor:
    """Puts the indices of the sinks before `middle`, (batch, KV heads, slots), and the recent window's after it."""
    every = torch.arange(length, device=middle.device).expand(*middle.shape[:2], -1)
    return torch.cat([every[..., : budget.sinks], middle, every[..., length - budget.recent :]], -1)


@dataclass(frozen=True, kw_only=True)
class Eviction(Compressor):
    """Keeps the sinks, the recent window and the best-scoring entries between them. Ties favour the later entry."""

    @abstractmethod
    def score(self, layer: Layer, recent: int) -> Tensor:
        """(batch, KV heads, n); higher is kept. The last `recent` entries are kept anyway and may be left out."""

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        ranking = layer.shared((self, budget.sinks, budget.recent), lambda: self._rank(layer, budget))
        chosen = ranking[..., : budget.slots].sort().values
        return layer.take(with_protected(chosen, layer.length, budget))

    def _rank(self, layer: Layer, budget: Budget) -> Tensor:
        end = layer.length - budget.recent
        middle = self.score(layer, budget.recent)[..., budget.sinks : end]
        return end - 1 - middle.flip(-1).argsort(descending=True, stable=True)
