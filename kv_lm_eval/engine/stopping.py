"""Finds where a row's answer ends, and cuts its text there."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, Literal

from kv_lm_eval.engine.options import Options
from kv_lm_eval.engine.requests import Encoded
from kv_lm_eval.engine.results import CacheSize, Generation
from kv_lm_eval.errors import UsageError


class Stopping:
    def __init__(self, options: Options, tokenizer: Any) -> None:
        self.options, self.tokenizer = options, tokenizer
        self.strings = [string for string in options.stop_strings if string]
        if self.strings and tokenizer is None:
            raise UsageError("Stop strings need a tokenizer: Engine(model, tokenizer).")
        # A token holds at least one byte. The margin covers decoders that drop the first token's space.
        self.lookback = max((len(string.encode()) for string in self.strings), default=0) + 2

    def finish(
        self, request: Encoded, tokens: list[int], checked: int, size: Callable[[int], CacheSize]
    ) -> Generation | None:
        """The answer, if it ends after the first `checked` tokens. Tokens beyond its end are dropped."""
        eos = next((i + 1 for i in range(checked, len(tokens)) if tokens[i] in self.options.eos_token_id), None)
        end, start = eos or len(tokens), max(0, checked - self.lookback)

        def stopped(length: int) -> bool:
            text = self.tokenizer.decode(tokens[start:length])
            return any(string in text for string in self.strings)

        reason: Literal["eos", "stop", "length"]
        if self.strings and stopped(end):
            end = bisect_left(range(end), True, lo=checked + 1, key=stopped)
            reason = "eos" if end == eos else "stop"
        elif eos or end >= self.options.max_new_tokens:
            reason = "eos" if eos else "length"
        else:
            return None
        text = "" if self.tokenizer is None else self.tokenizer.decode(tokens[:end], skip_special_tokens=True)
        cut = min((text.index(string) for string in self.strings if string in text), default=len(text))
        return Generation(text[:cut], tokens[:end], reason, size(end))
