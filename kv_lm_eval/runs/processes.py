"""The processes that torchrun or accelerate starts. They share nothing but the output folder."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    count: int = 1

    @classmethod
    def launched(cls) -> "Processes":
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    def share(self, items: Sequence[T], cost: Callable[[T], int]) -> list[T]:
        """This process's items, in their order. The dearest goes first, each to the process that has least."""
        loads, own = [0] * self.count, []
        for negative, place in sorted((-max(1, cost(item)), place) for place, item in enumerate(items)):
            lightest = loads.index(min(loads))
            loads[lightest] -= negative
            own += [place] * (lightest == self.rank)
        return [items[place] for place in sorted(own)]
