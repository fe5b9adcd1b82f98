from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods.base import Layer
from kv_lm_eval.methods.eviction import Eviction
from kv_lm_eval.methods.lazy import F, Tensor
from kv_lm_eval.validation import NonNegativeInt, PositiveInt


@dataclass(frozen=True, kw_only=True)
class SnapKV(Eviction):
    """Keeps the stretches that the last `num_recent` queries attended to (Li et al., 2024).

    Query heads that share a KV head share one choice; the authors' code stores a copy per query head.
    """

    name = "snapkv"
    aliases: ClassVar[Mapping[str, str]] = {**Eviction.aliases, "pool_size": "kernel"}

    num_recent: NonNegativeInt = 32
    kernel: PositiveInt = 7
    pool: Literal["max", "avg"] = "max"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel % 2 == 0:
            raise UsageError(f"Invalid kernel={self.kernel}: it should be odd, so that pooling is centred.")

    def score(self, layer: Layer, recent: int) -> Tensor:
        observed = layer.attention(last=max(1, recent))[..., : layer.length - recent]
        pool = F.max_pool1d if self.pool == "max" else F.avg_pool1d
        return pool(observed, self.kernel, stride=1, padding=self.kernel // 2)
