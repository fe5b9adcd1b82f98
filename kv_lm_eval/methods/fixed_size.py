"""The fixed-size family (after Devoto et al., 2024): a share of the budget for the newest entries, the rest by rule."""

from dataclasses import dataclass

from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods.base import Layer
from kv_lm_eval.methods.budget import Budget, exact
from kv_lm_eval.methods.eviction import Eviction, per_entry
from kv_lm_eval.methods.lazy import Tensor
from kv_lm_eval.methods.streaming import Streaming
from kv_lm_eval.validation import NonNegativeInt, Share


@dataclass(frozen=True, kw_only=True)
class FixedSize(Eviction):
    has_online_form = True

    skip_layers: tuple[NonNegativeInt, ...] = (0, 1)
    keep_ratio: Share | None = None  # the window's share of the budget; 0.2 unless num_recent gives the window

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_recent is not None and self.keep_ratio is not None:
            raise UsageError("Give num_recent or keep_ratio, not both: each sets the recent window.")
        if self.num_recent is None and self.keep_ratio is None:
            object.__setattr__(self, "keep_ratio", 0.2)

    def split(self, length: int, total: int) -> Budget:
        """The window is never shrunk to leave a slot; the sinks give way."""
        wanted = int(total * exact(self.keep_ratio or 0)) if self.num_recent is None else self.num_recent
        recent = min(wanted, total)
        sinks = min(self.num_sink, total - recent)
        return Budget(sinks, total - sinks - recent, recent, shrunk=(sinks, recent) != (self.num_sink, wanted))


def key_norms(layer: Layer) -> Tensor:
    return layer.shared("key norms", lambda: layer.keys.float().norm(dim=-1))


@dataclass(frozen=True, kw_only=True)
class KeepLow(FixedSize):
    """Keeps the keys of smallest norm, which tend to draw most attention (Devoto et al., 2024)."""

    name = "keep_low"

    @per_entry
    def score(self, layer: Layer, recent: int) -> Tensor:
        return -key_norms(layer)


@dataclass(frozen=True, kw_only=True)
class KeepHigh(FixedSize):
    """Keeps the keys of largest norm: a control for keep_low."""

    name = "keep_high"

    @per_entry
    def score(self, layer: Layer, recent: int) -> Tensor:
        return key_norms(layer)


@dataclass(frozen=True, kw_only=True)
class Random(FixedSize):
    """Keeps a uniform sample: the baseline that any method should beat."""

    name = "random"
    stochastic = True

    @per_entry
    def score(self, layer: Layer, recent: int) -> Tensor:
        return layer.random()


@dataclass(frozen=True, kw_only=True)
class RecentOnly(Streaming):
    """Keeps the newest entries: a window without sinks."""

    name = "recent_only"

    num_sink: NonNegativeInt = 0
    skip_layers: tuple[NonNegativeInt, ...] = (0, 1)
