import math
from dataclasses import dataclass, replace
from typing import Annotated, Self

from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods.base import Entries, Layer
from kv_lm_eval.methods.lazy import F, Tensor, torch
from kv_lm_eval.methods.recoding import EXACT_BYTES, Recoded, Recoder
from kv_lm_eval.validation import Bound, Share


def merge_directions(lower: Tensor, upper: Tensor, t: float, retention: float) -> tuple[Tensor, Tensor, Tensor]:
    """Both layers' (batch, KV heads, n, d) entries as they come back, and each sequence's bytes."""
    x, y = F.normalize(lower.float(), dim=-1), F.normalize(upper.float(), dim=-1)
    angle = (x * y).sum(-1, keepdim=True).clamp(-1, 1).acos()
    between = (((1 - t) * angle).sin() * x + (t * angle).sin() * y) / angle.sin()
    shared = torch.where(angle.sin() < 1e-3, x, between)
    widest, narrowest = angle.amax(2, keepdim=True), angle.amin(2, keepdim=True)
    exact = angle > widest - retention * (widest - narrowest)
    lower, upper = (
        torch.where(exact, each, (shared * each.float().norm(dim=-1, keepdim=True)).to(each)) for each in (lower, upper)
    )
    d = lower.shape[-1]
    return lower, upper, torch.where(exact, 2 * d * EXACT_BYTES + 4, (d + 2) * EXACT_BYTES).sum((1, 2, 3))


@dataclass(frozen=True, kw_only=True)
class MiniCache(Recoder):
    """Lets pairs of deep layers share each entry's direction (arXiv 2405.14366; its authors' code was not found)."""

    name = "minicache"
    knob = "merged"

    merged: Annotated[float, Bound(lambda share: 0 < share <= 1, "above 0, up to 1")] = (
        0.5  # of the layers, deepest first
    )
    t: Share = 0.6  # how far the shared direction lies towards the upper layer's
    retention: Share = 0.05  # of the range of angles, at its wide end, stay exact

    def at_ratio(self, ratio: float) -> Self:
        if ratio > 2:
            raise UsageError(f"minicache reaches a ratio of 2 at most, not {ratio:g}.")
        return replace(self, merged=round(2 * (1 - 1 / ratio), 6))

    def recode(self, layer: Layer, entries: Entries, below: Entries | None, above: int, layers: int) -> list[Recoded]:
        if below is None or above % 2 or above // 2 >= math.ceil(layers * self.merged / 2 - 1e-4):
            return []
        parts = ((below.keys, entries.keys), (below.values, entries.values))
        (*keys, key_bytes), (*values, value_bytes) = (
            merge_directions(low.to(up.device), up, self.t, self.retention) for low, up in parts
        )
        return [
            Recoded(replace(each, keys=keys[at], values=values[at]), (key_bytes + value_bytes) / 2)
            for at, each in enumerate((below, entries))
        ]
