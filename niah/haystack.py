"""Cuts prose to a length, and finds where in it a needle goes."""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from random import Random
from typing import Any

from kv_lm_eval.errors import UsageError

# Found in the text, because a full stop's token id depends on what stands around it.
_SENTENCE_END = re.compile(r"""[.!?]["')\]]*(?=\s|[A-Z][a-z ])|[\u3002\uff01\uff1f]""")
_LONGEST_SENTENCE = 120  # tokens; where no sentence ends that near, a word's end serves
_MAX_CHARACTERS = 2**24


@dataclass(frozen=True)
class Placed:
    before: str
    after: str
    depth: float  # percent of the haystack's tokens that really precede the needle


class Haystack:
    def __init__(self, text: str, tokenizer: Any) -> None:
        self.text, self.tokenizer = text[:_MAX_CHARACTERS].strip() + "\n", tokenizer
        self._starts = [0, *(end.end() for end in _SENTENCE_END.finditer(self.text.rstrip()[:-1]))]

    def start(self, trial: int, seed: int) -> int:
        """The first trial starts where the text does, and each other at a sentence of its own."""
        if trial >= len(self._starts):
            raise UsageError(
                f"The haystack has {len(self._starts)} sentences, too few for {trial + 1} different trials."
            )
        others = self._starts[1:]
        Random(seed).shuffle(others)
        return [0, *others][trial]

    def cut(self, start: int, tokens: int) -> "Stretch":
        """That many tokens from character `start` on. The text repeats if it is too short."""
        rotated, characters = (self.text[start:] + self.text[:start]).lstrip(), 5 * tokens
        while True:
            text = (rotated * (characters // len(rotated) + 1))[:characters]
            encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            if len(ends := [end for _, end in encoded["offset_mapping"]]) > tokens:
                return Stretch(text[: ends[tokens - 1]], ends[:tokens])
            characters *= 2


class Stretch:
    def __init__(self, text: str, token_ends: list[int]) -> None:
        self.text, self.token_ends = text, token_ends
        self.sentence_ends = [0, *(end.end() for end in _SENTENCE_END.finditer(text))]

    def place(self, depth: float) -> Placed:
        """Splits at the last sentence end at or before `depth` percent. Depth 100 is the very end."""
        tokens = len(self.token_ends)
        wanted = int(tokens * depth / 100)
        split = target = self.token_ends[wanted - 1] if wanted else 0
        if wanted < tokens:
            split = self.sentence_ends[bisect_right(self.sentence_ends, target) - 1]
            if wanted - bisect_left(self.token_ends, split) > _LONGEST_SENTENCE:
                space = self.text.rfind(" ", self.token_ends[wanted - _LONGEST_SENTENCE], target + 1)
                split = target if space < 0 else space
        return Placed(self.text[:split], self.text[split:], 100 * bisect_right(self.token_ends, split) / tokens)
