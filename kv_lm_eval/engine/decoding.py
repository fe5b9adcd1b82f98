"""Generates from the forks of a prefilled batch, all rows in step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kv_lm_eval.engine.batching import chunked, count_one
from kv_lm_eval.engine.cache import Cache
from kv_lm_eval.engine.graphs import GraphedStep
from kv_lm_eval.engine.kernels import AttentionRule, Layout, Reader
from kv_lm_eval.engine.options import Options
from kv_lm_eval.engine.prefill import Fork, Prefilled
from kv_lm_eval.engine.requests import Encoded
from kv_lm_eval.engine.results import Generation
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.engine.sampling import Sampler
from kv_lm_eval.engine.stopping import Stopping
from kv_lm_eval.engine.trees import Tree, grow_trees, pack_trees
from kv_lm_eval.errors import NonFiniteLogitsError

_GRAPH_FROM_STEPS = 8  # a capture costs about three plain steps
_NOT_FINITE = -1  # recorded in place of a token


@dataclass
class _Row:
    index: int  # of the request
    request: Encoded
    number: int  # of the fork
    fork: Fork
    tokens: list[int] = field(default_factory=list)
    finished: bool = False


def generate_batch(
    runtime: Runtime, prefilled: Prefilled, options: Options, stopping: Stopping
) -> Iterator[tuple[int, Fork, Generation]]:
    """Yields (request, fork, generation) as rows finish."""
    anatomy, limits = runtime.anatomy, runtime.limits
    rows = [
        _Row(index, request, number, fork)
        for number, fork in enumerate(prefilled.forks)
        for index, request in fork.context.requests.items()
    ]
    row_bytes = anatomy.bytes_for([_capacity(rows, options)] * len(anatomy.layers))
    room = limits.cache_bytes - sum(fork.size.bytes for fork in prefilled.forks)
    for wave in chunked(rows, (count_one, min(limits.decode_rows, room // row_bytes))):
        yield from _Wave(runtime, prefilled.cache, wave, options).run(stopping)


def _capacity(rows: list[_Row], options: Options) -> int:
    return max(len(row.request.fed) for row in rows) + options.max_new_tokens - 1


class _Wave:
    """Rows that decode together. Each has `capacity` slots for its tail and its new tokens."""

    def __init__(self, runtime: Runtime, cache: Cache, rows: list[_Row], options: Options) -> None:
        self.runtime, self.cache, self.rows, self.options = runtime, cache, rows, options
        self.capacity = _capacity(rows, options)
        self.stores = [  # (keys and values, KV heads, slots, d); zeros, because masked slots are still multiplied
            layer.keys.new_zeros(2, layer.shape.kv_heads, len(rows) * self.capacity, layer.shape.head_dim)
            for layer in cache.layers
        ]
        requests = [row.request for row in rows]
        self.sampler = Sampler(requests, options, runtime.anatomy.vocabulary, runtime.model.device)
        self.steps = 0

    def run(self, stopping: Stopping) -> Iterator[tuple[int, Fork, Generation]]:
        self._feed_tails()
        limits = self.runtime.limits
        while self.rows:
            advance, reader = self._prepare_steps()
            while sum(row.finished for row in self.rows) < max(1, limits.compact_share * len(self.rows)):
                checked = self.steps
                count = min(limits.check_interval, self.options.max_new_tokens - checked)
                recorded = torch.stack([advance() for _ in range(count)], 1).tolist()
                retired = []
                for place, (row, tokens) in enumerate(zip(self.rows, recorded, strict=True)):
                    if not row.finished and (generation := self._extend(row, tokens, checked, stopping)):
                        retired.append(place)
                        yield row.index, row.fork, generation
                if retired:
                    reader.retire(retired)
            self._compact()

    def _extend(self, row: _Row, tokens: list[int], checked: int, stopping: Stopping) -> Generation | None:
        usable = tokens[: tokens.index(_NOT_FINITE)] if _NOT_FINITE in tokens else tokens
        row.tokens += usable
        generation = stopping.finish(row.tokens, checked, row.fork.size)
        if generation is None and len(usable) < len(tokens):
            raise NonFiniteLogitsError(str(row.fork.variant.setting))
        row.finished = generation is not None
        return generation

    def _storing(self, reader: Reader, slots: Tensor) -> Callable[..., Tensor]:
        """Attention that first writes the pass's keys and values to `slots` of the rows' store."""

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
            keys, values = self.stores[layer]
            keys.index_copy_(1, slots.to(k.device), k)
            values.index_copy_(1, slots.to(k.device), v)
            if reader.layout.capacity is None:
                return reader.attend(layer, q, k, v, rule)
            return reader.attend(layer, q, keys, values, rule)

        return attend

    def _feed_tails(self) -> None:
        """Feeds all but the last token of each tail; that one starts the decode loop."""
        model = self.runtime.model
        tails: list[tuple[int, Tree]] = [
            (place, tree)
            for place, row in enumerate(self.rows)
            for tree in grow_trees({row.index: row.request.fed[:-1]}, len(row.request.prefilled))
            if len(tree)
        ]
        for chunk in chunked(tails, (lambda tail: len(tail[1]), self.runtime.limits.pass_tokens)):
            tokens, layout = pack_trees(model, [(self.rows[place].number, tree) for place, tree in chunk])
            slots = model.tensor([place * self.capacity + slot for place, tree in chunk for slot in range(len(tree))])
            model.feed(tokens, layout.positions, self._storing(self.runtime.backend.reader(self.cache, layout), slots))

    def _prepare_steps(self) -> tuple[Callable[[], Tensor], Reader]:
        """A function that gives the present rows' next tokens without waiting for the device."""
        runtime, model, rows, capacity = self.runtime, self.runtime.model, self.rows, self.capacity
        first_slots = range(0, len(rows) * capacity, capacity)
        starts = model.tensor([len(row.request.prefilled) for row in rows], torch.int32)
        positions = (starts[:, None] + torch.arange(capacity, dtype=torch.int32, device=model.device)).flatten()
        slots = model.tensor(first_slots) + model.tensor([len(row.request.fed) - 1 + self.steps for row in rows])
        ends = torch.full_like(positions, len(positions))
        layout = Layout([row.number for row in rows], [1] * len(rows), first_slots, slots, positions, ends, capacity)
        reader = runtime.backend.reader(self.cache, layout)
        attend = self._storing(reader, slots)
        tokens = model.tensor([(row.tokens or row.request.fed)[-1] for row in rows])

        def forward() -> Tensor:
            return model.logits(tokens, positions[slots], attend).to(model.device, torch.float32)

        step: Callable[[], Tensor] = forward
        if runtime.graphs and self.options.max_new_tokens - self.steps >= _GRAPH_FROM_STEPS:
            step = GraphedStep(forward, model.device)

        def advance() -> Tensor:
            logits = step()
            finite = logits.amax(-1).isfinite()
            tokens.copy_(self.sampler(logits, self.steps))
            slots.add_(1)
            self.steps += 1
            return tokens.masked_fill(~finite, _NOT_FINITE)

        return advance, reader

    def _compact(self) -> None:
        """Moves the unfinished rows to the front of the store, and drops the others."""
        places = [place for place, row in enumerate(self.rows) if not row.finished]
        self.rows = [self.rows[place] for place in places]
        if not places:
            return
        kept = self.runtime.model.tensor(places)
        used = max(len(row.request.fed) for row in self.rows) - 1 + self.steps
        for layer, store in enumerate(self.stores):
            by_row = store.unflatten(2, (-1, self.capacity))
            by_row[:, :, : len(places), :used] = by_row[:, :, :, :used].index_select(2, kept.to(store.device))
            self.stores[layer] = store[:, :, : len(places) * self.capacity]
        self.sampler.keep(kept)
