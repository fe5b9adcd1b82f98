"""Prefills a batch's contexts, and forks each layer's cache for every setting as soon as the layer has run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, repeat

import torch
from torch import Tensor

from kv_lm_eval.engine.batching import Context, Job, Variant, chunked
from kv_lm_eval.engine.cache import Cache
from kv_lm_eval.engine.forking import Group, choose_by_replay, fork_layer, recoded_sizes, write_fork
from kv_lm_eval.engine.kernels import AttentionRule, Backend
from kv_lm_eval.engine.logprobs import Picked
from kv_lm_eval.engine.projections import projection_of
from kv_lm_eval.engine.recurrence import Runs
from kv_lm_eval.engine.results import CacheSize
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.engine.streams import Stream
from kv_lm_eval.methods import Entries
from kv_lm_eval.methods.kvzip import KVzip
from kv_lm_eval.methods.palu import Palu

_MOST_AFTER_PREFIX = 4096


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


def _groups(batch: Sequence[Job], pass_tokens: int) -> Iterator[Group]:
    for (variants, _), jobs in groupby(batch, lambda job: (job.variants, job.context.prefix)):  # of one length
        alone = any(isinstance(variant.setting.method, KVzip) for variant in variants)  # its sizes differ by context
        for contexts in chunked(
            (job.context for job in jobs), (lambda each: len(each.tokens), 0 if alone else pass_tokens)
        ):
            yield Group(contexts, variants)


def _passes(groups: list[Group], pass_tokens: int) -> Iterator[list[Group]]:
    """Each pass runs its prefix again, so one with a long prefix takes more contexts."""
    for prefix, own in groupby(groups, lambda group: group.prefix):
        room = max(pass_tokens, min(8 * len(prefix), 4 * pass_tokens, _MOST_AFTER_PREFIX))
        yield from chunked(own, (lambda group: group.tokens - len(group.prefix) * len(group.contexts), room))


def prefill(runtime: Runtime, batch: Sequence[Job]) -> Prefilled:
    groups = list(_groups(batch, runtime.limits.pass_tokens))
    for group in groups:
        choose_by_replay(runtime, group)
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
    for together in _passes([group for group in groups if group.shared], runtime.limits.pass_tokens):
        context_scores |= _run_pass(runtime, cache, together)
    forks: list[Fork] = []
    for group, variant in blocks:
        if group.is_chunked(variant):
            context_scores |= _run_chunks(runtime, cache, group, variant)
        size = cache.size(group.forks[variant][0], group.length, variant.allotment.shrunk)
        if group.length and (method := projection_of(variant.setting)):
            with runtime.projecting(method):
                context_scores |= _run_pass(runtime, cache, [replace(group, variants=(variant,), projection=method)])
        sizes = recoded_sizes(runtime.anatomy, group, variant, size) if variant.setting.recoder else repeat(size)
        forks += map(Fork, group.contexts, repeat(variant), sizes)
    return Prefilled(cache, forks, context_scores)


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


def _run_pass(runtime: Runtime, cache: Cache, groups: list[Group]) -> dict[tuple[int, Variant], Picked]:
    model = runtime.model
    contexts = [context for group in groups for context in group.contexts]
    skipped = len(groups[0].prefix) if len(contexts) > 1 else 0  # the prefix runs once, in front
    tokens = model.tensor(
        [*groups[0].prefix[:skipped], *chain.from_iterable(each.tokens[skipped:] for each in contexts)]
    )
    own_positions = (torch.arange(skipped, group.length).repeat(len(group.contexts)) for group in groups)
    positions = torch.cat([torch.arange(skipped), *own_positions]).to(model.device)
    attend = partial(_attend_and_fork, runtime.backend, cache, groups, skipped)
    first_forks = [group.forks[group.shared[0]] for group in groups]
    runs = Runs(cache.states, list(chain(*first_forks)), [len(each.tokens) for each in contexts], fresh=True)
    scores = {}
    if _wants_scores(contexts):
        scores = _score_contexts(runtime, contexts, model.hidden(tokens, positions, attend, [runs]))
    else:
        model.feed(tokens, positions, attend, [runs])
    for group, first in zip(groups, first_forks, strict=True):
        for variant in group.shared[1:]:
            cache.states.put(group.forks[variant], cache.states.take(first))
    requests = ((index, group) for group in groups for context in group.contexts for index in context.requests)
    return {(index, variant): scores[index] for index, group in requests if index in scores for variant in group.shared}


def _run_chunks(runtime: Runtime, cache: Cache, group: Group, variant: Variant) -> dict[tuple[int, Variant], Picked]:
    """A prefill of the variant's own, since its later chunks see a cut cache."""
    model, scored = runtime.model, _wants_scores(group.contexts)
    stream = Stream.empty(runtime.anatomy, variant.setting, group.seeds.to(model.device), group.length)
    hidden = []
    for piece in model.tensor([context.tokens for context in group.contexts]).split(runtime.limits.pass_tokens, 1):
        if scored:
            hidden.append(model.hidden(piece.flatten(), *stream.next_pass(piece.shape[1])).unflatten(0, piece.shape))
        else:
            model.feed(piece.flatten(), *stream.next_pass(piece.shape[1]))
    for index, held in enumerate(stream.held):
        bias = None if stream.method.only_evicts else held.bias
        write_fork(
            cache, group, variant, index, Entries(held.keys, held.values, held.positions, bias=bias), 0, held.totals
        )
    cache.states.put(group.forks[variant], stream.states)
    scores = _score_contexts(runtime, group.contexts, torch.cat(hidden, 1).flatten(0, 1)) if scored else {}
    return {(index, variant): picked for index, picked in scores.items()}


def _attend_and_fork(
    backend: Backend,
    cache: Cache,
    groups: list[Group],
    skipped: int,
    layer: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rule: AttentionRule,
) -> Tensor:
    sizes = [group.tokens - skipped * len(group.contexts) for group in groups]
    prefix, *own = zip(*(x.split([skipped, *sizes], 1) for x in (q, k, v)), strict=True)
    outputs = [backend.causal(prefix[0][None], prefix[1][None], prefix[2][None], rule)[0]] if skipped else []
    for group, packed in zip(groups, own, strict=True):
        rows = [x.unflatten(1, (len(group.contexts), -1)).transpose(0, 1) for x in packed]
        if skipped:
            rows = [torch.cat([lead.expand(len(x), -1, -1, -1), x], 2) for lead, x in zip(prefix, rows, strict=True)]
        queries, keys, values = rows
        fork_layer(backend, cache, group, layer, queries, keys, values, rule)
        outputs.append(backend.causal(queries, keys, values, rule, skipped).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
