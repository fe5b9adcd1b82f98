"""The back end for CPUs and Apple GPUs.

A row attends over its fork and over its own slots apart, and the two are merged. So forks of equal length are read
as one batch straight from the cache, with no padding and no copy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor

from kv_lm_eval.engine.cache import PADDING, Cache, Rectangle
from kv_lm_eval.engine.kernels import blocked
from kv_lm_eval.engine.kernels.interface import AttentionRule, Backend, Layout, Reader, merge_parts

_MAX_PADDING = 1.5  # a rectangle of rows may be this much larger than its real tokens
_CHEAP_PADDING = 64  # ... or hold this many padding tokens, which cost less than another call


@dataclass(frozen=True)
class Rectangles:
    """Runs of packed tokens, padded to rectangles by repeating each run's last token."""

    shapes: list[tuple[int, int]]  # (runs, width) of each rectangle
    padded: Tensor  # the token in each cell of all rectangles
    cells: Tensor  # the cell of each token

    @classmethod
    def of(cls, groups: Sequence[Sequence[range]], device: torch.device) -> "Rectangles":
        shapes = [(len(runs), max(map(len, runs))) for runs in groups]
        padded: list[int] = []
        cells = [0] * sum(len(run) for runs in groups for run in runs)
        for runs, (_, width) in zip(groups, shapes, strict=True):
            for run in runs:
                cells[run.start : run.stop] = range(len(padded), len(padded) + len(run))
                padded += [*run, *[run[-1]] * (width - len(run))]
        return cls(shapes, torch.tensor(padded, device=device), torch.tensor(cells, device=device))

    def pad(self, packed: Tensor) -> list[Tensor]:
        """(tokens, ...) -> (runs, width, ...) per rectangle."""
        pieces = packed.index_select(0, self.padded).split([runs * width for runs, width in self.shapes])
        return [piece.view(*shape, *piece.shape[1:]) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def pack(self, pieces: Sequence[Tensor]) -> Tensor:
        """(runs, width, ...) per rectangle -> (tokens, ...)."""
        return torch.cat([piece.flatten(0, 1) for piece in pieces]).index_select(0, self.cells)


def _cut_where_padding_grows(runs: Sequence[range]) -> Iterator[list[range]]:
    group: list[range] = []
    width = real = 0
    for run in runs:
        width, real = max(width, len(run)), real + len(run)
        if group and width * (len(group) + 1) > max(real * _MAX_PADDING, real + _CHEAP_PADDING):
            yield group
            group, width, real = [], len(run), len(run)
        group.append(run)
    yield group


class PyTorchReader(Reader):
    def __init__(self, cache_: Cache, layout: Layout) -> None:
        super().__init__(cache_, layout)
        edges = [0, *accumulate(layout.counts)]
        rows = [range(start, stop) for start, stop in pairwise(edges)]
        by_fork: dict[int, range] = {}
        for fork, row in zip(layout.forks, rows, strict=True):
            by_fork[fork] = range(by_fork.get(fork, row).start, row.stop)

        self._spans: list[range] = []  # neighbouring forks of one shape
        span_tokens = []
        for _, run in groupby(enumerate(by_fork), lambda item: (item[1] - item[0], cache_.shapes[item[1]])):
            forks = [fork for _, fork in run]
            start = forks[0]
            for group in _cut_where_padding_grows([by_fork[fork] for fork in forks]):
                self._spans.append(range(start, start + len(group)))
                span_tokens.append(group)
                start += len(group)
        row_tokens = list(_cut_where_padding_grows(sorted(rows, key=len, reverse=True)))
        self._by_span = cache(lambda device: Rectangles.of(span_tokens, device))
        self._by_row = cache(lambda device: Rectangles.of(row_tokens, device))
        self._views: dict[tuple[int, range], Rectangle] = {}

    def attend(self, layer: int, q: Tensor, own_keys: Tensor, own_values: Tensor, rule: AttentionRule) -> Tensor:
        q = q.transpose(0, 1)  # (tokens, heads, d)
        attend_own = self._attend_trees if self.layout.capacity is None else self._attend_decoded
        outputs, log_totals = zip(
            self._attend_forks(layer, q, rule), attend_own(q, own_keys, own_values, rule), strict=True
        )
        return merge_parts(torch.stack(outputs), torch.stack(log_totals), rule).to(q.dtype)

    def _attend_forks(self, layer: int, q: Tensor, rule: AttentionRule) -> tuple[Tensor, Tensor]:
        entries, rectangles = self.cache.layers[layer], self._by_span(q.device)
        outputs, log_totals = [], []
        query_positions = cache(lambda: rectangles.pad(self.layout.positions[self.layout.slots].to(q.device)))
        for index, (span, queries) in enumerate(zip(self._spans, rectangles.pad(q), strict=True)):
            held = self._views.get((layer, span)) or entries.rectangle(span)
            if not held.padded:  # a padded one is a copy, and must not pile up
                self._views[layer, span] = held
            positions = query_positions()[index] if rule.window or held.padded else None
            out, log_total = _attend_rectangle(queries, positions, held, rule)
            outputs.append(out)
            log_totals.append(log_total)
        return rectangles.pack(outputs), rectangles.pack(log_totals)

    def _attend_trees(self, q: Tensor, keys: Tensor, values: Tensor, rule: AttentionRule) -> tuple[Tensor, Tensor]:
        rectangles, layout = self._by_row(q.device), self.layout
        slots, ends = layout.slots.to(q.device), layout.ends.to(q.device)
        packed = q, keys.transpose(0, 1), values.transpose(0, 1), layout.positions.to(q.device), ends - slots
        outputs, log_totals = [], []
        for *qkv, positions, subtree_sizes in zip(*map(rectangles.pad, packed), strict=True):
            tree = positions, subtree_sizes + torch.arange(positions.shape[1], device=q.device)
            row_q, row_k, row_v = (x.transpose(1, 2) for x in qkv)
            out, log_total = blocked.self_attention(row_q, row_k, row_v, rule, tree)
            outputs.append(out.transpose(1, 2))
            log_totals.append(log_total.transpose(1, 2))
        return rectangles.pack(outputs), rectangles.pack(log_totals)

    def _attend_decoded(self, q: Tensor, keys: Tensor, values: Tensor, rule: AttentionRule) -> tuple[Tensor, Tensor]:
        rows, capacity = len(q), self.layout.capacity
        assert capacity is not None
        newest = self.layout.slots.to(q.device) % capacity
        used = int(newest.max()) + 1
        age = newest[:, None, None, None] - torch.arange(used, device=q.device)
        k, v = (x.unflatten(1, (rows, capacity))[:, :, :used].transpose(0, 1) for x in (keys, values))
        hidden = (age < 0) | (age >= (rule.window or capacity))
        out, log_total = blocked.partial_attention(q.unflatten(1, (len(keys), -1)), k, v, rule, hidden)
        return out.flatten(1, 2), log_total.flatten(1, 2)


def _attend_rectangle(
    q: Tensor, query_positions: Tensor | None, held: Rectangle, rule: AttentionRule
) -> tuple[Tensor, Tensor]:
    """q is (forks, width, heads, d), and the entries (forks, KV heads, length, ...). Returns q's layout."""
    forks, width, heads, d = q.shape
    keys, values, positions = held.keys, held.values, held.positions
    kv_heads, length = keys.shape[1:3]
    if length == 0:
        return torch.zeros_like(q), q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
    if (
        width == 1 and query_positions is None and held.bias is None
    ):  # a group's heads act as queries, so each key is read once
        out, log_total = blocked.partial_attention(q.view(forks, kv_heads, -1, d), keys, values, rule, None)
        return out.reshape(q.shape), log_total.reshape(q.shape[:3])
    outputs, log_totals = [], []
    keys, values = keys.flatten(0, 1)[:, None], values.flatten(0, 1)[:, None]  # each KV head has its own mask
    bias = None if held.bias is None else held.bias.flatten(0, 1)[:, None, None]
    for first in range(0, width, blocked.QUERY_BLOCK):
        block = slice(first, first + blocked.QUERY_BLOCK)
        hidden = None
        if query_positions is not None:
            distance = query_positions[:, None, block, None] - positions[:, :, None]
            hidden = (distance >= (rule.window or -PADDING)).flatten(0, 1)[:, None]
        queries = q[:, block].transpose(1, 2).reshape(forks * kv_heads, heads // kv_heads, -1, d)
        out, log_total = blocked.partial_attention(queries, keys, values, rule, hidden, bias)
        outputs.append(out.reshape(forks, heads, -1, d).transpose(1, 2))
        log_totals.append(log_total.reshape(forks, heads, -1).transpose(1, 2))
    return torch.cat(outputs, 1), torch.cat(log_totals, 1)


class PyTorchBackend(Backend):
    name = "pytorch"
    capturable = False

    def general_causal(self, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule, skipped: int = 0) -> Tensor:
        return rule.drained(*blocked.self_attention(q[:, :, skipped:], k, v, rule)).transpose(1, 2)

    def column_sums(self, q: Tensor, k: Tensor, rule: AttentionRule) -> Tensor:
        return blocked.column_sums(q, k, rule)

    def reader(self, cache: Cache, layout: Layout) -> Reader:
        return PyTorchReader(cache, layout)
