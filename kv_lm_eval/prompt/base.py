"""What a prompt method is. Most only score tokens; one shared step applies the budget."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from kv_lm_eval import DEFAULT_MODEL
from kv_lm_eval.errors import UsageError
from kv_lm_eval.passages import Passage, Reading
from kv_lm_eval.plugins import Pluggable, spelling
from kv_lm_eval.prompt.budget import PromptBudget, best, quotas
from kv_lm_eval.prompt.context import Context
from kv_lm_eval.prompt.model import CompressorModel
from kv_lm_eval.validation import PositiveInt

if TYPE_CHECKING:
    from kv_lm_eval.engine.reading import Attention

Pieces = list[np.ndarray]  # the places of kept tokens, in the output's order; a blank line parts two pieces
_SHORT_NAMES = {"rollout_m": "m", "chunk_size": "cs", "contrast_alpha": "ca"}  # always in a file's name


@dataclass(frozen=True)
class Chunk:
    ids: list[int]
    question: str  # empty for a method that is not query-aware


@dataclass(frozen=True, kw_only=True)
class PromptMethod(Pluggable):
    """A method's fields are its parameters."""

    query_aware: ClassVar[bool] = False
    default_model: ClassVar[str] = DEFAULT_MODEL

    @property
    def parameters(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def describe(self) -> dict[str, Any]:
        """All that decides the method's results."""
        described = {"method": self.shown_name(), "method_version": self.version, "source": None}
        return described | self.parameters | self.users_identity()

    def name_parts(self) -> list[str]:
        """What follows the method in a file's name."""
        own, defaults = self.parameters, type(self)().parameters
        unusual = (name for name in own if name not in _SHORT_NAMES and own[name] != defaults[name])
        usual = [f"{short}{own[name]}" for name, short in _SHORT_NAMES.items() if name in own]
        return usual + [f"{name}-{spelling(own[name])}" for name in unusual]

    def split(self, model: CompressorModel, context: str | Sequence[str], question: str) -> Context:
        return Context.of(model.tokenizer, context, question if self.query_aware else "")

    def check_budget(self, budget: PromptBudget) -> None:
        """Refuses a budget that the method cannot meet."""

    def weights(self, model: CompressorModel) -> Any:
        """Loads the model that the method runs, and refuses one that it cannot use."""
        model.engine.anatomy.refuse_recurrence(self.shown_name())
        return model.engine.model

    def for_model(self, model: CompressorModel, folder: Path | None) -> Self:
        """The method with whatever depends on the model filled in. That may be saved in `folder`."""
        self.refuse_changed_files()
        return self

    def check(self, model: CompressorModel, context: str, question: str) -> None:
        """Refuses, without running it, a sample that the method could not take."""


@dataclass(frozen=True, kw_only=True)
class Original(PromptMethod):
    """The whole context."""

    name = "original"


@dataclass(frozen=True, kw_only=True)
class ZeroShot(PromptMethod):
    """No context."""

    name = "zero-shot"


@dataclass(frozen=True, kw_only=True)
class Chunked(PromptMethod):
    chunk_size: PositiveInt = 1024

    def split(self, model: CompressorModel, context: str | Sequence[str], question: str) -> Context:
        return super().split(model, context, question).in_chunks(self.chunk_size)

    def positions(self, model: CompressorModel, chunk: Chunk) -> int:
        """How many the model needs for this chunk."""
        return len(model.bos) + len(chunk.ids)

    def sized_by(self) -> str:
        """The parameter that lowers that number."""
        return "chunk_size"

    def check(self, model: CompressorModel, context: str, question: str) -> None:
        tokens = min(self.chunk_size, len(context.encode(errors="replace")) + 1)
        longest = Chunk([0] * tokens, question if self.query_aware else "")
        if (needed := self.positions(model, longest)) > model.room:
            raise UsageError(
                f"{self.shown_name()} needs {needed} positions for a chunk, and {model.name} has {model.room}. "
                f"Lower {self.sized_by()}."
            )


@dataclass(frozen=True, kw_only=True)
class Scorer(Chunked, ABC):
    """Scores each token once. The scores serve every budget."""

    first_token_ranks_first: ClassVar[bool] = False

    @abstractmethod
    def score(self, model: CompressorModel, chunks: Sequence[Chunk]) -> Iterable[Any]:
        """For each chunk, a number per token. The highest are kept."""

    def finish(self, context: Context, scores: np.ndarray) -> np.ndarray:
        """A whole context's scores, from those of its chunks."""
        if self.first_token_ranks_first and len(context):
            firsts = [chunk.start for chunk in context.chunks]
            scores[firsts] = np.delete(scores, firsts).max(initial=0) + 1
        return scores

    def select(self, context: Context, scores: np.ndarray, budget: PromptBudget) -> Pieces:
        total, words = budget.tokens(len(context)), context.starts_word
        if budget.budget_policy == "global":
            return [best(scores, total, words)]
        spans = [slice(chunk.start, chunk.stop) for chunk in context.chunks]
        return [
            span.start + best(scores[span], quota, None if words is None else words[span])
            for span, quota in zip(spans, quotas(total, list(map(len, context.chunks))), strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class AttentionScorer(Scorer, ABC):
    """Scores a chunk from one pass over it. `reduce` sees each layer's attention as it is produced."""

    @abstractmethod
    def passage(self, model: CompressorModel, chunk: Chunk) -> Passage:
        """It starts with any BOS, and then the chunk."""

    @abstractmethod
    def reduce(self, passage: Passage, attention: "Attention") -> Any: ...

    @abstractmethod
    def combine(self, reading: Reading, columns: slice) -> np.ndarray:
        """The scores of the passage's tokens at `columns`."""

    def layers_needed(self) -> int | None:
        return None

    def positions(self, model: CompressorModel, chunk: Chunk) -> int:
        return self.passage(model, chunk).positions

    def score(self, model: CompressorModel, chunks: Sequence[Chunk]) -> Iterable[np.ndarray]:
        readings = model.read([self.passage(model, chunk) for chunk in chunks], self.reduce, self.layers_needed())
        for chunk, reading in zip(chunks, readings, strict=True):
            yield self.combine(reading, slice(len(model.bos), len(model.bos) + len(chunk.ids)))


@dataclass(frozen=True, kw_only=True)
class Pruner(Chunked, ABC):
    """Decides in steps that depend on the budget, and so has no scores to save."""

    @abstractmethod
    def prune(self, model: CompressorModel, jobs: Sequence[tuple[Context, int]]) -> list[Pieces]:
        """What stays of each (context, tokens to keep). That number is below the context's length."""

    def check_budget(self, budget: PromptBudget) -> None:
        if budget.budget_policy != "chunk":
            raise UsageError(f"{self.shown_name()} has no scores to rank across chunks, so no global budget_policy.")


def layer_mean(layers: Sequence[Any]) -> np.ndarray:
    """Of tensors, which may lie on several devices."""
    return np.mean([each.cpu().numpy() for each in layers], 0)


def rescaled(scores: np.ndarray) -> np.ndarray:
    """From 0 to 1, or zeros if they are all the same."""
    spread = np.ptp(scores) if scores.size else 0
    return (scores - scores.min()) / spread if spread else scores * 0
