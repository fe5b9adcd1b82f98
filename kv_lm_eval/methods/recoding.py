"""Methods that keep every entry and store it in fewer bits.

They are simulated: entries are rounded and stay in floats. So their size is computed, as a share of a 16-bit cache,
and they are never timed.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods.base import Entries, Layer, Method
from kv_lm_eval.methods.lazy import Tensor

EXACT_BYTES = 2


@dataclass(frozen=True)
class Recoded:
    entries: Entries
    bytes: Tensor | float  # per sequence


@dataclass(frozen=True, kw_only=True)
class Recoder(Method, ABC):
    changes_entries = True
    knob: ClassVar[str]  # the field that says how small entries get
    stacks: ClassVar[bool] = False  # it can follow a method that evicts

    def __post_init__(self) -> None:
        super().__post_init__()
        if not hasattr(self, getattr(self, "knob", "")):
            raise UsageError(f"{self.shown_name()} needs a knob: the name of the parameter that sets its size.")

    @abstractmethod
    def at_ratio(self, ratio: float) -> Self:
        """The mildest form whose nominal ratio reaches `ratio`."""

    @abstractmethod
    def recode(self, layer: Layer, entries: Entries, below: Entries | None, above: int, layers: int) -> list[Recoded]:
        """This layer's entries, after those of the one `below` if it rewrites them too; or none, to leave it exact.

        Of the model's `layers` compressed ones, `above` come after this one.
        """


@dataclass(frozen=True, kw_only=True)
class Quantiser(Recoder, ABC):
    knob = "bits"
    stacks = True
    widths: ClassVar[tuple[int, ...]]  # mildest first
    overhead_bits: ClassVar[float] = 0  # per number, nominally

    bits: int

    def __post_init__(self) -> None:
        super().__post_init__()
        name = self.shown_name()
        if not hasattr(self, "widths"):
            raise UsageError(f"{name} needs widths: the numbers of bits that it takes, mildest first.")
        if self.bits not in self.widths:
            raise UsageError(f"Invalid bits={self.bits}: {name} takes {' or '.join(map(str, self.widths))}.")

    def at_ratio(self, ratio: float) -> Self:
        nominal = {bits: 8 * EXACT_BYTES / (bits + self.overhead_bits) for bits in self.widths}
        if ratio > max(nominal.values()):
            raise UsageError(
                f"{self.shown_name()} reaches a ratio of {max(nominal.values()):.2f} at most, not {ratio:g}."
            )
        return replace(self, bits=next(bits for bits in self.widths if nominal[bits] >= ratio))
