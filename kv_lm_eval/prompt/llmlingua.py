"""LLMLingua and LongLLMLingua (Jiang et al., 2023 and 2024): choose documents, then prune them segment by segment.

One string is one document, so it is thinned throughout.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any

import numpy as np

from kv_lm_eval.errors import UsageError
from kv_lm_eval.passages import Passage, Prefix
from kv_lm_eval.prompt.base import Chunk, Pieces, Pruner
from kv_lm_eval.prompt.budget import best, quotas
from kv_lm_eval.prompt.context import Context
from kv_lm_eval.prompt.model import CompressorModel
from kv_lm_eval.validation import PositiveInt

CLAIM = " The answer can be found in the given documents."
_SPARE_TOKENS, _RATE_SPREAD = 100, 0.3
# Yields passages and is sent their losses, so that the steps of many contexts share a pass.
_Steps = Generator[list[Passage], list[np.ndarray], Pieces]


@dataclass
class _Reader:
    """Gives segments' losses after a lead and the text that was kept so far, which is read only once."""

    lead: list[int]
    room: int
    kept: list[int] = field(default_factory=list)
    prefix: Prefix = field(default_factory=Prefix)

    def passage(self, segment: list[int]) -> Passage:
        if (excess := len(self.lead) + len(self.kept) + len(segment) - self.room) > 0:
            # Trimming moves every position. Doing it by halves keeps the rereading linear.
            self.kept, self.prefix = self.kept[max(excess, len(self.kept) // 2) :], Prefix()
        unread = (self.lead + self.kept)[self.prefix.length :]  # its last token predicts the segment's first
        scored = len(segment) - (not unread)
        return Passage(unread + segment, scored=scored, prefix=self.prefix, remembered=max(0, len(unread) - 1))


def _in_step(model: CompressorModel, jobs: list[_Steps]) -> list[Pieces]:
    results = {}
    losses: dict[int, Any] = dict.fromkeys(range(len(jobs)))
    while losses:
        asked = {}
        for index, own in losses.items():
            try:
                asked[index] = jobs[index].send(own)
            except StopIteration as end:
                results[index] = end.value
        readings = (each.losses for each in model.read([each for own in asked.values() for each in own]))
        losses = {index: list(islice(readings, len(own))) for index, own in asked.items()}
    return [results[index] for index in range(len(jobs))]


@dataclass(frozen=True, kw_only=True)
class LLMLingua(Pruner):
    """Keeps the documents, and then the tokens, that are hardest to predict from what is already kept."""

    name = "llmlingua"
    version = 2

    segment: PositiveInt = 200
    rank_chunks: bool = False  # take one string's chunks as documents, so that whole ones are dropped

    def positions(self, model: CompressorModel, chunk: Chunk) -> int:
        ranked = len(chunk.ids) if self.rank_chunks else 0
        return len(model.bos) + max(ranked, self.segment + 1)

    def sized_by(self) -> str:
        return "chunk_size and segment" if self.rank_chunks else "segment"

    def prune(self, model: CompressorModel, jobs: Sequence[tuple[Context, int]]) -> list[Pieces]:
        rankings = {id(context): context for context, _ in jobs}  # one ranking serves all of a context's budgets
        ranked = dict(zip(rankings, self._ranked(model, list(rankings.values())), strict=True))
        steps = []
        for context, total in jobs:
            order = ranked[id(context)]
            enough = (at + 1 for at, size in enumerate(accumulate(map(len, order))) if size > total + _SPARE_TOKENS)
            steps.append(self._steps(model, context, order[: next(enough, None)], total))
        return _in_step(model, steps)

    def _documents(self, context: Context) -> list[range]:
        if context.documents:
            return list(context.documents)
        return list(context.chunks) if self.rank_chunks else [range(len(context))]

    def _ranked(self, model: CompressorModel, contexts: list[Context]) -> list[list[range]]:
        every = [self._documents(context) for context in contexts]
        passages = [
            self.ranking_passage(model, context.ids[document.start : document.stop], context.question)
            for context, documents in zip(contexts, every, strict=True)
            for document in (documents if len(documents) > 1 else ())
        ]
        merits = (self.merit(reading.losses) for reading in model.read(passages))
        for documents in (own for own in every if len(own) > 1):
            documents.sort(key=dict(zip(documents, merits, strict=False)).__getitem__, reverse=True)
        return every

    def ranking_passage(self, model: CompressorModel, ids: list[int], question: str) -> Passage:
        tokens = (model.bos + ids)[: model.room]
        return Passage(tokens, scored=len(tokens) - 1)

    def merit(self, losses: np.ndarray) -> float:
        return float(losses.mean()) if losses.size else 0.0

    def _steps(self, model: CompressorModel, context: Context, documents: list[range], total: int) -> _Steps:
        documents = sorted(documents, key=lambda document: document.start)
        [kept] = yield from self._walk([_Reader(model.bos, model.room)], context, [(np.concatenate(documents), total)])
        return np.split(kept, np.searchsorted(kept, [document.start for document in documents[1:]]))

    def _walk(self, readers: list[_Reader], context: Context, stretches: list[tuple[np.ndarray, int]]) -> _Steps:
        """Prunes each (places, quota), by the first reader's losses less those of any second."""
        pieces, started = [], False
        for places, quota in stretches:
            kept = [places[:0]]
            for start in range(0, len(places), self.segment):
                segment = places[start : start + self.segment]
                count = (start + len(segment)) * quota // len(places) - start * quota // len(places)
                if 0 < count < len(segment):
                    losses = yield [reader.passage([context.ids[at] for at in segment]) for reader in readers]
                    plain, *asked = (np.pad(each, (len(segment) - len(each), 0)) for each in losses)
                    scores = plain - sum(asked)
                    scores[0] = scores[0] if started else np.inf
                    segment = segment[best(scores, count)]
                kept.append(segment[:count])
                started |= count > 0
                for reader in readers:
                    reader.kept += [context.ids[at] for at in kept[-1]]
            pieces.append(np.concatenate(kept))
        return pieces


@dataclass(frozen=True, kw_only=True)
class LongLLMLingua(LLMLingua):
    """Keeps the documents that best predict the question, and the tokens that the question best predicts."""

    name = "longllmlingua"
    version = 2
    query_aware = True

    def positions(self, model: CompressorModel, chunk: Chunk) -> int:
        if not chunk.question.strip():
            raise UsageError("longllmlingua needs a question.")
        return super().positions(model, chunk) + len(model.encode(chunk.question + CLAIM))

    def ranking_passage(self, model: CompressorModel, ids: list[int], question: str) -> Passage:
        asked = model.encode(question + CLAIM)
        return Passage((model.bos + ids)[: model.room - len(asked)] + asked, scored=len(asked))

    def merit(self, losses: np.ndarray) -> float:
        return -float(losses.mean())

    def _steps(self, model: CompressorModel, context: Context, documents: list[range], total: int) -> _Steps:
        lengths = list(map(len, documents))
        tilt = np.linspace(_RATE_SPREAD, -_RATE_SPREAD, len(lengths)) if len(lengths) > 1 else np.zeros(1)
        shares = quotas(total, lengths, np.clip(total / sum(lengths) + tilt, 0, 1).tolist())
        question = model.encode(context.question)
        # Both see the same kept text.
        readers = [_Reader(model.bos, model.room - len(question)), _Reader(model.bos + question, model.room)]
        return self._walk(readers, context, list(zip(map(np.array, documents), shares, strict=True)))
