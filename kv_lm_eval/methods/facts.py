"""What a method may know about the model that it runs on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ModelFacts:
    name: str
    signature: tuple[float, ...]  # a few weights from all over the model

    def matches(self, signature: Sequence[float]) -> bool:
        """Another dtype's rounding is allowed for."""
        same_shape = len(signature) == len(self.signature)
        return same_shape and math.dist(signature, self.signature) <= 0.005 * math.hypot(*signature)
