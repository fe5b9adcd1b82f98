"""KVzip's reconstruction score (Kim et al., 2025), applied to text."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kv_lm_eval.passages import Passage, Reading
from kv_lm_eval.prompt.base import AttentionScorer, Chunk, layer_mean
from kv_lm_eval.prompt.model import CompressorModel

if TYPE_CHECKING:
    from kv_lm_eval.engine.reading import Attention

REPEAT = " Repeat the previous context: "


@dataclass(frozen=True)
class _Repeated(Passage):
    copied: int = 0


@dataclass(frozen=True, kw_only=True)
class KVzipPrompt(AttentionScorer):
    """Keeps what the model looks at most when it repeats the chunk."""

    name = "kvzip"

    def passage(self, model: CompressorModel, chunk: Chunk) -> Passage:
        return _Repeated(model.bos + chunk.ids + model.encode(REPEAT) + chunk.ids, copied=len(chunk.ids))

    def reduce(self, passage: Any, attention: "Attention") -> Any:
        return attention.mean_peak(passage.copied)

    def combine(self, reading: Reading, columns: slice) -> np.ndarray:
        return layer_mean(reading.layers)[columns]
