"""The formats in which models reason, and which part of a reply is its answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

# Goes into the keys of results that depend on these rules. Raise it when they change.
RULES = {"replies": 2}


@dataclass(frozen=True)
class Format:
    opening: str
    closing: str  # the answer follows it
    ending: str  # what closes a block that a prompt has opened
    empty: str  # what a reply without reasoning starts with
    channel: bool = False  # every message has a header, so even a plain answer follows `closing`
    reopening: str = ""  # leaves the answer for another message


def _tags(opening: str, closing: str) -> Format:
    return Format(opening, closing, ending=closing, empty=opening + closing)


def _channels(opening: str, closing: str, next_message: str, answer_header: str) -> Format:
    return Format(opening, closing, next_message + answer_header, answer_header, channel=True, reopening=next_message)


FORMATS = (
    Format("<think>", "</think>", "\n</think>\n\n", "<think>\n\n</think>\n\n"),  # Qwen, DeepSeek, GLM, Phi, OLMo
    Format("<|channel>thought", "<channel|>", "<channel|>", "<|channel>thought\n<channel|>"),  # Gemma 4
    _tags("[THINK]", "[/THINK]"),  # Mistral
    _tags("<seed:think>", "</seed:think>"),  # Seed
    _tags("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    _tags("<|begin_of_thought|>", "<|end_of_thought|>"),  # OpenThinker, Sky-T1
    _tags("◁think▷", "◁/think▷"),  # Kimi-VL
    _channels("<|channel|>", "final<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),  # gpt-oss
    _channels("to=self<|message|>", "to=user<|message|>", "<|eom|><|start|>assistant", " to=user<|message|>"),  # Muse
    _channels(  # Inkling
        "<|content_thinking|>", "<|content_text|>", "<|end_message|><|message_model|>", "<|content_text|>"
    ),
)
_BARE_CLOSING = "assistantfinal"  # gpt-oss's, from a server that drops special tokens

_OPENINGS = {text: each for each in FORMATS for text in (each.opening, each.reopening) if text}
_CLOSINGS = (*(each.closing for each in FORMATS), _BARE_CLOSING)
_MARKER = re.compile("|".join(re.escape(text) for text in (*_OPENINGS, *_CLOSINGS)))
# A marker between quotes, or a quoted stretch of one line that starts and ends with markers, as in code.
_QUOTATION = re.compile(rf"""(["'`])(?:{_MARKER.pattern})(?:[^"'`\n]*(?:{_MARKER.pattern}))?\1""")
_TOKEN_NAME = re.compile(r"<[^<>]+>|\[[^][]+\]|◁[^◁▷]+▷")
LONGEST_MARKER = max(len(text.encode()) for text in (*_OPENINGS, *_CLOSINGS))  # in bytes, and so at most in tokens


def has_marker(text: str) -> bool:
    return _MARKER.search(text) is not None


def left_open(text: str) -> Format | None:
    """The format of the block that the text's last marker opens."""
    markers = _MARKER.findall(text)
    return _OPENINGS.get(markers[-1]) if markers else None


def opened_by(prompt: str) -> Format | None:
    """The format of the block that a prompt's last words open. An opening further up is only a mention."""
    ending = prompt.rstrip()
    return next((each for each in FORMATS if ending.endswith(each.opening)), None)


def starts_with_opening(reply: str) -> bool:
    return reply.lstrip().startswith(tuple(_OPENINGS))


def may_become_opening(reply: str) -> bool:
    """Whether the reply so far is no more than white space and a part of an opening."""
    start = reply.lstrip().rstrip("\ufffd")  # that stands for the first bytes of a character
    return any(opening.startswith(start) and opening != start for opening in _OPENINGS)


def _answer_parts(reply: str, opened: bool) -> list[slice] | None:
    """The stretches of the reply that lie outside its reasoning. None if it ends there without an answer."""
    parts: list[slice] = []
    start, inside = 0, opened
    opening = None  # where the reply itself opened the block that it is in
    quotation_end = 0
    for marker in _MARKER.finditer(reply):
        if not inside and marker.start() > start and (quotation := _QUOTATION.match(reply, marker.start() - 1)):
            quotation_end = quotation.end()
        if marker.start() < quotation_end:
            continue
        if marker[0] in _OPENINGS:
            if not inside:
                inside, opening = True, marker
            continue
        if not inside:  # the opening was not shown, so all before was reasoning
            parts = []
        elif opening is not None and reply[start : opening.start()].strip():
            parts.append(slice(start, opening.start()))
        inside, opening = False, None
        start = len(reply) - len(reply[marker.end() :].lstrip())

    if not inside or (opening is not None and _is_mention(reply[start : opening.start()], opening[0])):
        return [*parts, slice(start, len(reply))]
    if opening is not None and reply[start : opening.start()].strip():
        parts.append(slice(start, opening.start()))
    return parts or None


def _is_mention(before: str, unclosed: str) -> bool:
    """A tag in the middle of a line that nothing closes is text like any other."""
    line = before.rpartition("\n")[2]
    return bool(line.strip()) and not _OPENINGS[unclosed].channel


def answer_of(reply: str, opened: bool = False) -> str | None:
    """The reply without its reasoning, or None if it never gets past that. `opened`: the prompt began the reasoning."""
    parts = _answer_parts(reply, opened)
    return None if parts is None else "".join(reply[part] for part in parts)


def cut_at_stop(reply: str, opened: bool, stops: Sequence[str]) -> str:
    """The reply up to its first stop string outside the reasoning."""
    for part in _answer_parts(reply, opened) or []:
        places = [reply.index(stop, part.start) for stop in stops if stop in reply[part]]
        if places:
            return reply[: min(places)]
    return reply


def token_names(text: str) -> list[str]:
    """The pieces of a marker that a tokenizer may have as single tokens."""
    return _TOKEN_NAME.findall(text)


class Markers:
    """The markers as one tokenizer spells them."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.formats = [each for each in FORMATS if self._has_tokens(each.opening + each.closing)]
        self.special: dict[int, str] = {}  # their tokens that decoding would drop
        for each in self.formats:
            for name in token_names(each.opening + each.closing + each.reopening):
                token = self._token(name)
                if token is not None and not tokenizer.decode([token], skip_special_tokens=True):
                    self.special[token] = name

    def _token(self, name: str) -> int | None:
        token = self._tokenizer.convert_tokens_to_ids(name)  # an unknown name gives None or the unknown token
        return token if token is not None and self._tokenizer.convert_ids_to_tokens(token) == name else None

    def _has_tokens(self, text: str) -> bool:
        return all(self._token(name) is not None for name in token_names(text))

    def opened_by(self, prompt: Sequence[int]) -> bool:
        return opened_by(self._tokenizer.decode(list(prompt[-LONGEST_MARKER:]))) is not None

    def decode(self, tokens: Sequence[int]) -> str:
        """The text without special tokens, save those that mark reasoning."""
        pieces = []
        for is_marker, run in groupby(tokens, self.special.__contains__):
            if is_marker:
                pieces += [self.special[token] for token in run]
            else:
                pieces.append(self._tokenizer.decode(list(run), skip_special_tokens=True))
        return "".join(pieces)
