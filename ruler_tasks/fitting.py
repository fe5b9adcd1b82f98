"""Fits samples to a length, and gives them as rows of the official files."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from random import Random
from typing import Any

from kv_lm_eval.errors import UsageError
from kv_lm_eval.runs.files import Row
from kv_lm_eval.runs.prompts import Text
from kv_lm_eval.sizes import LIMITS
from ruler_tasks.corpora import Corpora
from ruler_tasks.counting import TokenCounter
from ruler_tasks.generators import GENERATORS, Needles, Sample, Setup

MAX_LENGTH = LIMITS["tokens in a generated sample"]
_FILL = 0.9


class Samples:
    """One task at one length. Sample i depends only on the seed, the task, the length and i."""

    def __init__(self, task: str, length: int, seed: int, counter: TokenCounter, corpora: Corpora) -> None:
        self.task, self.length, self.seed, self.counter = task, length, seed, counter
        self.generator = GENERATORS[task]
        self.setup = Setup(length, corpora, lambda text: Text(text, 0).as_user_turn(counter.tokenizer).text, counter)
        self._draw = lru_cache(maxsize=4)(self._measured)

    def _measured(self, index: int, size: int) -> tuple[Sample, int]:
        sample = self.generator.draw(self.setup, Random(f"{self.seed} {self.task} {self.length} {index}"), size, index)
        return sample, self.counter(sample.input + sample.answer_prefix) + self.generator.new_tokens

    def _largest_size(self) -> int:
        """The largest size at which the first sample fits."""
        low = self.generator.smallest
        high, offline = max(low, 8), self.generator.offline_size()
        while self._draw(0, high)[1] <= self.length:
            low, high = high, int(min(2 * high, offline if high < offline else 2 * high))
        return low + bisect_right(range(low + 1, high), self.length, key=lambda size: self._draw(0, size)[1])

    def _fitted(self, index: int, size: int) -> tuple[Sample, int]:
        step, smallest = self.generator.step(self.length), self.generator.smallest
        while (used := self._draw(index, size)[1]) > self.length:
            if size == smallest:
                raise UsageError(f"{self.task} does not fit length {self.length}: sample {index} needs {used} tokens.")
            size = max(size - step, smallest)
        while self._draw(index, size)[1] < _FILL * self.length and self._draw(index, size + step)[1] <= self.length:
            size += step
        return self._draw(index, size)

    def rows(self, count: int) -> Iterator[Row]:
        size = self._largest_size()
        first = self._draw(0, size)[0]
        if not self.counter.confirm(first.input + first.answer_prefix):
            self._draw.cache_clear()
            size = self._largest_size()
        for index in range(count):
            sample, used = self._fitted(index, size)
            row: dict[str, Any] = {"index": index, "input": sample.input, "outputs": sample.outputs, "length": used}
            row |= {"length_w_model_temp": used, "answer_prefix": sample.answer_prefix}
            if isinstance(self.generator, Needles):
                row["token_position_answer"] = self.counter(sample.input.partition(sample.outputs[0])[0])
            yield row
