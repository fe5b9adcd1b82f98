"""How a budget is divided among sinks, the middle and the recent window."""

from dataclasses import dataclass
from fractions import Fraction


def exact(number: float) -> Fraction:
    """The decimal that the user typed: 33 / 1.1 must floor to 30, and in floats it gives 29."""
    return Fraction(str(number))


@dataclass(frozen=True)
class Budget:
    """Entries that one layer keeps per KV head."""

    sinks: int
    slots: int  # for the middle, which lies between the sinks and the recent window
    recent: int
    shrunk: bool = False  # the sinks or the window asked for did not fit

    @classmethod
    def fit(cls, total: int, sinks: int, recent: int) -> "Budget":
        """Shrinks sinks and window where they would leave the method no slot to fill."""
        if sinks + recent < total:
            return cls(sinks, total - sinks - recent, recent)
        sinks = min(sinks, total // 2)
        recent = min(recent, (total - sinks) // 2)
        return cls(sinks, total - sinks - recent, recent, shrunk=True)

    def at_most(self, length: int) -> "Budget":
        """For a layer of `length` entries, which cannot keep more than it has."""
        sinks = min(self.sinks, length)
        recent = min(self.recent, length - sinks)
        return Budget(sinks, min(self.slots, length - sinks - recent), recent, self.shrunk)

    @property
    def total(self) -> int:
        return self.sinks + self.slots + self.recent
