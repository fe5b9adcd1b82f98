"""Counts a text's tokens without tokenizing all of it."""

import re
from typing import Any

_WORD_GAP = re.compile(r" (?<=\S )(?=\S)")  # a single space between words
_MAX_KNOWN = 500_000


class TokenCounter:
    """Most tokenizers never merge across the space before a word, so a text's count is the sum of its words'.

    Samples share nearly all their words, which are then counted once. `confirm` falls back to whole texts for a
    tokenizer where the sum is wrong.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.additive = tokenizer, True
        self._known: dict[str, int] = {}
        self._anchor = len(tokenizer.encode("a", add_special_tokens=False))  # also resets truncation and padding

    def whole(self, text: str) -> int:
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        return len(self.tokenizer.encode(text, add_special_tokens=not has_bos, verbose=False))

    def confirm(self, text: str) -> bool:
        """Whether counts so far can be trusted, going by this text."""
        right = self(text) == self.whole(text)
        self.additive &= right
        return right

    def __call__(self, text: str) -> int:
        if not self.additive:
            return self.whole(text)
        first, *words = _WORD_GAP.split(text)
        if len(self._known) > _MAX_KNOWN:
            self._known.clear()
        if new := list(set(words).difference(self._known)):
            encoded = self.tokenizer.backend_tokenizer.encode_batch_fast(
                [f"a {word}" for word in new], add_special_tokens=False
            )
            self._known.update(zip(new, [len(each) - self._anchor for each in encoded], strict=True))
        return self.whole(first) + sum(map(self._known.__getitem__, words))
