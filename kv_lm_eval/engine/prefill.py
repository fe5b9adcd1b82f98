"""Prefills a batch's contexts, and forks each layer's cache for every setting as soon as the layer has run."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby, repeat
from typing import Any

import torch
from torch import Tensor

from kv_lm_eval.engine.anatomy import Anatomy
from kv_lm_eval.engine.batching import Context, Job, Variant, chunked
from kv_lm_eval.engine.cache import Cache
from kv_lm_eval.engine.kernels import AttentionRule, Backend
from kv_lm_eval.engine.logprobs import Picked
from kv_lm_eval.engine.projections import projection_of
from kv_lm_eval.engine.randomness import entry_noise
from kv_lm_eval.engine.replay import replay_scores
from kv_lm_eval.engine.results import CacheSize
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.engine.streams import Stream, next_pass
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import Compressor, Entries, Layer
from kv_lm_eval.methods.kvzip import KVzip
from kv_lm_eval.methods.palu import Palu
from kv_lm_eval.methods.recoding import EXACT_BYTES


@dataclass(frozen=True)
class Fork:
    context: Context
    variant: Variant
    size: CacheSize

    @property
    def projection(self) -> Palu | None:
        """Forks share a pass only if this is the same."""
        return projection_of(self.variant.setting)


@dataclass(frozen=True)
class Prefilled:
    cache: Cache
    forks: list[Fork]  # in the cache's order
    context_scores: dict[tuple[int, Variant], Picked]  # for requests with scored_context


@dataclass(eq=False)
class _Group:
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


def _groups(batch: Sequence[Job], pass_tokens: int) -> Iterator[_Group]:
    for variants, jobs in groupby(batch, lambda job: job.variants):  # variants belong to one length
        alone = any(isinstance(variant.setting.method, KVzip) for variant in variants)  # its sizes differ by context
        for contexts in chunked(
            (job.context for job in jobs), (lambda each: len(each.tokens), 0 if alone else pass_tokens)
        ):
            yield _Group(contexts, variants)


def _choose_by_replay(runtime: Runtime, group: _Group) -> None:
    """One replay serves all of a method's budgets."""
    scores = functools.cache(partial(replay_scores, runtime, group.contexts[0].tokens))
    for variant in group.variants:
        if isinstance(method := variant.setting.method, KVzip) and variant.allotment.cuts:
            budgets = {layer: budget for layer, budget in enumerate(variant.allotment.budgets) if budget}
            kept = method.select([scores(method)[layer] for layer in budgets], next(iter(budgets.values())))
            group.chosen[variant] = dict(zip(budgets, kept, strict=True))


def prefill(runtime: Runtime, batch: Sequence[Job]) -> Prefilled:
    groups = list(_groups(batch, runtime.limits.pass_tokens))
    for group in groups:
        _choose_by_replay(runtime, group)
    # Forks of one shape lie side by side, so that they can be read as one rectangle.
    blocks = sorted(
        ((group, variant) for group in groups for variant in group.variants),
        key=lambda block: block[1].allotment.lengths,
    )
    shapes: list[tuple[float, ...]] = []
    for group, variant in blocks:
        group.forks[variant] = range(len(shapes), len(shapes) + len(group.contexts))
        shapes += [group.shape(variant)] * len(group.contexts)
    cache = Cache(runtime.anatomy, shapes)

    context_scores: dict[tuple[int, Variant], Picked] = {}
    for together in chunked(
        (group for group in groups if group.shared), (lambda group: group.tokens, runtime.limits.pass_tokens)
    ):
        context_scores |= _run_pass(runtime, cache, together)
    forks: list[Fork] = []
    for group, variant in blocks:
        if group.is_chunked(variant):
            context_scores |= _run_chunks(runtime, cache, group, variant)
        size = cache.size(group.forks[variant][0], group.length, variant.allotment.shrunk)
        if group.length and (method := projection_of(variant.setting)):
            with runtime.projecting(method):
                context_scores |= _run_pass(runtime, cache, [replace(group, variants=(variant,), projection=method)])
        sizes = _recoded_sizes(runtime.anatomy, group, variant, size) if variant.setting.recoder else repeat(size)
        forks += map(Fork, group.contexts, repeat(variant), sizes)
    return Prefilled(cache, forks, context_scores)


def _recoded_sizes(anatomy: Anatomy, group: _Group, variant: Variant, size: CacheSize) -> list[CacheSize]:
    exact = [2 * layer.kv_heads * layer.head_dim * EXACT_BYTES for layer in anatomy.layers]
    totals = torch.zeros(len(group.contexts), dtype=torch.float64)
    for index, (length, token_bytes) in enumerate(zip(variant.allotment.lengths, exact, strict=True)):
        totals += torch.as_tensor(group.recoded_bytes.get(variant, {}).get(index, length * token_bytes)).cpu()
    dense = sum(layer.visible(group.length) * each for layer, each in zip(anatomy.layers, exact, strict=True))
    scale = size.dense_bytes / dense if dense else 0  # from 16 bits to the model's dtype, which other rows are in
    return [replace(size, bytes=round(total * scale), computed=True) for total in totals.tolist()]


