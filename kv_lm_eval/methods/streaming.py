from dataclasses import dataclass

import torch

from kv_lm_eval.methods.base import Compressor, Entries, Layer
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.eviction import with_protected
from kv_lm_eval.validation import NonNegativeInt


@dataclass(frozen=True, kw_only=True)
class Streaming(Compressor):
    """Keeps the first entries and the newest (StreamingLLM; Xiao et al., 2024).

    The window takes all that the sinks leave, whatever `num_recent` says. Entries keep their true positions; the
    authors' code renumbers them.
    """

    name = "streaming"

    num_sink: NonNegativeInt = 4

    def split(self, length: int, total: int) -> Budget:
        sinks = min(self.num_sink, total - 1)
        recent = total - sinks
        return Budget(sinks, 0, recent, shrunk=sinks < self.num_sink or recent < (self.num_recent or 0))

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        nothing = layer.keys.new_empty((*layer.keys.shape[:2], 0), dtype=torch.long)
        return layer.take(with_protected(nothing, layer.length, budget))
