from dataclasses import dataclass
from functools import cached_property

from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods.base import Compressor, Entries, Layer, Method
from kv_lm_eval.methods.budget import Budget, exact
from kv_lm_eval.methods.eviction import Eviction, best_of_all_heads
from kv_lm_eval.methods.lazy import torch
from kv_lm_eval.methods.setting import nested_method
from kv_lm_eval.validation import NonNegativeInt, Share


@dataclass(frozen=True, kw_only=True)
class AdaKV(Compressor):
    """Lets a layer's heads compete for its budget, by another method's scores (arXiv 2407.11550, kvpress's rule).

    `scorer` takes that method's parameters after `+`, as in `expected_attention+epsilon=0.01`.
    """

    name = "adakv"
    uneven = True

    scorer: str = "snapkv"
    alpha: Share = 0.2  # of the budget, that each head gets in any case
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
        certain = max(0, int(exact(self.alpha) * budget.total) - budget.sinks - budget.recent)
        scores = self.inner.middle_scores(layer, budget).clamp(max=torch.finfo().max)
        scores = scores.scatter(2, self.inner.ranking(layer, budget)[..., :certain] - budget.sinks, torch.inf)
        return layer.take_uneven(best_of_all_heads(scores, budget), scores.shape[1] * budget.total)
