"""A prompt method on a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from kv_lm_eval.errors import NonFiniteLogitsError, UsageError
from kv_lm_eval.plugins import is_built_in
from kv_lm_eval.prompt.base import Chunk, Chunked, Pieces, PromptMethod, Pruner, Scorer, ZeroShot
from kv_lm_eval.prompt.budget import PromptBudget
from kv_lm_eval.prompt.context import Context
from kv_lm_eval.prompt.model import CompressorModel


@dataclass(frozen=True)
class Compressed:
    text: str
    kept: list[int]  # places among the context's tokens, in the text's order
    actual_ratio: float  # the text's tokens over the context's


class PromptCompressor:
    def __init__(self, method: PromptMethod, model: CompressorModel, folder: Path | None = None) -> None:
        """`folder` keeps what the method finds out about the model."""
        self.method, self.model, self.folder = method, model, folder

    @cached_property
    def ready(self) -> Any:
        """The method as it runs on this model. Asking for it loads the model, and refuses one that does not suit."""
        if isinstance(self.method, Chunked):
            self.method.weights(self.model)
        return self.method.for_model(self.model, self.folder)

    def compress(self, context: str | Sequence[str], question: str = "", **budget: Any) -> Compressed:
        """`context` is a text or a list of documents. See `PromptBudget` for `budget`."""
        size = PromptBudget(**budget)
        self.method.check_budget(size)
        split = self.split(context, question)
        self.ready.check(self.model, split.text, question)
        return self.cut([split], self.score([split]), [size])[0][0]

    def split(self, context: str | Sequence[str], question: str = "") -> Context:
        return self.method.split(self.model, context, question)

    def score(self, contexts: Sequence[Context]) -> list[np.ndarray]:
        """A number per token, or none at all from a method that has no scores."""
        if not isinstance(self.method, Scorer) or not contexts:
            return [np.zeros(0) for _ in contexts]
        chunks = [Chunk(each.ids[at.start : at.stop], each.question) for each in contexts for at in each.chunks]
        found = [np.asarray(scores, np.float32) for scores in self.ready.score(self.model, chunks)]
        if [scores.shape for scores in found] != [(len(chunk.ids),) for chunk in chunks]:
            raise UsageError(f"{self.method.shown_name()} should give each chunk one score per token.")
        if not all(np.isfinite(scores).all() for scores in found):
            if not is_built_in(type(self.method)):
                raise UsageError(f"{self.method.shown_name()}.score gave NaN or infinite scores.")
            raise NonFiniteLogitsError(self.method.shown_name())
        parts = iter(found)
        joined = (np.concatenate([np.zeros(0), *islice(parts, len(context.chunks))]) for context in contexts)
        return [each.astype(np.float32) for each in map(self.method.finish, contexts, joined)]

    def cut(
        self, contexts: Sequence[Context], scores: Sequence[np.ndarray], budgets: Sequence[PromptBudget]
    ) -> list[list[Compressed]]:
        """As [context][budget]. Only a method without scores needs the model's weights for this."""
        method = self.method
        jobs = [
            (at, budget)
            for at, context in enumerate(contexts)
            for budget in budgets
            if isinstance(method, ZeroShot)
            or (isinstance(method, Chunked) and budget.tokens(len(context)) < len(context))
        ]
        chosen: list[Pieces] = [[] for _ in jobs]
        if isinstance(method, Scorer):
            chosen = [method.select(contexts[at], scores[at], budget) for at, budget in jobs]
        elif isinstance(method, Pruner) and jobs:
            chosen = self.ready.prune(self.model, [(contexts[at], size.tokens(len(contexts[at]))) for at, size in jobs])
        pieces = dict(zip(jobs, chosen, strict=True))
        return [[self._text(each, pieces.get((at, size))) for size in budgets] for at, each in enumerate(contexts)]

    def _text(self, context: Context, pieces: Pieces | None) -> Compressed:
        if pieces is None:
            return Compressed(context.text, list(range(len(context))), 1.0)
        text = context.keeping(pieces)
        kept = [place for piece in pieces for place in piece.tolist()]
        return Compressed(text, kept, len(self.model.encode(text)) / max(1, len(context)))
