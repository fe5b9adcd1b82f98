from dataclasses import dataclass

from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods.base import Layer
from kv_lm_eval.methods.budget import Budget, exact
from kv_lm_eval.methods.eviction import Eviction, per_entry
from kv_lm_eval.methods.lazy import Tensor
from kv_lm_eval.validation import Share


@dataclass(frozen=True, kw_only=True)
class H2O(Eviction):
    """Keeps what all queries attended to most, and by default half the budget as a window (Zhang et al., 2023)."""

    name = "h2o"
    has_online_form = accumulates = True

    heavy_hitter_ratio: Share | None = None  # of the context; the rest is the window

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_recent is not None and self.heavy_hitter_ratio is not None:
            raise UsageError("Give num_recent or heavy_hitter_ratio, not both: each sets the recent window.")
        if self.online and self.heavy_hitter_ratio is not None:
            raise UsageError("heavy_hitter_ratio is a share of a fixed context. Online, give num_recent.")

    def split(self, length: int, total: int) -> Budget:
        recent = total // 2 if self.num_recent is None else self.num_recent
        if self.heavy_hitter_ratio is not None:
            recent = max(0, total - self.num_sink - int(exact(self.heavy_hitter_ratio) * length))
        return Budget.fit(total, self.num_sink, recent)

    @per_entry
    def score(self, layer: Layer, recent: int) -> Tensor:
        return layer.attention()
