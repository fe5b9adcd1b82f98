"""Turns requests and settings into batches that fit in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import TypeVar

from kv_lm_eval.engine.anatomy import Allotment, Anatomy
from kv_lm_eval.engine.limits import Limits
from kv_lm_eval.engine.randomness import row_seed
from kv_lm_eval.engine.requests import Encoded, Tokens, common_prefix
from kv_lm_eval.methods import Setting

T = TypeVar("T")
_SHORTEST_PREFIX = 32


@dataclass(frozen=True, eq=False)
class Context:
    """Tokens to prefill once, with every request that follows them."""

    tokens: Tokens
    requests: dict[int, Encoded]  # by place in the caller's list
    long_rope: bool
    seed: int  # for methods that draw random numbers
    prefix: Tokens = ()  # its first tokens, which other contexts start with too


@dataclass(frozen=True, eq=False)
class Variant:
    """One way to cut contexts of one length. Settings that cut nothing there are a single variant."""

    setting: Setting
    allotment: Allotment
    columns: list[int]  # its settings' places in the caller's list

    @property
    def dense(self) -> bool:
        return not (self.allotment.cuts or self.setting.online or self.setting.recoder)


@dataclass(frozen=True)
class Job:
    context: Context
    variants: tuple[Variant, ...]
    rows: int
    bytes: int


def chunked(items: Iterable[T], *limits: tuple[Callable[[T], int], int]) -> Iterator[list[T]]:
    """Consecutive items, as many as keep every (cost, limit) pair. An item beyond a limit goes alone."""
    chunk: list[T] = []
    spent = [0] * len(limits)
    for item in items:
        costs = [cost(item) for cost, _ in limits]
        spent = [before + cost for before, cost in zip(spent, costs, strict=True)]
        if chunk and any(total > limit for total, (_, limit) in zip(spent, limits, strict=True)):
            yield chunk
            chunk, spent = [], costs
        chunk.append(item)
    if chunk:
        yield chunk


def count_one(_: object) -> int:
    return 1


def share_contexts(requests: Sequence[Encoded], rope_switch: int | None, unfed: int, seed: int | None) -> list[Context]:
    """Longest first, so that a lack of memory shows at once. `unfed` last tokens of a request are only predicted.

    `seed` is None unless a method draws random numbers; then repeats cannot share a cache.
    """
    contexts: dict[tuple[Tokens, bool, int], Context] = {}
    for index, request in enumerate(requests):
        long_rope = rope_switch is not None and len(request) - unfed > rope_switch
        key = request.prefilled, long_rope, 0 if seed is None else row_seed(seed, request.prefilled, request.repeat)
        contexts.setdefault(key, Context(key[0], {}, *key[1:])).requests[index] = request
    return sorted(
        contexts.values(),
        key=lambda context: (context.long_rope, len(context.tokens), sum(map(len, context.requests.values()))),
        reverse=True,
    )


def _families(contexts: Sequence[Context]) -> Iterator[tuple[int, list[Context]]]:
    """(length, contexts that share that many first tokens). A context joins its neighbours if that saves more."""
    family: list[Context] = []
    length = 0
    for context in sorted(contexts, key=lambda context: (context.long_rope, context.tokens)):
        if family:
            shared = min(length, common_prefix(family[-1].tokens, context.tokens), len(context.tokens) - 1)
            worthwhile = shared >= max(_SHORTEST_PREFIX, len(context.tokens) // 4)
            if (
                worthwhile
                and shared * len(family) >= length * (len(family) - 1)
                and family[-1].long_rope == context.long_rope
            ):
                family.append(context)
                length = shared
                continue
            yield length, family
        family, length = [context], len(context.tokens) - 1
    if family:
        yield length, family


def share_prefixes(contexts: Sequence[Context]) -> list[Context]:
    """Marks common starts, such as few-shot examples, and moves their contexts up to the longest of them."""
    places = {context: place for place, context in enumerate(contexts)}
    order = {context: (place, place, Tokens()) for context, place in places.items()}
    unscored = [each for each in contexts if not any(request.scored_context for request in each.requests.values())]
    for length, family in _families(unscored):
        if len(family) > 1:
            first, prefix = min(map(places.__getitem__, family)), family[0].tokens[:length]
            order |= {context: (first, places[context], prefix) for context in family}
    return [replace(context, prefix=order[context][2]) for context in sorted(contexts, key=order.__getitem__)]


def _variants(anatomy: Anatomy, settings: Sequence[Setting], length: int) -> list[Variant]:
    variants: dict[Setting | None, Variant] = {}
    for column, setting in enumerate(settings):
        variant = Variant(setting, anatomy.allot(setting, length), [])
        variants.setdefault(None if variant.dense else setting, variant).columns.append(column)
    return list(variants.values())


def plan_batches(
    contexts: Sequence[Context],
    settings: Sequence[Setting],
    anatomy: Anatomy,
    limits: Limits,
    new_tokens: int | None,
    compare: bool,
) -> Iterator[list[Job]]:
    """`new_tokens` is None when scoring, where a tail needs no room beyond its own pass.

    With `compare`, every job has the dense variant.
    """
    token_bytes, state_bytes = sum(layer.token_bytes for layer in anatomy.layers), anatomy.recurrence.state_bytes
    max_rows = limits.score_rows if new_tokens is None else limits.decode_rows
    variants = cache(lambda length: _variants(anatomy, settings, length))
    # An online fork is copied before use.
    variant_bytes = cache(lambda variant: anatomy.bytes_for(variant.allotment.lengths) * (1 + variant.setting.online))

    def row_bytes(context: Context) -> int:
        longest_tail = max(len(request.fed) for request in context.requests.values())
        return 0 if new_tokens is None else (longest_tail + new_tokens) * token_bytes + state_bytes

    def job(context: Context, own: tuple[Variant, ...]) -> Job:
        rows = len(own) * (1 if new_tokens is None else len(context.requests))
        return Job(context, own, rows, sum(map(variant_bytes, own)) + rows * row_bytes(context))

    def jobs(context: Context) -> Iterator[Job]:
        # Rows beyond memory or max_rows run in waves over the same cache, so only the cache forces another prefill.
        every = variants(len(context.tokens))
        dense = [variant for variant in every if compare and variant.dense]
        room = limits.cache_bytes - row_bytes(context) - sum(map(variant_bytes, dense))
        groups = chunked((variant for variant in every if variant not in dense), (variant_bytes, room))
        return (job(context, (*dense, *group)) for group in list(groups) or [[]])

    for _, regime in groupby(contexts, lambda context: context.long_rope):
        yield from chunked(
            (each for context in regime for each in jobs(context)),
            (lambda job: job.bytes, limits.batch_bytes),
            (lambda job: job.rows, max_rows),
            (lambda job: len(job.context.tokens), limits.batch_tokens),
        )
