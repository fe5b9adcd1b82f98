from dataclasses import dataclass
from typing import Annotated

from kv_lm_eval.methods.base import Layer
from kv_lm_eval.methods.eviction import Eviction
from kv_lm_eval.methods.lazy import F, Tensor, torch
from kv_lm_eval.validation import Bound, NonNegativeInt, PositiveInt, Share

_BLOCK = 256


def mean_similarity(keys: Tensor) -> Tensor:
    """Each key's mean cosine with the others, which each leave out their last near-copy. (..., n, d) -> (..., n)."""
    directions = F.normalize(keys.float(), dim=-1)
    index = torch.arange(keys.shape[-2], device=keys.device)
    sums = torch.zeros_like(directions[..., 0])
    for rows, own in zip(directions.split(_BLOCK, -2), index.split(_BLOCK), strict=True):
        cosines = (rows @ directions.mT).masked_fill_(own[:, None] == index, 0)
        last_copy = ((cosines > 0.5) * index.int()).amax(-1, keepdim=True)
        sums += cosines.scatter_(-1, last_copy.long(), 0).sum(-2)
    return sums / len(index)


@dataclass(frozen=True, kw_only=True)
class RKV(Eviction):
    """Keeps what the newest queries attend to and what is not redundant, cutting as it decodes (arXiv 2505.24133)."""

    name = "rkv"
    has_online_form = recompresses = needs_budget = True

    num_recent: NonNegativeInt = 8
    online: Annotated[bool, Bound(bool, "true: it has no other form")] = True
    decode_interval: PositiveInt = 128
    importance: Share = 0.1  # the weight of attention against redundancy

    def score(self, layer: Layer, recent: int) -> Tensor:
        older, queries = layer.length - recent, layer.grouped(layer.queries[:, :, -max(1, recent) :].float())
        logits = (queries @ layer.keys[:, :, None, :older].float().mT).amax(2) * layer.scale
        attended = F.max_pool1d(logits.softmax(-1).mean(2), 7, stride=1, padding=3)
        redundant = layer.shared("mean similarity", lambda: mean_similarity(layer.keys)).softmax(-1)
        return self.importance * attended - (1 - self.importance) * redundant[..., :older]
