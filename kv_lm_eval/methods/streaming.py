from dataclasses import dataclass

from kv_lm_eval.methods.base import Entries, Layer
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.eviction import Eviction, per_entry, with_protected
from kv_lm_eval.methods.lazy import Tensor, torch
from kv_lm_eval.validation import NonNegativeInt


@dataclass(frozen=True, kw_only=True)
class Streaming(Eviction):
    """Keeps the first entries and the newest (StreamingLLM; Xiao et al., 2024).

    The window takes all that the sinks leave, whatever `num_recent` says. Entries keep their true positions; the
    authors' code renumbers them, as `rerotate` does.
    """

    name = "streaming"
    has_online_form = True

    num_sink: NonNegativeInt = 4

    def split(self, length: int, total: int) -> Budget:
        sinks = min(self.num_sink, total - 1)
        recent = total - sinks
        return Budget(sinks, 0, recent, shrunk=sinks < self.num_sink or recent < (self.num_recent or 0))

    @per_entry
    def score(self, layer: Layer, recent: int) -> Tensor:
        return layer.keys.new_zeros(layer.keys.shape[:3], dtype=torch.float32)

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        """There is no slot to fill, so nothing is ranked."""
        nothing = layer.keys.new_empty((*layer.keys.shape[:2], 0), dtype=torch.long)
        return layer.take(with_protected(nothing, layer.length, budget))
