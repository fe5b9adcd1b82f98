from dataclasses import dataclass

from kv_lm_eval.methods.base import Layer
from kv_lm_eval.methods.eviction import Eviction, per_entry
from kv_lm_eval.methods.lazy import Tensor
from kv_lm_eval.validation import NonNegativeInt


@dataclass(frozen=True, kw_only=True)
class TOVA(Eviction):
    """Keeps what the newest query attended to, the same entries in all heads of a layer (Oren et al., 2024).

    The context is cut in one step, as in the authors' code; `online` then drops one entry per token, as in the paper.
    """

    name = "tova"
    has_online_form = True

    num_recent: NonNegativeInt = 0

    @per_entry
    def score(self, layer: Layer, recent: int) -> Tensor:
        newest = layer.attention(last=1)
        return newest.mean(1, keepdim=True).expand_as(newest)
