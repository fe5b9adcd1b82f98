"""Each token's loss, the attention it gets, and DAC's blend of the two (Zhao et al., 2025)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from kv_lm_eval.passages import Passage, Reading
from kv_lm_eval.prompt.base import AttentionScorer, Chunk, Pieces, Pruner, Scorer, layer_mean, rescaled
from kv_lm_eval.prompt.budget import best, quotas
from kv_lm_eval.prompt.context import Context
from kv_lm_eval.prompt.model import CompressorModel
from kv_lm_eval.validation import Share

if TYPE_CHECKING:
    from kv_lm_eval.engine.reading import Attention

_TOKENS_PER_ROUND, _MAX_ROUNDS = 100, 15


def _scored(model: CompressorModel, ids: list[int]) -> Passage:
    return Passage(model.bos + ids, scored=len(ids) - 1)


def _blend(reading: Reading, attention_weight: float) -> np.ndarray:
    """For all of a chunk's tokens but the first."""
    attention = layer_mean(reading.layers)
    attention = attention[len(attention) - len(reading.losses) :]
    return attention_weight * rescaled(attention) + (1 - attention_weight) * rescaled(reading.losses)


@dataclass(frozen=True, kw_only=True)
class Perplexity(Scorer):
    """Keeps the tokens that are hardest to predict."""

    name = "ppl"
    first_token_ranks_first = True

    def score(self, model: CompressorModel, chunks: Sequence[Chunk]) -> Iterable[np.ndarray]:
        return (np.r_[0, each.losses] for each in model.read([_scored(model, chunk.ids) for chunk in chunks]))


@dataclass(frozen=True, kw_only=True)
class LastAttention(AttentionScorer):
    """Keeps what a chunk's last token attends to."""

    name = "attn"
    first_token_ranks_first = True

    def passage(self, model: CompressorModel, chunk: Chunk) -> Passage:
        return Passage(model.bos + chunk.ids)

    def reduce(self, passage: Passage, attention: "Attention") -> Any:
        return attention.mean(1)

    def combine(self, reading: Reading, columns: slice) -> np.ndarray:
        return np.r_[0, rescaled(layer_mean(reading.layers)[columns][1:])]


@dataclass(frozen=True, kw_only=True)
class DAC(LastAttention):
    """`attn` and `ppl` blended, in one pass. The paper's rounds are `dac-dynamic`."""

    name = "dac"

    attention_weight: Share = 0.8

    def passage(self, model: CompressorModel, chunk: Chunk) -> Passage:
        return _scored(model, chunk.ids)

    def combine(self, reading: Reading, columns: slice) -> np.ndarray:
        return np.r_[0, _blend(reading, self.attention_weight)]


@dataclass
class _Survivors:
    context: Context
    places: np.ndarray
    counts: list[int]  # after each round that is still to come


@dataclass(frozen=True, kw_only=True)
class DynamicDAC(Pruner):
    """DAC as published: rounds that rescore the survivors, by attention from all queries."""

    name = "dac-dynamic"

    attention_weight: Share = 0.8
    guard: bool = False  # spares a token whose left neighbour went in the same round, and so overshoots the budget

    def prune(self, model: CompressorModel, jobs: Sequence[tuple[Context, int]]) -> list[Pieces]:
        chunks = []
        for context, total in jobs:
            for chunk, quota in zip(context.chunks, quotas(total, list(map(len, context.chunks))), strict=True):
                rounds = min(max(len(chunk) // _TOKENS_PER_ROUND, 1), _MAX_ROUNDS)
                shares = ((total / len(context)) ** (done / rounds) for done in range(1, rounds))
                counts = [max(quota, int(len(chunk) * share)) for share in shares]
                chunks.append(_Survivors(context, np.array(chunk if quota else [], int), [*counts, quota]))
        while waiting := [each for each in chunks if each.counts and len(each.places) > each.counts[-1]]:
            passages = [_scored(model, [each.context.ids[at] for at in each.places]) for each in waiting]
            readings = model.read(passages, lambda passage, attention: attention.mean(len(passage)))
            for each, reading in zip(waiting, readings, strict=True):
                stays = np.zeros(len(each.places), bool)
                stays[best(np.r_[np.inf, _blend(reading, self.attention_weight)], each.counts.pop(0))] = True
                for at in range(1, len(stays)) if self.guard else ():
                    stays[at] |= not stays[at - 1]
                each.places = each.places[stays]
        pieces = (each.places for each in chunks)
        return [list(islice(pieces, len(context.chunks))) for context, _ in jobs]
