"""The selection step that all scoring methods share."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from kv_lm_eval.methods.base import Compressor, Entries, Layer
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.lazy import Tensor, torch
from kv_lm_eval.methods.mistakes import check_scores, refuse_nan_scores

Score = TypeVar("Score", bound=Callable[..., Tensor])


def per_entry(score: Score) -> Score:
    """Promises that an entry's score depends only on that entry, the attention it gets, and its random number.

    Online, such a `score` is given a whole block with its evicted and later entries, which saves gathering the live
    ones at each cut. A `score` that overrides it makes no such promise. `kv-eval check` tests it.
    """
    vars(score)["per_entry"] = True
    return score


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

    @property
    def scores_per_entry(self) -> bool:
        kind = type(self)
        wrapped = getattr(kind.score, "__wrapped__", None)  # functools.wraps copies the mark of another function
        marked = hasattr(kind.score, "per_entry") and not hasattr(wrapped, "per_entry")
        return marked and kind.middle_scores is Eviction.middle_scores

    @abstractmethod
    def score(self, layer: Layer, recent: int) -> Tensor:
        """(batch, KV heads, n); higher is kept. The last `recent` entries are kept anyway and may be left out."""

    def middle_scores(self, layer: Layer, budget: Budget) -> Tensor:
        scores = layer.shared((self, "scores", budget.recent), lambda: self.score(layer, budget.recent))
        if not self.built_in:
            check_scores(self, "score", scores, layer, range(layer.length - budget.recent, layer.length + 1))
        return scores[..., budget.sinks : layer.length - budget.recent]

    def ranking(self, layer: Layer, budget: Budget) -> Tensor:
        """The middle's indices, best first."""

        def rank() -> Tensor:
            scores = self.middle_scores(layer, budget)
            if not self.built_in:
                middle = layer.length - budget.recent - budget.sinks
                check_scores(self, "middle_scores", scores, layer, range(middle, middle + 1))
                refuse_nan_scores(self, scores, layer)
            from_the_end = scores.flip(-1).argsort(descending=True, stable=True)
            return layer.length - budget.recent - 1 - from_the_end

        by_budget = type(self).middle_scores is not Eviction.middle_scores  # else budgets can share a ranking
        return layer.shared((self, budget.sinks, budget.recent, by_budget and budget.total), rank)

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        chosen = self.ranking(layer, budget)[..., : budget.slots].sort().values
        return layer.take(with_protected(chosen, layer.length, budget))
