from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods.base import Compressor, Entries, Layer, Method
from kv_lm_eval.methods.budget import Budget, exact
from kv_lm_eval.methods.eviction import Eviction, best_of_all_heads
from kv_lm_eval.methods.lazy import F, Tensor, torch
from kv_lm_eval.methods.setting import nested_method
from kv_lm_eval.validation import NonNegativeInt, Share


def _towards_equal(counts: Tensor, mean: int, alpha: float) -> Tensor:
    """(1 - alpha) counts + alpha mean, for (batch, KV heads) counts. The largest fractions round up: sums stay."""
    numerator, denominator = exact(alpha).limit_denominator().as_integer_ratio()
    scaled = (denominator - numerator) * counts + numerator * mean
    whole, fractions = scaled // denominator, scaled % denominator
    missing = (counts - whole).sum(-1, keepdim=True)
    rank = fractions.argsort(descending=True, stable=True).argsort()
    return whole + (rank < missing)


@dataclass(frozen=True, kw_only=True)
class AdaKV(Compressor):
    """Lets a layer's heads compete for its budget, by another method's scores (arXiv 2407.11550).

    `scorer` takes that method's parameters after `+`, as in `expected_attention+epsilon=0.01`.
    """

    name = "adakv"
    version = 2
    uneven = True

    scorer: str = "snapkv"
    # blend, the authors': a head's slots move `alpha` of the way from what it won to an equal share.
    # floor, kvpress's: each head has `alpha` of the budget in any case, and they compete for the rest.
    rule: Literal["blend", "floor"] = "blend"
    alpha: Share = 0.2
    num_sink: NonNegativeInt | None = None  # type: ignore[assignment]  # by default the scorer's, as is the window

    @cached_property
    def inner(self) -> Eviction:
        own = {name: value for name in ("num_sink", "num_recent") if (value := getattr(self, name)) is not None}
        inner = nested_method(self.scorer, **own)
        if not isinstance(inner, Eviction) or type(inner).compress is not Eviction.compress:
            raise UsageError(f"adakv needs a method that only scores entries, and {self.scorer} does more.")
        if inner.online or inner.prefill_chunk or inner.rerotate or "skip_layers" in self.scorer:
            raise UsageError("adakv cuts once, and its scorer takes no online, prefill_chunk, rerotate or skip_layers.")
        return inner

    def __post_init__(self) -> None:
        super().__post_init__()
        for trait in ("stochastic", "needs_rope", "meets_budget"):
            object.__setattr__(self, trait, getattr(self.inner, trait))

    def parts(self) -> list[Method]:
        return [self.inner]

    def allot(self, length: int, total: int, layers: int) -> list[Budget]:
        return self.inner.allot(length, total, layers)

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        kept = self._blended(layer, budget) if self.rule == "blend" else self._above_a_floor(layer, budget)
        return layer.take_uneven(kept, kept.shape[1] * budget.total)

    def _blended(self, layer: Layer, budget: Budget) -> Tensor:
        won = best_of_all_heads(self.inner.middle_scores(layer, budget), budget).sum(-1) - budget.sinks - budget.recent
        slots = _towards_equal(won, budget.slots, self.alpha)
        ranking = self.inner.ranking(layer, budget) - budget.sinks
        within_slots = torch.arange(ranking.shape[2], device=ranking.device) < slots[..., None]
        chosen = torch.zeros_like(within_slots).scatter(2, ranking, within_slots)
        return F.pad(chosen, (budget.sinks, budget.recent), value=True)

    def _above_a_floor(self, layer: Layer, budget: Budget) -> Tensor:
        certain = max(0, int(exact(self.alpha) * budget.total) - budget.sinks - budget.recent)
        scores = self.inner.middle_scores(layer, budget).clamp(max=torch.finfo().max)
        scores = scores.scatter(2, self.inner.ranking(layer, budget)[..., :certain] - budget.sinks, torch.inf)
        return best_of_all_heads(scores, budget)
