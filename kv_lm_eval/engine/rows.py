"""A request on one fork, and how such rows are put into streams."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from kv_lm_eval.engine.anatomy import Anatomy
from kv_lm_eval.engine.batching import chunked
from kv_lm_eval.engine.blocks import Held
from kv_lm_eval.engine.cache import Cache
from kv_lm_eval.engine.prefill import Fork, Prefilled
from kv_lm_eval.engine.requests import Encoded
from kv_lm_eval.engine.routing import joined
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.engine.streams import Stream

_NARROWEST = 64  # tokens per row and pass, unless its tail is shorter


@dataclass(eq=False)
class Row:
    index: int  # of the request
    request: Encoded
    number: int  # of the fork
    fork: Fork
    tokens: list[int] = field(default_factory=list)  # generated
    finished: bool = False
    max_steps: int = 0  # of decoding
    begun: Sequence[int] = ()  # what it had generated when it was paused


def rows_of(prefilled: Prefilled, online: bool) -> list[Row]:
    rows = [
        Row(index, request, number, fork)
        for number, fork in enumerate(prefilled.forks)
        if fork.variant.setting.online == online
        for index, request in fork.context.requests.items()
    ]
    return sorted(rows, key=_stream_key) if online else rows


def _stream_key(row: Row) -> tuple[object, ...]:
    """Under a budget, contexts of any length are cut in step."""
    variant = row.fork.variant
    length = len(row.request.prefilled) if variant.setting.ratio else 0
    return variant.columns, variant.allotment.lengths, length, len(row.request.fed)


def own_bytes(anatomy: Anatomy, rows: Sequence[Row], new_tokens: int) -> Callable[[Row], int]:
    """What one of these rows takes beside its fork."""
    first = anatomy.layers[0]
    longest = max((len(row.request.fed) for row in rows), default=0) + new_tokens
    slots = anatomy.bytes_for([longest] * len(anatomy.layers))

    def row_bytes(row: Row) -> int:
        if not row.fork.variant.setting.online:
            return slots
        states = 2 * len(row.request.fed) * first.heads * first.head_dim * first.dtype.itemsize  # see feed_tails
        return anatomy.stream_bytes(row.fork.variant.setting, len(row.request) + new_tokens) + states

    return row_bytes


def waves(
    runtime: Runtime, prefilled: Prefilled, rows: Sequence[Row], new_tokens: int, max_rows: int
) -> Iterator[list[Row]]:
    """As many rows at a time as there is room for, beside the batch's cache."""
    anatomy, limits = runtime.anatomy, runtime.limits
    room = limits.cache_bytes - sum(map(anatomy.bytes_for, prefilled.cache.shapes))
    narrowest = (
        (lambda row: min(len(row.request.fed), _NARROWEST) * row.fork.variant.setting.online),
        limits.pass_tokens,
    )
    return chunked(rows, (lambda _: 1, max_rows), (own_bytes(anatomy, rows, new_tokens), room), narrowest)


def open_streams(runtime: Runtime, cache: Cache, rows: Sequence[Row]) -> dict[Stream, list[Row]]:
    """Private copies of these rows' forks."""
    streams = {}
    for _, grouped in groupby(rows, _stream_key):
        group = list(grouped)
        held = []
        for layer in cache.layers:
            forks = (layer.rectangle(range(row.number, row.number + 1)) for row in group)
            parts = (Held.fresh(each.keys, each.values, each.positions, each.totals, each.bias) for each in forks)
            held.append(Held(*(torch.cat(part) for part in zip(*parts, strict=True))))
        lengths = [len(row.request.prefilled) for row in group]
        seeds, seen = (runtime.model.tensor(each) for each in ([row.fork.context.seed for row in group], lengths))
        setting = group[0].fork.variant.setting
        states = cache.states.take([row.number for row in group])
        streams[Stream(runtime.anatomy, setting, held, states, seeds, seen, range(lengths[0], lengths[0]))] = group
    return streams


def feed_tails(runtime: Runtime, streams: dict[Stream, list[Row]]) -> dict[Stream, Tensor]:
    """Feeds all but the last token of each tail. Returns their hidden states, (rows, tokens, width)."""
    tails = {stream: runtime.model.tensor([row.request.fed[:-1] for row in rows]) for stream, rows in streams.items()}
    width = max(1, runtime.limits.pass_tokens // sum(map(len, streams)))
    hidden: dict[Stream, list[Tensor]] = {}
    for done in range(0, max(tail.shape[1] for tail in tails.values()), width):
        pieces = {stream: tail[:, done : done + width] for stream, tail in tails.items() if tail.shape[1] > done}
        together = joined([stream.next_pass(piece.shape[1]) for stream, piece in pieces.items()])
        states = runtime.model.hidden(torch.cat([piece.flatten() for piece in pieces.values()]), *together)
        for (stream, piece), own in zip(
            pieces.items(), states.split([each.numel() for each in pieces.values()]), strict=True
        ):
            hidden.setdefault(stream, []).append(own.unflatten(0, piece.shape))
    return {stream: torch.cat(parts, 1) for stream, parts in hidden.items()}
