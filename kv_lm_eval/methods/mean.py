from dataclasses import dataclass

from kv_lm_eval.methods.base import Compressor, Entries, Layer
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.runs import merge_runs, run_means
from kv_lm_eval.validation import NonNegativeInt


@dataclass(frozen=True, kw_only=True)
class Mean(Compressor):
    """Cuts the middle into runs of near-equal length and averages each run's keys and values."""

    name = "mean"
    changes_entries = True

    num_sink: NonNegativeInt = 4
    num_recent: NonNegativeInt = 8

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        return merge_runs(layer, budget, run_means)
