from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Annotated

from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods.budget import Budget, exact
from kv_lm_eval.methods.snapkv import SnapKV
from kv_lm_eval.validation import Bound, NonNegativeInt

Steepness = Annotated[float, Bound(lambda number: number >= 1, "at least 1")]


@dataclass(frozen=True, kw_only=True)
class PyramidKV(SnapKV):
    """SnapKV with more entries in early layers and fewer in late ones (Cai et al., 2024).

    The layers' total is exact, as in the paper; KVCache-Factory overspends it.
    """

    name = "pyramidkv"

    num_recent: NonNegativeInt = 8
    beta: Steepness | None = None  # mean slots over the last layer's; 20 unless pyramid_ratio sets it
    pyramid_ratio: Steepness | None = None  # the first layer's slots over the last's

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta is not None and self.pyramid_ratio is not None:
            raise UsageError("Give beta or pyramid_ratio, not both: beta = (pyramid_ratio + 1) / 2.")
        beta = (self.pyramid_ratio + 1) / 2 if self.pyramid_ratio else self.beta or 20.0
        object.__setattr__(self, "beta", beta)
        object.__setattr__(self, "pyramid_ratio", None)

    def allot(self, length: int, total: int, layers: int) -> list[Budget]:
        mean = self.split(length, total)
        if layers == 1:
            return [mean]
        assert self.beta is not None
        middle = length - mean.sinks - mean.recent
        first = min(2 * mean.slots - mean.slots / exact(self.beta), Fraction(middle))
        step = 2 * (first - mean.slots) / (layers - 1)
        shares = [first - step * layer for layer in range(layers)]
        slots = [int(share) for share in shares]
        by_remainder = sorted(range(layers), key=lambda layer: slots[layer] - shares[layer])
        for layer in by_remainder[: mean.slots * layers - sum(slots)]:
            slots[layer] += 1
        return [replace(mean, slots=count) for count in slots]
