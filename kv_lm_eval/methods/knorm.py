from dataclasses import dataclass

from kv_lm_eval.methods.base import Layer
from kv_lm_eval.methods.eviction import Eviction, per_entry
from kv_lm_eval.methods.fixed_size import key_norms
from kv_lm_eval.methods.lazy import Tensor
from kv_lm_eval.validation import NonNegativeInt


@dataclass(frozen=True, kw_only=True)
class KNorm(Eviction):
    """Keeps the keys of smallest norm in every layer, with no window (Devoto et al., 2024, as in kvpress)."""

    name = "knorm"
    has_online_form = True

    num_recent: NonNegativeInt = 0

    @per_entry
    def score(self, layer: Layer, recent: int) -> Tensor:
        return -key_norms(layer)
