"""Relevance by AttnLRP."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kv_lm_eval.prompt.base import Chunk, Scorer
from kv_lm_eval.prompt.model import CompressorModel

ASK = "\nIs the context needed to answer this query? {} Return True or False"


def _text(model: CompressorModel, chunk: Chunk) -> list[int]:
    return model.bos + chunk.ids + model.encode(ASK.format(chunk.question))


@dataclass(frozen=True, kw_only=True)
class Relevance(Scorer):
    """Keeps the tokens that most make the model say that it needs the chunk."""

    name = "lrp-qa"
    query_aware = True

    def weights(self, model: CompressorModel) -> Any:
        from kv_lm_eval.engine.relevance import check_rules

        check_rules(model.engine)
        return super().weights(model)

    def positions(self, model: CompressorModel, chunk: Chunk) -> int:
        return len(_text(model, chunk))

    def score(self, model: CompressorModel, chunks: Sequence[Chunk]) -> Iterable[np.ndarray]:
        from kv_lm_eval.engine.relevance import relevances

        texts = [_text(model, chunk) for chunk in chunks]
        for chunk, shares in zip(chunks, relevances(model.engine, texts, model.encode("True")[0]), strict=True):
            own = shares[len(model.bos) :][: len(chunk.ids)]
            yield own / (np.abs(own).max() + 1e-6)
