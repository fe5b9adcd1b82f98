from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, Self

from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods.base import Entries, Layer
from kv_lm_eval.methods.checkpoints import Learned
from kv_lm_eval.methods.facts import ModelFacts
from kv_lm_eval.methods.lazy import Tensor, torch
from kv_lm_eval.methods.recoding import EXACT_BYTES, Recoded, Recoder
from kv_lm_eval.validation import Bound

PROJECTIONS = ("k_proj", "v_proj")
_RANK_STEP = 32


def group_size(kv_heads: int) -> int:
    return max(size for size in (1, 2, 3, 4) if kv_heads % size == 0)


def share_ranks(importance: Tensor, total: float, cap: int) -> Tensor:
    """`total` in proportion to importance. What passes the cap is spread evenly over the rest."""
    ranks = total * importance.double() / importance.double().sum()
    while (excess := float((ranks - cap).clamp(min=0).sum())) > 1e-6 and (room := ranks < cap).any():
        ranks = ranks.clamp(max=cap) + room * excess / room.sum()
    return ranks.clamp(max=cap)


@dataclass(frozen=True, kw_only=True)
class Palu(Recoder, Learned):
    """Caches low-rank projections of keys and values (arXiv 2407.21118). Prefill is lossy too, so it has its own."""

    name = "palu"
    command = "calibrate --method palu"
    knob = "rank_share"

    rank_share: Annotated[float, Bound(lambda share: 0 < share <= 1, "above 0, up to 1")] = 0.5
    uniform: bool = False  # the same rank everywhere, in place of shares by the loss's gradients

    def at_ratio(self, ratio: float) -> Self:
        return replace(self, rank_share=1 / ratio)

    def for_model(self, model: ModelFacts) -> Self:
        loaded = super().for_model(model)
        _ranks(loaded)  # refuses a share that is out of reach
        return loaded

    def projector(self, index: int, projection: str, device: "torch.device") -> Tensor:
        """(groups, width, width): keeps each group's leading eigenvectors."""
        basis = self.tensors(device)[f"{index}.{projection}"][..., : _ranks(self)[index][PROJECTIONS.index(projection)]]
        return basis @ basis.mT

    def recode(self, layer: Layer, entries: Entries, below: Entries | None, above: int, layers: int) -> list[Recoded]:
        """The engine has projected them already."""
        groups = entries.keys.shape[1] // group_size(entries.keys.shape[1])
        return [Recoded(entries, layer.length * groups * sum(_ranks(self)[layer.index]) * EXACT_BYTES)]


@lru_cache(maxsize=32)
def _ranks(method: Palu) -> list[list[int]]:
    """Per layer and projection, the rank of each group."""
    tensors = method.tensors(torch.device("cpu"))
    importance, width = tensors["importance"], tensors[f"0.{PROJECTIONS[0]}"].shape[1]
    if method.uniform:
        return torch.full(importance.shape, max(1, int(width * method.rank_share + 1e-6))).tolist()
    if width * method.rank_share < min(width, _RANK_STEP):
        raise UsageError(
            f"palu's ranks are multiples of {_RANK_STEP}, so it reaches a ratio of {max(1, width / _RANK_STEP):g} at "
            "most on this model. uniform=true goes further."
        )
    ranks = share_ranks(importance, importance.numel() * width * method.rank_share, width)
    return ((ranks / _RANK_STEP).round().clamp(min=1) * _RANK_STEP).clamp(max=width).long().tolist()
