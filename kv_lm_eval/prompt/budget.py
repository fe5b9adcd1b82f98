"""How many tokens stay, and which."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from kv_lm_eval.errors import UsageError
from kv_lm_eval.validation import KeptShare, PositiveInt, convert_fields

DEFAULT_TARGET = 2000


@dataclass(frozen=True, kw_only=True)
class PromptBudget:
    target_token: PositiveInt | None = None
    compress_rate: KeptShare | None = None
    budget_policy: Literal["chunk", "global"] = "chunk"

    def __post_init__(self) -> None:
        convert_fields(self)
        if self.target_token and self.compress_rate:
            raise UsageError("Give target_token or compress_rate, not both.")
        if not self.compress_rate:
            object.__setattr__(self, "target_token", self.target_token or DEFAULT_TARGET)

    def tokens(self, length: int) -> int:
        return min(length, self.target_token or int(length * Fraction(str(self.compress_rate))))

    @property
    def size(self) -> str:
        return f"t{self.target_token}" if self.target_token else f"r{self.compress_rate}"

    def __str__(self) -> str:
        return f"{self.size}_{self.budget_policy}"


def quotas(total: int, lengths: Sequence[int], rates: Sequence[float] | None = None) -> list[int]:
    """Shares `total` in proportion to length times rate, none above its length. The largest fractions round up."""
    weights = [length * Fraction(rate) for length, rate in zip(lengths, rates or [1] * len(lengths), strict=True)]
    shares, open_ = list(map(Fraction, lengths)), [at for at, length in enumerate(lengths) if length]
    while open_:
        if not any(weights[at] for at in open_):  # all that have a rate are full
            weights = list(map(Fraction, lengths))
        left = total - sum(lengths) + sum(lengths[at] for at in open_)
        scale = left / Fraction(sum(weights[at] for at in open_))
        if (unfilled := [at for at in open_ if weights[at] * scale < lengths[at]]) == open_:
            for at in open_:
                shares[at] = weights[at] * scale
            break
        open_ = unfilled
    whole = list(map(int, shares))
    for at in sorted(range(len(shares)), key=lambda at: whole[at] - shares[at])[: total - sum(whole)]:
        whole[at] += 1
    return whole


def best(scores: np.ndarray, count: int, starts_word: np.ndarray | None = None) -> np.ndarray:
    """The places of the `count` highest scores, in order; ties favour the earlier. Words stay or go whole."""
    order = np.argsort(-scores, kind="stable")  # a word's tokens have one score, and so stay side by side
    while starts_word is not None and 0 < count < len(order) and order[count] and not starts_word[order[count]]:
        count -= 1
    return np.sort(order[:count])
