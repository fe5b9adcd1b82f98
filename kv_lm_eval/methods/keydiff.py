from dataclasses import dataclass

from kv_lm_eval.methods.base import Layer
from kv_lm_eval.methods.eviction import Eviction
from kv_lm_eval.methods.lazy import F, Tensor
from kv_lm_eval.validation import NonNegativeInt


@dataclass(frozen=True, kw_only=True)
class KeyDiff(Eviction):
    """Keeps the keys least like the head's mean direction (KeyDiff, arXiv 2504.15364).

    `prefill_chunk=128` gives the paper's block-wise form.
    """

    name = "keydiff"
    has_online_form = recompresses = True

    num_recent: NonNegativeInt = 0

    def score(self, layer: Layer, recent: int) -> Tensor:
        directions = F.normalize(layer.keys.float(), dim=-1)
        return -(directions @ F.normalize(directions.mean(2), dim=-1)[..., None])[..., 0]
