"""Cuts one layer of a prefill for every setting, and writes the forks into the cache."""

import functools
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kv_lm_eval.engine.anatomy import Anatomy
from kv_lm_eval.engine.batching import Context, Variant
from kv_lm_eval.engine.cache import Cache
from kv_lm_eval.engine.kernels import AttentionRule, Backend
from kv_lm_eval.engine.projections import projection_of
from kv_lm_eval.engine.randomness import entry_noise
from kv_lm_eval.engine.replay import replay_scores
from kv_lm_eval.engine.requests import Tokens
from kv_lm_eval.engine.results import CacheSize
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import Compressor, Entries, Layer
from kv_lm_eval.methods.kvzip import KVzip
from kv_lm_eval.methods.mistakes import checked_compress, checked_recode
from kv_lm_eval.methods.palu import Palu
from kv_lm_eval.methods.recoding import EXACT_BYTES


@dataclass(eq=False)
class Group:
    """Contexts of one length, which attend and are compressed as one batch."""

    contexts: list[Context]
    variants: tuple[Variant, ...]
    projection: Palu | None = None  # what its prefill runs under
    forks: dict[Variant, range] = field(default_factory=dict)
    chosen: dict[Variant, dict[int, Tensor]] = field(default_factory=dict)  # by a replay: per layer, the kept entries
    below: dict[Variant, Entries] = field(default_factory=dict)  # for a recoder: the layer before, as it was
    recoded_bytes: dict[Variant, dict[int, Any]] = field(default_factory=dict)  # per layer and context

    @property
    def length(self) -> int:
        return len(self.contexts[0].tokens)

    @property
    def tokens(self) -> int:
        return self.length * len(self.contexts)

    @property
    def prefix(self) -> Tokens:
        return self.contexts[0].prefix

    @functools.cached_property
    def seeds(self) -> Tensor:
        return torch.tensor([context.seed for context in self.contexts])

    def shape(self, variant: Variant) -> tuple[float, ...]:
        means = {layer: int(kept.sum()) / kept.shape[1] for layer, kept in self.chosen.get(variant, {}).items()}
        return tuple(means.get(layer, length) for layer, length in enumerate(variant.allotment.lengths))

    def is_chunked(self, variant: Variant) -> bool:
        return (
            variant.allotment.cuts
            and (getattr(variant.setting.method, "prefill_chunk", None) or self.length) < self.length
        )

    @functools.cached_property
    def shared(self) -> list[Variant]:
        """The variants that fork from the one prefill."""
        return [
            variant
            for variant in self.variants
            if self.length and not self.is_chunked(variant) and self.projection == projection_of(variant.setting)
        ]


def choose_by_replay(runtime: Runtime, group: Group) -> None:
    """One replay serves all of a method's budgets."""
    scores = functools.cache(partial(replay_scores, runtime, group.contexts[0].tokens))
    for variant in group.variants:
        if isinstance(method := variant.setting.method, KVzip) and variant.allotment.cuts:
            budgets = {layer: budget for layer, budget in enumerate(variant.allotment.budgets) if budget}
            kept = method.select([scores(method)[layer] for layer in budgets], next(iter(budgets.values())))
            group.chosen[variant] = dict(zip(budgets, kept, strict=True))


def fork_layer(
    backend: Backend, cache: Cache, group: Group, index: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule
) -> None:
    first = group.length - cache.layers[index].shape.visible(group.length)
    keys, values = k[:, :, first:], v[:, :, first:]
    every = torch.arange(group.length - first, device=k.device).expand(keys.shape[:3])

    @functools.cache
    def column_sums(last: int | None) -> Tensor:
        return backend.column_sums(q if last is None else q[:, :, -last:], k, rule)[..., first:]

    positions, rotation = first + every, cache.layers[index].shape.rotation
    random = partial(entry_noise, group.seeds, index, positions, group.length - 1)
    layer = Layer(keys, values, q[:, :, first:], positions, rule.scale, index, rotation, None, column_sums, random)
    for variant in group.shared:
        budget, method = variant.allotment.budgets[index], variant.setting.method
        entries, totals = Entries(keys, values, every), None
        if (kept := group.chosen.get(variant, {}).get(index)) is not None:
            entries = layer.take_uneven(kept.to(k.device), int(kept.sum()))
        elif isinstance(method, Compressor):
            if budget:
                needs_even = variant.setting.online or variant.setting.quantize is not None
                entries = checked_compress(method, layer, budget, needs_even)
            if method.online and method.accumulates and index in cache.anatomy.cut_layers(variant.setting):
                totals = layer.attention().gather(2, entries.indices)
        write_fork(cache, group, variant, index, entries, first, totals)
        if variant.setting.recoder and index in cache.anatomy.compressed and entries.keys.numel():
            _recode(cache, group, variant, layer, entries, first)


def _recode(cache: Cache, group: Group, variant: Variant, layer: Layer, entries: Entries, first: int) -> None:
    """A recoder may rewrite the layer before this one too."""
    layers, recoder = cache.anatomy.compressed, variant.setting.recoder
    assert recoder is not None
    rank = layers.index(layer.index)
    recoded = checked_recode(recoder, layer, entries, group.below.get(variant), len(layers) - 1 - rank, len(layers))
    group.below[variant] = entries
    for target, each in zip(layers[rank + 1 - len(recoded) :], recoded, strict=False):
        write_fork(cache, group, variant, target, each.entries, first, None)
        group.recoded_bytes.setdefault(variant, {})[target] = each.bytes


def write_fork(
    cache: Cache, group: Group, variant: Variant, index: int, entries: Entries, first: int, totals: Tensor | None
) -> None:
    setting, store = variant.setting, cache.layers[index]
    # A stream renumbers for itself, from the keys as they were, so that rounding errors do not pile up.
    if getattr(setting.method, "rerotate", False) and variant.allotment.budgets[index] and not setting.online:
        if entries.lengths is not None or store.shape.rotation is None:
            raise UsageError(f"{setting}: rerotate needs heads of equal length.")
        entries = replace(
            entries, keys=store.shape.rotation.renumber(entries.keys, first + entries.indices, group.length)
        )
    store.write(group.forks[variant], entries, first, totals if setting.online else None)


def recoded_sizes(anatomy: Anatomy, group: Group, variant: Variant, size: CacheSize) -> list[CacheSize]:
    exact = [2 * layer.kv_heads * layer.head_dim * EXACT_BYTES for layer in anatomy.layers]
    totals = torch.zeros(len(group.contexts), dtype=torch.float64)
    for index, (length, token_bytes) in enumerate(zip(variant.allotment.lengths, exact, strict=True)):
        totals += torch.as_tensor(group.recoded_bytes.get(variant, {}).get(index, length * token_bytes)).cpu()
    dense = sum(layer.visible(group.length) * each for layer, each in zip(anatomy.layers, exact, strict=True))
    state = anatomy.recurrence.state_bytes
    scale = (
        (size.dense_bytes - state) / dense if dense else 0
    )  # from 16 bits to the model's dtype, which other rows are in
    return [replace(size, bytes=round(total * scale) + state, computed=True) for total in totals.tolist()]
