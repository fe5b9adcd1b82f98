"""SimCalKV, and the stand-ins for other papers' methods that it is compared with. All choose as H2O does."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

from kv_lm_eval.methods.base import Entries, Layer
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.eviction import Eviction
from kv_lm_eval.methods.lazy import Tensor, torch
from kv_lm_eval.methods.similarity import Groups
from kv_lm_eval.validation import Bound, NonNegativeInt, converted


@dataclass(frozen=True, kw_only=True)
class HeavyHitters(Eviction):
    num_recent: NonNegativeInt = 0

    def score(self, layer: Layer, recent: int) -> Tensor:
        return layer.attention()


def _newest_query(layer: Layer) -> Tensor:
    """Scaled, and averaged over its group: (batch, KV heads, 1, d)."""
    return layer.scale * layer.grouped(layer.queries[:, :, -1:].float()).mean(2)


def _newest_logits(layer: Layer) -> Tensor:
    return (layer.keys.float() @ _newest_query(layer).mT)[..., 0]


@dataclass(frozen=True, kw_only=True)
class Merging(HeavyHitters):
    has_online_form = recompresses = changes_entries = True

    sim_threshold: float = 0.0  # a dropped entry merges if its key's cosine with a kept one is above this

    def groups(self, layer: Layer, kept: Entries) -> Groups:
        return Groups(layer, kept, lambda cosines: cosines > self.sim_threshold, _newest_logits(layer))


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
        groups, own = self.groups(layer, kept), kept.keys.float()
        others = (groups.sum(layer.keys.float()) - own) / (groups.sizes[..., None] - 1)
        return groups.merged(kept, (own + others) / 2 + _bias_value(self.bias), layer, biased=self.bias == "logit")


@dataclass(frozen=True, kw_only=True)
class KeepKVStandIn(Merging):
    """A stand-in for KeepKV: merges SimCalKV's groups so that the newest query's output stays the same.

    It has the votes and the scaled keys of KeepKV's paper, which SimCalKV's own copy leaves out.
    """

    name = "simcalkv_keepkv"

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        kept = super().compress(layer, budget)
        groups, query = self.groups(layer, kept), _newest_query(layer)
        mean_logit = groups.sum(groups.weights * _newest_logits(layer))
        keys, missing = groups.weighted_mean(layer.keys), groups.log_mass - groups.log_votes - mean_logit
        # The paper scales the key, without bound as its logit nears 0. Outside (0, 2), move it along the query instead.
        stretched = keys * (1 + missing / mean_logit)[..., None]
        moved = keys + missing[..., None] * query / query.square().sum(-1, keepdim=True).clamp(min=1e-12)
        keys = torch.where((missing.abs() < mean_logit.abs())[..., None], stretched, moved)
        return groups.merged(kept, keys, layer, biased=True)


@dataclass(frozen=True, kw_only=True)
class CaMStandIn(HeavyHitters):
    """SimCalKV's stand-in for CaM: spreads a random share of the dropped values over all the kept ones."""

    name = "simcalkv_cam"
    has_online_form = recompresses = changes_entries = stochastic = True

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        kept, scores = super().compress(layer, budget), layer.attention()
        chance = scores / scores.gather(2, kept.indices).mean(-1, keepdim=True)
        picked = (layer.random() < chance).float().scatter(2, kept.indices, 0.0)
        spread = picked[:, :, None] @ layer.values.float() / budget.total
        return replace(kept, values=(kept.values + spread).to(kept.values))


@dataclass(frozen=True, kw_only=True)
class PyramidInferStandIn(HeavyHitters):
    """SimCalKV's stand-in for PyramidInfer: evicts 1% more of the context in each later layer.

    So it keeps less than its budget. Yang et al.'s algorithm is another one.
    """

    name = "simcalkv_pyramidinfer"
    meets_budget = False

    def allot(self, length: int, total: int, layers: int) -> list[Budget]:
        return [self.split(length, max(1, total - length * layer // 100)) for layer in range(layers)]
