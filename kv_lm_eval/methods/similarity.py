"""Merging by key similarity: SimCalKV and the baselines it is compared with. All choose their targets as H2O does."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

from kv_lm_eval.methods.base import Entries, Layer
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.eviction import Eviction
from kv_lm_eval.methods.lazy import F, Tensor, torch
from kv_lm_eval.validation import Bound, NonNegativeInt, converted

_BLOCK = 256  # entries matched at a time


@dataclass(frozen=True, kw_only=True)
class HeavyHitters(Eviction):
    num_recent: NonNegativeInt = 0

    def score(self, layer: Layer, recent: int) -> Tensor:
        return layer.attention()


class Groups:
    """Each kept entry with the dropped ones whose keys are most like its own. Shapes are (batch, KV heads, ...)."""

    def __init__(self, layer: Layer, kept: Entries, threshold: float) -> None:
        self.count = kept.indices.shape[2]
        targets = F.normalize(kept.keys.float(), dim=-1).mT
        best = [(F.normalize(keys.float(), dim=-1) @ targets).max(-1) for keys in layer.keys.split(_BLOCK, 2)]
        cosines, slots = (torch.cat(parts, 2) for parts in zip(*best, strict=True))
        own = torch.arange(self.count, device=slots.device).expand_as(kept.indices)
        # What joins no group goes to a spare slot, which is cut off.
        self.slots = slots.masked_fill(cosines <= threshold, self.count).scatter(2, kept.indices, own)
        self.sizes = self.sum(torch.ones_like(cosines))
        log_votes = torch.zeros_like(cosines) if layer.bias is None else layer.bias
        self.log_votes = self.sum(log_votes.exp()).log()

        self.query = layer.scale * layer.grouped(layer.queries[:, :, -1:].float()).mean(2)  # the newest
        self.logits = (layer.keys.float() @ self.query.mT)[..., 0]  # (..., n)
        weighted = self.logits + log_votes
        peaks = self._blank(weighted).scatter_reduce(2, self.slots, weighted, "amax", include_self=False)
        shares = (weighted - peaks.gather(2, self.slots)).exp()
        totals = self._blank(shares).scatter_add(2, self.slots, shares)
        self.weights = shares / totals.gather(2, self.slots)  # the newest query's softmax within each group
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


@dataclass(frozen=True, kw_only=True)
class Merging(HeavyHitters):
    has_online_form = recompresses = changes_entries = True

    sim_threshold: float = 0.0  # a dropped entry merges if its key's cosine with a kept one is above this


def _bias_value(text: str) -> float:
    return 0.0 if text == "logit" else math.log(2) if text == "ln2" else converted("bias", text, float)


@dataclass(frozen=True, kw_only=True)
class SimCalKV(Merging):
    """Merges dropped entries into the most similar kept ones, and offsets the merged keys (Cheng et al.).

    The authors' code takes a query that skips the norm and RoPE; this takes the real one.
    """

    name = "simcalkv"
    other_names = ("repair",)

    # Added to every coordinate of a merged key: ln2 or a number. `logit` raises the slot's logit instead.
    bias: Annotated[str, Bound(lambda text: math.isfinite(_bias_value(text)), "ln2, logit or a number")] = "ln2"

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        kept = super().compress(layer, budget)
        groups, own = Groups(layer, kept, self.sim_threshold), kept.keys.float()
        others = (groups.sum(layer.keys.float()) - own) / (groups.sizes[..., None] - 1)
        return groups.merged(kept, (own + others) / 2 + _bias_value(self.bias), layer, biased=self.bias == "logit")


@dataclass(frozen=True, kw_only=True)
class KeepKV(Merging):
    """Merges so that the newest query's output stays the same, with a count of votes per entry (Tian et al., 2025)."""

    name = "keepkv"

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        kept = super().compress(layer, budget)
        groups = Groups(layer, kept, self.sim_threshold)
        mean_logit = groups.sum(groups.weights * groups.logits)
        keys, missing = groups.weighted_mean(layer.keys), groups.log_mass - groups.log_votes - mean_logit
        # The paper scales the key, without bound as its logit nears 0. Outside (0, 2), move it along the query instead.
        stretched = keys * (1 + missing / mean_logit)[..., None]
        moved = keys + missing[..., None] * groups.query / groups.query.square().sum(-1, keepdim=True).clamp(min=1e-12)
        keys = torch.where((missing.abs() < mean_logit.abs())[..., None], stretched, moved)
        return groups.merged(kept, keys, layer, biased=True)


@dataclass(frozen=True, kw_only=True)
class CaM(HeavyHitters):
    """Spreads a random share of the dropped values over the kept ones (Zhang et al., 2024).

    This is SimCalKV's variant. The paper spreads them over a local window only.
    """

    name = "cam"
    has_online_form = recompresses = changes_entries = stochastic = True

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        kept, scores = super().compress(layer, budget), layer.attention()
        chance = scores / scores.gather(2, kept.indices).mean(-1, keepdim=True)
        picked = (layer.random() < chance).float().scatter(2, kept.indices, 0.0)
        spread = picked[:, :, None] @ layer.values.float() / budget.total
        return replace(kept, values=(kept.values + spread).to(kept.values))


@dataclass(frozen=True, kw_only=True)
class PyramidInfer(HeavyHitters):
    """Evicts 1% more of the context in each later layer, and so keeps less than its budget.

    This is SimCalKV's stand-in, not Yang et al.'s algorithm.
    """

    name = "pyramidinfer"
    meets_budget = False

    def allot(self, length: int, total: int, layers: int) -> list[Budget]:
        return [self.split(length, max(1, total - length * layer // 100)) for layer in range(layers)]
