"""The selection step that all scoring methods share."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods.base import Compressor, Entries, Layer
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.lazy import Tensor, torch


def with_protected(middle: Tensor, length: int, budget: Budget) -> Tensor:
    """Puts the indices of the sinks before `middle`, (batch, KV heads, slots), and the recent window's after it."""
    every = torch.arange(length, device=middle.device).expand(*middle.shape[:2], -1)
    return torch.cat([every[..., : budget.sinks], middle, every[..., length - budget.recent :]], -1)


def best_of_all_heads(middle_scores: Tensor, budget: Budget) -> Tensor:
    """Which entries stay, (batch, heads, n), when the heads pool their slots. Ties favour the later position."""
    batch, heads, _ = middle_scores.shape
    latest_first = middle_scores.mT.flatten(1).flip(1)
    best = latest_first.argsort(descending=True, stable=True)[:, : heads * budget.slots]
    chosen = torch.zeros_like(latest_first, dtype=torch.bool).scatter_(1, best, True)
    return torch.nn.functional.pad(chosen.flip(1).view(batch, -1, heads).mT, (budget.sinks, budget.recent), value=True)


@dataclass(frozen=True, kw_only=True)
class Eviction(Compressor):
    """Keeps the sinks, the recent window and the best-scoring entries between them. Ties favour the later entry."""

    scores_by_budget: ClassVar[bool] = False  # it overrides `middle_scores`, so budgets cannot share a ranking

    @abstractmethod
    def score(self, layer: Layer, recent: int) -> Tensor:
        """(batch, KV heads, n); higher is kept. The last `recent` entries are kept anyway and may be left out."""

    def middle_scores(self, layer: Layer, budget: Budget) -> Tensor:
        scores = layer.shared((self, "scores", budget.recent), lambda: self.score(layer, budget.recent))
        if (
            scores.shape[:2] != layer.keys.shape[:2]
            or not layer.length - budget.recent <= scores.shape[-1] <= layer.length
        ):
            raise UsageError(
                f"{type(self).__name__}.score gave {tuple(scores.shape)}, not {tuple(layer.keys.shape[:3])}."
            )
        return scores[..., budget.sinks : layer.length - budget.recent]

    def ranking(self, layer: Layer, budget: Budget) -> Tensor:
        """The middle's indices, best first."""

        def rank() -> Tensor:
            from_the_end = self.middle_scores(layer, budget).flip(-1).argsort(descending=True, stable=True)
            return layer.length - budget.recent - 1 - from_the_end

        return layer.shared((self, budget.sinks, budget.recent, self.scores_by_budget and budget.total), rank)

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        chosen = self.ranking(layer, budget)[..., : budget.slots].sort().values
        return layer.take(with_protected(chosen, layer.length, budget))
