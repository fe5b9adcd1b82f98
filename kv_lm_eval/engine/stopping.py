"""Finds where a row's reply ends, and cuts its text there."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from kv_lm_eval import reasoning
from kv_lm_eval.chat import turn_end
from kv_lm_eval.engine.options import Options
from kv_lm_eval.engine.requests import Encoded
from kv_lm_eval.engine.results import CacheSize, Generation
from kv_lm_eval.errors import UsageError

_MARKER_TOKENS = reasoning.LONGEST_MARKER + 2  # a token holds at least one byte; decoders may drop the first's space


@dataclass
class _Progress:
    """How far one reply has been read, so that each call looks only at its newest tokens."""

    tokens: list[int]  # the row's own list, held so that no other gets its id
    inside: bool  # its reasoning
    read: int = 0  # tokens
    start: int = 0  # of the stretch of reasoning or answer that it is in
    in_gap: bool = False  # in the white space before or after reasoning, which ends nothing


def _first_length(holds: Callable[[int], bool], checked: int, end: int) -> int | None:
    """The least length past `checked`, and at most `end`, of which `holds` is true."""
    if end <= checked or not holds(end):
        return None
    return bisect_left(range(end), True, lo=checked + 1, key=holds)


class Stopping:
    def __init__(self, options: Options, tokenizer: Any) -> None:
        self.options, self.tokenizer = options, tokenizer
        self.strings = [string for string in options.stop_strings if string]
        if self.strings and tokenizer is None:
            raise UsageError("Stop strings need a tokenizer: Engine(model, tokenizer).")
        self.lookback = max((len(string.encode()) for string in self.strings), default=0) + 2
        if tokenizer is not None:
            self._markers, self._turn_end = reasoning.Markers(tokenizer), turn_end(tokenizer)
        self._progress: dict[int, _Progress] = {}  # by the id of a row's list of tokens

    def finish(
        self, request: Encoded, tokens: list[int], checked: int, size: Callable[[int], CacheSize]
    ) -> Generation | None:
        """The reply, if it has ended. Tokens beyond its end are dropped.

        A row passes the same list each time. It held `checked` tokens at the last call.
        """
        eos = next((i + 1 for i in range(checked, len(tokens)) if tokens[i] in self.options.eos_token_id), None)
        end = eos or len(tokens)
        is_last = eos is not None or end >= self.options.max_new_tokens
        stop = None
        if self.tokenizer is None or self.options.stop_in_reasoning:
            stop = self._first_stop(tokens, 0, checked, end)
        elif self.strings or self.options.stop_token_ids:
            if id(tokens) not in self._progress:
                self._progress[id(tokens)] = _Progress(tokens, inside=self._opened(request))
            stop = self._stop_outside_reasoning(self._progress[id(tokens)], end, is_last)
        if stop is None and not is_last:
            return None

        self._progress.pop(id(tokens), None)
        end = stop or end
        reason: Literal["eos", "stop", "length"] = "eos" if end == eos else "stop" if stop else "length"
        text, answer = self._texts(request, tokens[:end], reason == "eos")
        return Generation(text, tokens[:end], reason, size(end), answer)

    def _opened(self, request: Encoded) -> bool:
        return self._markers.opened_by(request.prefilled[-_MARKER_TOKENS:] + request.fed[-_MARKER_TOKENS:])

    def _texts(self, request: Encoded, tokens: list[int], at_eos: bool) -> tuple[str, str | None]:
        """The whole reply, and its answer."""
        if self.tokenizer is None:
            return "", ""
        if at_eos and tokens[-1] == self._turn_end:  # not every tokenizer marks it as special
            tokens = tokens[:-1]
        text, opened = self._markers.decode(tokens), self._opened(request)
        if self.options.stop_in_reasoning:
            text = text[: min((text.index(string) for string in self.strings if string in text), default=len(text))]
        else:
            text = reasoning.cut_at_stop(text, opened, self.strings)
        return text, reasoning.answer_of(text, opened)

    def _stop_outside_reasoning(self, progress: _Progress, end: int, is_last: bool) -> int | None:
        """Reads on to `end`, one stretch of reasoning or answer at a time. Gives the length at the first stop."""
        tokens = progress.tokens
        if progress.read == 0 and not progress.inside:
            # A newline before <think> is no stop, and what follows it shows only later.
            head = self.tokenizer.decode(tokens[: min(end, _MARKER_TOKENS)])
            if reasoning.may_become_opening(head) and end < _MARKER_TOKENS and not is_last:
                return None
            progress.in_gap = reasoning.starts_with_opening(head)

        while True:
            first = max(progress.start, progress.read - _MARKER_TOKENS)

            def holds_marker(length: int, first: int = first) -> bool:
                return reasoning.has_marker(self.tokenizer.decode(tokens[first:length]))

            marker_end = _first_length(holds_marker, progress.read, end)
            stretch_end = end if marker_end is None else marker_end - 1
            if not progress.inside and (stop := self._stop_in_answer(progress, stretch_end)):
                return stop
            if marker_end is None:
                progress.read = end
                return None
            progress.inside = reasoning.left_open(self.tokenizer.decode(tokens[first:marker_end])) is not None
            progress.read = progress.start = marker_end
            progress.in_gap = True

    def _stop_in_answer(self, progress: _Progress, end: int) -> int | None:
        while progress.in_gap and progress.start < end:
            if self.tokenizer.decode(progress.tokens[progress.start : progress.start + 1]).strip():
                progress.in_gap = False
            else:
                progress.start += 1
        return self._first_stop(progress.tokens, progress.start, max(progress.start, progress.read), end)

    def _first_stop(self, tokens: list[int], start: int, checked: int, end: int) -> int | None:
        """The length at the first stop that lies after `start` and ends after `checked`."""
        by_token = next((i + 1 for i in range(checked, end) if tokens[i] in self.options.stop_token_ids), None)
        first = max(start, checked - self.lookback)

        def holds_string(length: int) -> bool:
            text = self.tokenizer.decode(tokens[first:length])
            if first == start > 0:  # the answer starts after the white space that follows reasoning
                text = text.lstrip()
            return any(string in text for string in self.strings)

        by_string = _first_length(holds_string, checked, by_token or end) if self.strings else None
        return by_string or by_token
