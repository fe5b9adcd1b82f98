"""Where decoding rows keep their tails and new tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kv_lm_eval.engine.batching import chunked
from kv_lm_eval.engine.cache import Cache
from kv_lm_eval.engine.graphs import GraphedStep
from kv_lm_eval.engine.kernels import AttentionRule, Layout, Reader
from kv_lm_eval.engine.results import CacheSize
from kv_lm_eval.engine.routing import Attend
from kv_lm_eval.engine.rows import Row, feed_tails, open_streams
from kv_lm_eval.engine.runtime import Runtime
from kv_lm_eval.engine.streams import next_pass
from kv_lm_eval.engine.trees import grow_trees, pack_trees

_GRAPH_FROM_STEPS = 8  # a capture costs about three plain steps


class Memory(ABC):
    """Making one feeds all but the last token of each row's tail; that one starts the decode loop."""

    @abstractmethod
    def stepper(self, rows: Sequence[Row], tokens: Tensor, steps: int) -> Callable[[], Tensor]:
        """A function that feeds `tokens`, one per row, and returns the logits. `steps` are done already."""

    @abstractmethod
    def keep(self, rows: Sequence[Row], places: Sequence[int], steps: int) -> None:
        """Drops all rows but `rows`, which were at `places`."""

    def retire(self, places: Sequence[int]) -> None:  # noqa: B027
        """Says that these rows have finished, before they are dropped."""

    def size(self, row: Row, new_tokens: int) -> CacheSize:
        return row.fork.size


class SlotMemory(Memory):
    """Rows read their forks in place. Each has `capacity` slots of its own."""

    def __init__(self, runtime: Runtime, cache: Cache, rows: Sequence[Row], new_tokens: int) -> None:
        self.runtime, self.cache, self.new_tokens = runtime, cache, new_tokens
        self.capacity = max(len(row.request.fed) for row in rows) + new_tokens - 1
        self.stores = [  # (keys and values, KV heads, slots, d); zeros, because masked slots are still multiplied
            layer.keys.new_zeros(2, layer.shape.kv_heads, len(rows) * self.capacity, layer.shape.head_dim)
            for layer in cache.layers
        ]
        model = runtime.model
        tails = [
            (place, tree)
            for place, row in enumerate(rows)
            for tree in grow_trees({row.index: row.request.fed[:-1]}, len(row.request.prefilled))
            if len(tree)
        ]
        for chunk in chunked(tails, (lambda tail: len(tail[1]), runtime.limits.pass_tokens)):
            tokens, layout = pack_trees(model, [(rows[place].number, tree) for place, tree in chunk])
            slots = model.tensor([place * self.capacity + slot for place, tree in chunk for slot in range(len(tree))])
            model.feed(tokens, layout.positions, self._storing(runtime.backend.reader(cache, layout), slots))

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

    def stepper(self, rows: Sequence[Row], tokens: Tensor, steps: int) -> Callable[[], Tensor]:
        model, capacity = self.runtime.model, self.capacity
        first_slots = range(0, len(rows) * capacity, capacity)
        starts = model.tensor([len(row.request.prefilled) for row in rows], torch.int32)
        positions = (starts[:, None] + torch.arange(capacity, dtype=torch.int32, device=model.device)).flatten()
        slots = model.tensor(first_slots) + model.tensor([len(row.request.fed) - 1 + steps for row in rows])
        ends = torch.full_like(positions, len(positions))
        layout = Layout([row.number for row in rows], [1] * len(rows), first_slots, slots, positions, ends, capacity)
        self.reader = self.runtime.backend.reader(self.cache, layout)
        attend = self._storing(self.reader, slots)

        def forward() -> Tensor:
            return model.logits(tokens, positions[slots], attend).to(model.device, torch.float32)

        graphed = self.runtime.graphs and self.new_tokens - steps >= _GRAPH_FROM_STEPS
        run: Callable[[], Tensor] = GraphedStep(forward, model.device) if graphed else forward

        def step() -> Tensor:
            logits = run()
            slots.add_(1)
            return logits

        return step

    def retire(self, places: Sequence[int]) -> None:
        self.reader.retire(places)

    def keep(self, rows: Sequence[Row], places: Sequence[int], steps: int) -> None:
        kept, used = self.runtime.model.tensor(places), max(len(row.request.fed) for row in rows) - 1 + steps
        for layer, store in enumerate(self.stores):
            by_row = store.unflatten(2, (-1, self.capacity))
            by_row[:, :, : len(rows), :used] = by_row[:, :, :, :used].index_select(2, kept.to(store.device))
            self.stores[layer] = store[:, :, : len(rows) * self.capacity]


class StreamMemory(Memory):
    """Online rows, whose private caches are rewritten at each cut. That rules out CUDA graphs."""

    def __init__(self, runtime: Runtime, cache: Cache, rows: Sequence[Row], new_tokens: int) -> None:
        self.model, self.streams = runtime.model, open_streams(runtime, cache, rows)
        self.homes = {row: stream for stream, members in self.streams.items() for row in members}
        feed_tails(runtime, self.streams)

    def stepper(self, rows: Sequence[Row], tokens: Tensor, steps: int) -> Callable[[], Tensor]:
        def step() -> Tensor:
            positions, attend = next_pass(list(self.streams), [1] * len(self.streams))
            return self.model.logits(tokens, positions, attend).to(self.model.device, torch.float32)

        return step

    def keep(self, rows: Sequence[Row], places: Sequence[int], steps: int) -> None:
        for stream, members in self.streams.items():
            stream.keep(self.model.tensor([place for place, row in enumerate(members) if not row.finished]))
            members[:] = [row for row in members if not row.finished]
        self.streams = {stream: members for stream, members in self.streams.items() if members}

    def size(self, row: Row, new_tokens: int) -> CacheSize:
        fed = len(row.request.fed) + new_tokens - 1
        return self.homes[row].size(len(row.request.prefilled), fed, row.fork.size.shrunk)
