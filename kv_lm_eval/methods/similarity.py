"""Merging by key similarity: the step that SimCalKV and KeepKV share."""

from collections.abc import Callable
from dataclasses import replace

from kv_lm_eval.methods.base import Entries, Layer
from kv_lm_eval.methods.lazy import F, Tensor, torch

_BLOCK = 256  # entries matched at a time


class Groups:
    """Each kept entry with the dropped ones whose keys are most like its own. Shapes are (batch, KV heads, ...)."""

    def __init__(self, layer: Layer, kept: Entries, joins: Callable[[Tensor], Tensor], logits: Tensor) -> None:
        """`joins` says which cosines are high enough. Within a group, an entry weighs its votes times exp(`logits`)."""
        self.count = kept.indices.shape[2]
        targets = F.normalize(kept.keys.float(), dim=-1).mT
        best = [(F.normalize(keys.float(), dim=-1) @ targets).max(-1) for keys in layer.keys.split(_BLOCK, 2)]
        cosines, slots = (torch.cat(parts, 2) for parts in zip(*best, strict=True))
        own = torch.arange(self.count, device=slots.device).expand_as(kept.indices)
        # What joins no group goes to a spare slot, which is cut off.
        self.slots = slots.masked_fill(~joins(cosines), self.count).scatter(2, kept.indices, own)
        self.sizes = self.sum(torch.ones_like(cosines))
        log_votes = torch.zeros_like(cosines) if layer.bias is None else layer.bias
        self.log_votes = self.sum(log_votes.exp()).log()

        weighted = logits + log_votes
        peaks = self._blank(weighted).scatter_reduce(2, self.slots, weighted, "amax", include_self=False)
        shares = (weighted - peaks.gather(2, self.slots)).exp()
        totals = self._blank(shares).scatter_add(2, self.slots, shares)
        self.weights = shares / totals.gather(2, self.slots)  # a softmax within each group
        self.log_mass = (peaks + totals.log())[:, :, : self.count]

    def _blank(self, values: Tensor) -> Tensor:
        return values.new_zeros(*values.shape[:2], self.count + 1, *values.shape[3:])

    def sum(self, values: Tensor) -> Tensor:
        index = self.slots if values.dim() == 3 else self.slots[..., None].expand_as(values)
        return self._blank(values).scatter_add(2, index, values)[:, :, : self.count]

    def weighted_mean(self, values: Tensor) -> Tensor:
        return self.sum(values.float() * self.weights[..., None])

    def merged(self, kept: Entries, keys: Tensor, layer: Layer, biased: bool) -> Entries:
        """Entries that nothing joined stay as they were."""
        joined = self.sizes[..., None] > 1
        keys = torch.where(joined, keys.to(kept.keys), kept.keys)
        values = torch.where(joined, self.weighted_mean(layer.values).to(kept.values), kept.values)
        return replace(kept, keys=keys, values=values, bias=self.log_votes if biased else None)
