"""What `engine.reading.read` takes and returns. It stands outside the engine, so that methods load without torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Prefix:
    """The keys and values of text that earlier passes have read."""

    length: int = 0
    layers: dict[int, tuple[Any, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Passage:
    tokens: Sequence[int]
    suffixes: Sequence[Sequence[int]] = ()  # each follows the tokens, and sees no other
    scored: int = 0  # how many of the last tokens get a loss; the first cannot
    prefix: Prefix | None = None  # what precedes the tokens
    remembered: int = 0  # how many of the first tokens then join the prefix

    def __len__(self) -> int:
        return len(self.tokens) + sum(map(len, self.suffixes))

    def runs(self) -> list[tuple[Sequence[int], int]]:
        """The tokens and each suffix, with their first position."""
        first = self.prefix.length if self.prefix else 0
        return [(self.tokens, first), *((suffix, first + len(self.tokens)) for suffix in self.suffixes)]

    @property
    def positions(self) -> int:
        return max(first + len(tokens) for tokens, first in self.runs())


@dataclass(frozen=True)
class Reading:
    losses: Any  # a NumPy array, in nats
    layers: list[Any]  # what `reduce` made of each layer's attention