def _wants_scores(contexts: Sequence[Context]) -> bool:
    return any(request.scored_context for context in contexts for request in context.requests.values())


def _score_contexts(runtime: Runtime, contexts: Sequence[Context], hidden: Tensor) -> dict[int, Picked]:
    """`hidden` holds the states of all the contexts' tokens, one context after another."""
    rows: list[int] = []
    targets: list[int] = []
    spans, end = {}, 0
    for context in contexts:
        end += len(context.tokens)
        for index, request in context.requests.items():
            if count := request.scored_context:
                spans[index] = slice(len(rows), len(rows) + count)
                rows += range(end - count, end)
                targets += (*context.tokens, request.fed[0])[-count:]
    logprobs, greedy = runtime.logprobs(hidden[rows], range(len(rows)), targets)
    return {index: (logprobs[span], greedy[span]) for index, span in spans.items()}


def _run_pass(runtime: Runtime, cache: Cache, groups: list[_Group]) -> dict[tuple[int, Variant], Picked]:
    model = runtime.model
    contexts = [context for group in groups for context in group.contexts]
    tokens = model.tensor(list(chain.from_iterable(context.tokens for context in contexts)))
    positions = torch.cat([torch.arange(group.length).repeat(len(group.contexts)) for group in groups]).to(model.device)
    attend = partial(_attend_and_fork, runtime.backend, cache, groups)
    if not _wants_scores(contexts):
        model.feed(tokens, positions, attend)
        return {}
    scores = _score_contexts(runtime, contexts, model.hidden(tokens, positions, attend))
    requests = ((index, group) for group in groups for context in group.contexts for index in context.requests)
    return {(index, variant): scores[index] for index, group in requests if index in scores for variant in group.shared}


def _run_chunks(runtime: Runtime, cache: Cache, group: _Group, variant: Variant) -> dict[tuple[int, Variant], Picked]:
    """A prefill of the variant's own, since its later chunks see a cut cache."""
    model, scored = runtime.model, _wants_scores(group.contexts)
    stream = Stream.empty(runtime.anatomy, variant.setting, group.seeds.to(model.device), group.length)
    hidden = []
    for piece in model.tensor([context.tokens for context in group.contexts]).split(runtime.limits.pass_tokens, 1):
        positions, attend = next_pass([stream], [piece.shape[1]])
        if scored:
            hidden.append(model.hidden(piece.flatten(), positions, attend).unflatten(0, piece.shape))
        else:
            model.feed(piece.flatten(), positions, attend)
    for index, held in enumerate(stream.held):
        _write(
            cache,
            group,
            variant,
            index,
            Entries(
                held.keys,
                held.values,
                held.positions,
                bias=held.bias if variant.setting.method.changes_entries else None,
            ),
            0,
            held.totals,
        )
    scores = _score_contexts(runtime, group.contexts, torch.cat(hidden, 1).flatten(0, 1)) if scored else {}
    return {(index, variant): picked for index, picked in scores.items()}


def _attend_and_fork(
    backend: Backend,
    cache: Cache,
    groups: list[_Group],
    layer: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rule: AttentionRule,
) -> Tensor:
    outputs = []
    sizes = [group.tokens for group in groups]
    for group, *packed in zip(groups, q.split(sizes, 1), k.split(sizes, 1), v.split(sizes, 1), strict=True):
        queries, keys, values = (x.unflatten(1, (-1, group.length)).transpose(0, 1) for x in packed)
        _fork(backend, cache, group, layer, queries, keys, values, rule)
        outputs.append(backend.causal(queries, keys, values, rule).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _fork(
    backend: Backend, cache: Cache, group: _Group, index: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule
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
            entries = method.compress(layer, budget) if budget else entries
            if method.online and method.accumulates and index in cache.anatomy.cut_layers(variant.setting):
                totals = layer.attention().gather(2, entries.indices)
        _write(cache, group, variant, index, entries, first, totals)
        if (
            (recoder := variant.setting.recoder)
            and index in (layers := cache.anatomy.compressed)
            and entries.keys.numel()
        ):
            rank = layers.index(index)
            recoded = recoder.recode(layer, entries, group.below.get(variant), len(layers) - 1 - rank, len(layers))
            group.below[variant] = entries
            for target, each in zip(layers[rank + 1 - len(recoded) :], recoded, strict=False):
                _write(cache, group, variant, target, each.entries, first, None)
                group.recoded_bytes.setdefault(variant, {})[target] = each.bytes


def _write(
    cache: Cache, group: _Group, variant: Variant, index: int, entries: Entries, first: int, totals: Tensor | None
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
