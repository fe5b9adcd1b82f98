"""Where decoding rows keep their tails and new tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from kv_lm_eval.engine.batching import chunked
from kv_lm_eval.engine.cache import Cache
from kv_lm_eval.engine.kernels import AttentionRule, Layout, Reader
from kv_lm_eval.engine.recurrence import Runs
from kv_lm_eval.engine.results import CacheSize
from kv_lm_eval.engine.routing import Attend, Pass, joined
from kv_lm_eval.engine.rows import Row, feed_tails, open_streams
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.engine.trees import grow_trees, pack_trees


class Memory(ABC):
    """Making one feeds all but the last token of each row's tail; that one starts the decode loop."""

    @abstractmethod
    def next_pass(self) -> Pass:
        """It feeds one token per row."""

    @abstractmethod
    def keep(self, rows: Sequence[Row], places: Sequence[int], steps: int, free: bool) -> None:
        """Drops all rows but `rows`, which were at `places`, after `steps` steps. `free` gives their memory back."""

    def advance(self) -> None:  # noqa: B027
        """Says that the pass has run."""

    def retire(self, places: Sequence[int]) -> None:  # noqa: B027
        """Says that these rows have finished, before they are dropped."""

    def size(self, row: Row, new_tokens: int) -> CacheSize:
        return row.fork.size


class SlotMemory(Memory):
    """Rows read their forks in place. Each has `capacity` slots of its own."""

    def __init__(self, runtime: Runtime, cache: Cache, rows: Sequence[Row], new_tokens: int) -> None:
        self.runtime, self.cache = runtime, cache
        self.capacity = max(len(row.request.fed) for row in rows) + new_tokens - 1
        self.stores = [  # (keys and values, KV heads, slots, d); zeros, because masked slots are still multiplied
            layer.keys.new_zeros(2, layer.shape.kv_heads, len(rows) * self.capacity, layer.shape.head_dim)
            for layer in cache.layers
        ]
        self.states, model = cache.states.take([row.number for row in rows]), runtime.model
        tails = [
            (place, tree)
            for place, row in enumerate(rows)
            for tree in grow_trees({row.index: row.request.fed[:-1]}, len(row.request.prefilled))
            if len(tree)
        ]
        for chunk in chunked(tails, (lambda tail: len(tail[1]), runtime.limits.pass_tokens)):
            tokens, layout = pack_trees(model, [(rows[place].number, tree) for place, tree in chunk])
            slots = model.tensor([place * self.capacity + slot for place, tree in chunk for slot in range(len(tree))])
            runs = Runs(self.states, [place for place, _ in chunk], layout.counts)
            model.feed(tokens, layout.positions, self._storing(runtime.backend.reader(cache, layout), slots), [runs])
        self._lay_out(rows, 0)

    def _storing(self, reader: Reader, slots: Tensor) -> Attend:
        """Attention that first writes the pass's keys and values to `slots` of the rows' store."""

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
            keys, values = self.stores[layer]
            keys.index_copy_(1, slots.to(k.device), k)
            values.index_copy_(1, slots.to(k.device), v)
            if reader.layout.capacity is None:
                return reader.attend(layer, q, k, v, rule)
            return reader.attend(layer, q, keys, values, rule)

        return attend

    def _lay_out(self, rows: Sequence[Row], steps: int) -> None:
        model, capacity = self.runtime.model, self.capacity
        first_slots = range(0, len(rows) * capacity, capacity)
        starts = model.tensor([len(row.request.prefilled) for row in rows], torch.int32)
        positions = (starts[:, None] + torch.arange(capacity, dtype=torch.int32, device=model.device)).flatten()
        slots = model.tensor(first_slots) + model.tensor([len(row.request.fed) - 1 + steps for row in rows])
        ends = torch.full_like(positions, len(positions))
        layout = Layout([row.number for row in rows], [1] * len(rows), first_slots, slots, positions, ends, capacity)
        self.reader = self.runtime.backend.reader(self.cache, layout)

    def next_pass(self) -> Pass:
        layout = self.reader.layout
        runs = Runs(self.states, range(len(layout.counts)), layout.counts)
        return Pass(layout.positions[layout.slots], self._storing(self.reader, layout.slots), [runs])

    def advance(self) -> None:
        self.reader.layout.slots.add_(1)

    def retire(self, places: Sequence[int]) -> None:
        self.reader.retire(places)

    def keep(self, rows: Sequence[Row], places: Sequence[int], steps: int, free: bool) -> None:
        del self.reader  # it holds views of the cache
        kept, used = self.runtime.model.tensor(places), max(len(row.request.fed) for row in rows) - 1 + steps
        self.states = self.states.take(places)
        for layer, store in enumerate(self.stores):
            by_row = store.unflatten(2, (-1, self.capacity))
            by_row[:, :, : len(rows), :used] = by_row[:, :, :, :used].index_select(2, kept.to(store.device))
            store = store[:, :, : len(rows) * self.capacity]
            self.stores[layer] = store.clone() if free else store
        numbers = {old: new for new, old in enumerate(dict.fromkeys(row.number for row in rows))}
        if free and len(numbers) < len(self.cache.shapes):
            self.cache.keep(list(numbers))
            for row in rows:
                row.number = numbers[row.number]
        self._lay_out(rows, steps)


class StreamMemory(Memory):
    """Online rows, whose private caches are rewritten at each cut. That rules out CUDA graphs."""

    def __init__(self, runtime: Runtime, cache: Cache, rows: Sequence[Row], new_tokens: int) -> None:
        self.streams = open_streams(runtime, cache, rows)
        feed_tails(runtime, self.streams)

    def next_pass(self) -> Pass:
        return joined([stream.next_pass(1) for stream in self.streams])

    def keep(self, rows: Sequence[Row], places: Sequence[int], steps: int, free: bool) -> None:
        for stream, members in self.streams.items():
            stream.keep([place for place, row in enumerate(members) if not row.finished])
            members[:] = [row for row in members if not row.finished]
        self.streams = {stream: members for stream, members in self.streams.items() if members}

    def size(self, row: Row, new_tokens: int) -> CacheSize:
        home = next(stream for stream, members in self.streams.items() if row in members)
        return home.size(len(row.request.prefilled), len(row.request.fed) + new_tokens - 1, row.fork.size.shrunk)
