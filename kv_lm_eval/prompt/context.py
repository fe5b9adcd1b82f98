"""A context as tokens and chunks, and the text that is left when some tokens go.

Kept text is cut out of the original by the tokens' offsets. Decoding would turn the bytes of a split character into
replacement marks, or join them into a character that was never there.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from kv_lm_eval.runs.files import encodable

_STOPS = ".\n\N{IDEOGRAPHIC FULL STOP}"
_BETWEEN_PIECES = "\n\n"


@dataclass(frozen=True)
class Context:
    text: str
    question: str
    ids: list[int]
    starts: np.ndarray  # each token's characters, with any that the tokenizer skipped before it
    ends: np.ndarray
    documents: list[range]  # of tokens; empty unless the caller gave a list
    chunks: Sequence[range] = ()
    starts_word: np.ndarray | None = None  # where only whole words are kept

    @classmethod
    def of(cls, tokenizer: Any, context: str | Sequence[str], question: str) -> "Context":
        texts = [encodable(text) for text in ([context] if isinstance(context, str) else context) if text] or [""]
        encoded = encode(tokenizer, texts, return_offsets_mapping=True)
        ids, starts, ends, documents, first = list[int](), [], [], [], 0
        for text, own, offsets in zip(texts, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            spans = first + np.array(offsets, np.int64).reshape(-1, 2)
            ends.append(np.maximum.accumulate(spans[:, 1]))
            starts.append(np.minimum(spans[:, 0], np.r_[first, ends[-1]][:-1]))
            documents += [range(len(ids), len(ids) + len(own))] * bool(own and not isinstance(context, str))
            ids += own
            first += len(text) + len(_BETWEEN_PIECES)
        text = _BETWEEN_PIECES.join(texts)
        return cls(text, encodable(question), ids, np.concatenate(starts), np.concatenate(ends), documents)

    def __len__(self) -> int:
        return len(self.ids)

    def token_text(self, first: int, last: int) -> str:
        return self.text[self.starts[first] : self.ends[last]]

    def in_chunks(self, size: int) -> "Context":
        """A chunk ends after its last full stop or newline; with none, at the limit or the last word before it."""
        between = np.r_[self.ends[:-1] <= self.starts[1:], True]  # no character is split after the token
        may_end = np.ones(len(self), bool) if self.starts_word is None else np.r_[self.starts_word[1:], True]
        stops = np.array([self.text[end - 1] in _STOPS for end in self.ends], bool) & between & may_end
        chunks = []
        for document in self.documents or [range(len(self))]:
            start = document.start
            while start < document.stop:
                end = min(start + size, document.stop)
                for allowed in (stops, may_end) if end < document.stop else ():
                    if (found := np.flatnonzero(allowed[start:end])).size:
                        end = start + int(found[-1]) + 1
                        break
                chunks.append(range(start, end))
                start = end
        return replace(self, chunks=chunks)

    def keeping(self, pieces: Sequence[np.ndarray]) -> str:
        """Each piece's tokens as text, with a blank line between pieces. A character needs all of its tokens."""
        dropped = np.ones(len(self), bool)
        for piece in pieces:
            dropped[piece] = False
        edges = [np.bincount(each[dropped], minlength=len(self.text) + 1) for each in (self.starts, self.ends)]
        stays = np.cumsum(edges[0] - edges[1]) == 0
        limits = np.minimum(self.ends, np.r_[self.starts[1:], len(self.text)])
        texts = (self._runs(stays, self.starts[piece[0]], limits[piece[-1]]) for piece in pieces if len(piece))
        return _BETWEEN_PIECES.join(filter(None, texts))

    def _runs(self, stays: np.ndarray, start: int, end: int) -> str:
        edges = (start + np.flatnonzero(np.diff(stays[start:end], prepend=False, append=False))).tolist()
        runs = [self.text[first:last] for first, last in zip(edges[::2], edges[1::2], strict=True)]
        if self.starts_word is None:
            return "".join(runs)
        gaps = (" " * (_is_spaced(before[-1]) and _is_spaced(after[0])) + after for before, after in pairwise(runs))
        return "".join([*runs[:1], *gaps]).strip()


def _is_spaced(character: str) -> bool:
    """Whether it belongs to a word of a script that puts spaces between words."""
    return character.isalnum() and unicodedata.east_asian_width(character) not in ("W", "F")


def encode(tokenizer: Any, texts: str | Sequence[str], **options: Any) -> Any:
    """Text that spells a special token stays text."""
    return tokenizer(
        texts,
        add_special_tokens=False,
        split_special_tokens=True,
        return_attention_mask=False,
        verbose=False,
        **options,
    )
