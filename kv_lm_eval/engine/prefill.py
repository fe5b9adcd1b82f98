"""Prefills a batch's contexts, and forks each layer's cache for every setting as soon as the layer has run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby

import torch
from torch import Tensor

from kv_lm_eval.engine.batching import Context, Job, Variant, chunked
from kv_lm_eval.engine.cache import Cache
from kv_lm_eval.engine.kernels import AttentionRule, Backend
from kv_lm_eval.engine.logprobs import Picked
from kv_lm_eval.engine.results import CacheSize
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.methods import Compressor, Entries, Layer


@dataclass(frozen=True)
class Fork:
    context: Context
    variant: Variant
    size: CacheSize


@dataclass(frozen=True)
class Prefilled:
    cache: Cache
    forks: list[Fork]  # in the cache's order
    context_scores: dict[int, Picked]  # by request, where it has scored_context


@dataclass(eq=False)
class _Group:
    """Contexts of one length, which attend and are compressed as one batch."""

    contexts: list[Context]
    variants: tuple[Variant, ...]
    forks: dict[Variant, range] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return len(self.contexts[0].tokens)

    @property
    def tokens(self) -> int:
        return self.length * len(self.contexts)


def _groups(batch: Sequence[Job], pass_tokens: int) -> Iterator[_Group]:
    for variants, jobs in groupby(batch, lambda job: job.variants):  # variants belong to one length
        for contexts in chunked((job.context for job in jobs), (lambda context: len(context.tokens), pass_tokens)):
            yield _Group(contexts, variants)


def prefill(runtime: Runtime, batch: Sequence[Job]) -> Prefilled:
    groups = list(_groups(batch, runtime.limits.pass_tokens))
    # Forks of one shape lie side by side, so that they can be read as one rectangle.
    blocks = sorted(
        ((group, variant) for group in groups for variant in group.variants),
        key=lambda block: block[1].allotment.lengths,
    )
    shapes: list[tuple[int, ...]] = []
    for group, variant in blocks:
        group.forks[variant] = range(len(shapes), len(shapes) + len(group.contexts))
        shapes += [variant.allotment.lengths] * len(group.contexts)
    cache = Cache(runtime.anatomy, shapes)

    context_scores: dict[int, Picked] = {}
    nonempty = (group for group in groups if group.length)
    for together in chunked(nonempty, (lambda group: group.tokens, runtime.limits.pass_tokens)):
        context_scores |= _run_pass(runtime, cache, together)
    forks = []
    for group, variant in blocks:
        size = cache.size(group.forks[variant][0], group.length, variant.allotment.shrunk)
        forks += [Fork(context, variant, size) for context in group.contexts]
    return Prefilled(cache, forks, context_scores)


def _run_pass(runtime: Runtime, cache: Cache, groups: list[_Group]) -> dict[int, Picked]:
    model = runtime.model
    contexts = [context for group in groups for context in group.contexts]
    tokens = model.tensor(list(chain.from_iterable(context.tokens for context in contexts)))
    positions = torch.cat([torch.arange(group.length).repeat(len(group.contexts)) for group in groups]).to(model.device)
    attend = partial(_attend_and_fork, runtime.backend, cache, groups)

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
    if not rows:
        model.feed(tokens, positions, attend)
        return {}
    picks = model.tensor([range(len(rows)), targets])
    logprobs, greedy = runtime.logprobs(tokens, positions, attend, model.tensor(rows), picks)
    return {index: (logprobs[span], greedy[span]) for index, span in spans.items()}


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
    store = cache.layers[index]
    first = group.length - store.shape.visible(group.length)

    def column_sums(last: int | None) -> Tensor:
        return backend.column_sums(q if last is None else q[:, :, -last:], k, rule)[..., first:]

    layer = Layer(k[:, :, first:], v[:, :, first:], column_sums)
    for variant, forks in group.forks.items():
        budget, method = variant.allotment.budgets[index], variant.setting.method
        if budget is None:
            every = torch.arange(layer.length, device=k.device).expand(layer.keys.shape[:3])
            entries = Entries(layer.keys, layer.values, every)
        else:
            assert isinstance(method, Compressor)
            entries = method.compress(layer, budget)
        store.write(forks, entries, first)
