"""Methods that have the model repeat its context, and keep what that needed. The engine runs the replay."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from kv_lm_eval.methods.base import Compressor, Entries, Layer
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.eviction import best_of_all_heads
from kv_lm_eval.methods.lazy import Tensor, torch
from kv_lm_eval.validation import NonNegativeInt, PositiveInt


@dataclass(frozen=True, kw_only=True)
class KVzip(Compressor):
    """Keeps what the model attends to as it repeats its context, over all layers and heads (arXiv 2505.23416)."""

    name = "kvzip"
    uneven = True
    uses_gradients: ClassVar[bool] = False

    num_sink: NonNegativeInt = 4
    num_recent: NonNegativeInt = 0
    chunk: PositiveInt = 2048  # tokens repeated at a time

    def select(self, scores: Sequence[Tensor], budget: Budget) -> list[Tensor]:
        """Which entries each layer keeps. Scores and answers are (1, KV heads, n) per layer."""
        every = torch.cat([each.to(scores[0].device) for each in scores], 1)
        kept = best_of_all_heads(every[..., budget.sinks : every.shape[2] - budget.recent], budget)
        return list(kept.split([each.shape[1] for each in scores], 1))

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        raise TypeError(f"{self.name} chooses over all layers at once: see select.")


@dataclass(frozen=True, kw_only=True)
class KVgrad(KVzip):
    """KVzip, with attention weighed by each value's effect on the last layer's output (OpenReview cg1wTCJjjk)."""

    name = "kvgrad"
    uses_gradients = True

    chunk: PositiveInt = 512
