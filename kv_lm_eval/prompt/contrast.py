"""DAPC's query-aware scores: the attention of a suffix that asks the question, less that of one that does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kv_lm_eval.errors import UsageError
from kv_lm_eval.passages import Passage, Reading
from kv_lm_eval.prompt.base import AttentionScorer, Chunk, layer_mean, rescaled
from kv_lm_eval.prompt.model import CompressorModel
from kv_lm_eval.validation import NonNegativeInt

if TYPE_CHECKING:
    from kv_lm_eval.engine.reading import Attention

POSITIVE = " Pay more attention to key information about: {} "
NEGATIVE = " pay attention to redundant information. "


def roll(shares: np.ndarray, layers: Sequence["Attention"], columns: slice, residual: bool) -> np.ndarray:
    """Carries row vectors over the tokens at `columns` down through `layers`, the last one first."""
    for attention in reversed(layers):
        carried = attention.carry(np.pad(shares, [*[(0, 0)] * (shares.ndim - 1), (columns.start, 0)]))[..., columns]
        shares = (shares + carried) / 2 if residual else carried
    return shares


@dataclass(frozen=True, kw_only=True)
class QuestionAttention(AttentionScorer):
    """Keeps what the question attends to."""

    name = "attn-qa"
    query_aware = True

    def passage(self, model: CompressorModel, chunk: Chunk) -> Passage:
        """Both suffixes follow one pass over the chunk."""
        suffixes = [POSITIVE.format(chunk.question), NEGATIVE][: len(self.signs)]
        return Passage(model.bos + chunk.ids, [model.encode(suffix) for suffix in suffixes])

    @property
    def signs(self) -> list[float]:
        """The weight of each suffix's attention."""
        return [1.0]

    def suffix_attention(self, passage: Passage, attention: "Attention") -> Any:
        means = (attention.followed_by(at).mean(len(suffix)) for at, suffix in enumerate(passage.suffixes))
        return sum(sign * mean[: len(passage.tokens)] for sign, mean in zip(self.signs, means, strict=True))

    def reduce(self, passage: Passage, attention: "Attention") -> Any:
        return self.suffix_attention(passage, attention)

    def combine(self, reading: Reading, columns: slice) -> np.ndarray:
        return layer_mean(reading.layers)[columns]


@dataclass(frozen=True, kw_only=True)
class Contrast(QuestionAttention):
    """`attn-qa`, less the attention that tokens get whatever is asked."""

    name = "p-contrast-qa"

    contrast_alpha: float = 1.0

    @property
    def signs(self) -> list[float]:
        return [1.0, -self.contrast_alpha]


@dataclass(frozen=True, kw_only=True)
class Rollout(QuestionAttention):
    """The question's attention in the last layer, carried down to the input."""

    name = "rollout-qa"

    rollout_residual: bool = False  # Abnar and Zuidema's (A + I) / 2

    def reduce(self, passage: Passage, attention: "Attention") -> Any:
        return passage, attention  # queries and keys; no matrix is held

    def combine(self, reading: Reading, columns: slice) -> np.ndarray:
        top = layer_mean([self.suffix_attention(*reading.layers[-1])])[columns]
        return roll(top, [attention for _, attention in reading.layers[:-1]], columns, self.rollout_residual)


@dataclass(frozen=True, kw_only=True)
class ContrastRollout(Rollout, Contrast):
    """`rollout-qa`, less the same for the negative suffix. Rolling is linear, so their difference is rolled once."""

    name = "contrast-rollout-qa"


@dataclass(frozen=True, kw_only=True)
class RolloutContrast(Contrast):
    """The contrast of the upper layers, carried down through the lowest `rollout_m`."""

    name = "rollout-contrast-qa"

    rollout_m: NonNegativeInt = 1
    rollout_residual: bool = False

    def for_model(self, model: CompressorModel, folder: Path | None) -> Self:
        if self.rollout_m >= model.layers:
            raise UsageError(f"rollout_m={self.rollout_m} should be below the model's {model.layers} layers.")
        return self

    def passage(self, model: CompressorModel, chunk: Chunk) -> Passage:
        negative, positive = model.encode(NEGATIVE), model.encode(POSITIVE.format(chunk.question))
        suffix = negative + model.encode("\n") + positive
        return _InTurn(model.bos + chunk.ids, [suffix], sizes=(len(negative), len(positive)))

    def reduce(self, passage: Any, attention: "Attention") -> Any:
        if attention.layer < self.rollout_m:
            return attention
        (negative, positive), length = passage.sizes, len(passage.tokens)
        both = attention.followed_by(0)
        asked, unasked = both.mean(positive), both.until(length + negative).mean(negative)
        return asked[:length] - self.contrast_alpha * unasked[:length]

    def combine(self, reading: Reading, columns: slice) -> np.ndarray:
        top = rescaled(layer_mean(reading.layers[self.rollout_m :])[columns])
        return roll(top, reading.layers[: self.rollout_m], columns, self.rollout_residual)


@dataclass(frozen=True)
class _InTurn(Passage):
    """One suffix, which starts with the negative one and ends with the positive one."""

    sizes: Sequence[int] = ()
