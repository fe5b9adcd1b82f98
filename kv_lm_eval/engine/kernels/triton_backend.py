"""The back end for NVIDIA GPUs: launches the Triton kernels. Nothing here waits for the device."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch
import triton
from torch import Tensor

from kv_lm_eval.engine.cache import Cache
from kv_lm_eval.engine.kernels import triton_kernels as kernels
from kv_lm_eval.engine.kernels.interface import AttentionRule, Backend, Layout, Reader

_BUSY_PROGRAMS = 512  # about four per multiprocessor of a large GPU
_MERGED_ROWS = 16
_KEYS_PER_PART = 1024  # of attention statistics; a multiple of every block size
_NO_RUNS: Any = [None] * 6
_PART_LENGTHS = (256, 2048)  # shorter parts cost more to merge than to read; longer ones finish after all the rest


def _constants(q: Tensor, k: Tensor, rule: AttentionRule) -> dict[str, Any]:
    padded_dim = max(16, triton.next_power_of_2(q.shape[-1]))
    return {
        "GROUP": q.shape[-3] // k.shape[-3],
        "DIM": q.shape[-1],
        "BLOCK_D": padded_dim,
        "BLOCK": max(16, min(64, 16384 // (padded_dim * q.element_size()))),  # tiles must fit shared memory
        "SOFTCAP": float(rule.softcap or 0),
        "WINDOW": rule.window or 0,
        "num_stages": 2,
    }


def _statistics_constants(q: Tensor, k: Tensor, rule: AttentionRule) -> dict[str, Any]:
    constants = _constants(q, k, rule)
    return constants | {"HEADS": q.shape[1], "LANES": constants["BLOCK"]}


def _lanes(constants: dict[str, Any], decoding: bool) -> int:
    return max(16 if decoding else constants["BLOCK"], triton.next_power_of_2(constants["GROUP"]))


def _rows_contiguous(*tensors: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def _attend(
    qkv: Sequence[Tensor],
    rule: AttentionRule,
    tiles: Tensor,
    lanes: int,
    slot_tables: Sequence[Tensor],
    runs: Sequence[Tensor | None] | None = None,
    parts: int = 1,
    part_length: int = 0,
) -> Tensor:
    q, k, v = _rows_contiguous(*qkv)
    heads, tokens, d = q.shape
    slots, positions, ends = slot_tables
    out = q.new_empty((parts, tokens, heads, d), dtype=q.dtype if parts == 1 else torch.float32)
    log_totals = q.new_empty((parts, tokens, heads), dtype=torch.float32)
    with torch.cuda.device_of(q):
        kernels.attend[len(tiles), len(k), parts](
            *(q, out, log_totals, tiles, slots, k, v, positions, ends),
            *(runs or _NO_RUNS),
            *(*q.stride()[:2], *k.stride()[:2], *v.stride()[:2], tokens, part_length, rule.scale),
            KV_HEADS=len(k),
            LANES=lanes,
            CACHED=runs is not None,
            **_constants(q, k, rule),
        )
        if parts == 1 and rule.sinks is None:
            return out[0]
        merged, rows = q.new_empty((tokens, heads, d)), tokens * heads
        sizes = {"HEADS": heads, "DIM": d, "BLOCK_D": triton.next_power_of_2(d), "LANES": _MERGED_ROWS}
        kernels.merge_parts[triton.cdiv(rows, _MERGED_ROWS),](out, log_totals, rule.sinks, merged, parts, rows, **sizes)
    return merged


class TritonReader(Reader):
    def __init__(self, cache_: Cache, layout: Layout) -> None:
        super().__init__(cache_, layout)
        self._tiles: dict[tuple[torch.device, int], Tensor] = {}
        self._split = cache(lambda layer, tiles: _split_runs(cache_.layers[layer].lengths[list(layout.forks)], tiles))

    def attend(self, layer: int, q: Tensor, own_keys: Tensor, own_values: Tensor, rule: AttentionRule) -> Tensor:
        layout, entries = self.layout, self.cache.layers[layer]
        constants = _constants(q, own_keys, rule)
        lanes = _lanes(constants, decoding=layout.capacity is not None)
        tiles = self._tile_table(q.device, lanes // constants["GROUP"])
        slot_tables = [table.to(q.device) for table in (layout.slots, layout.positions, layout.ends)]
        runs = entries.keys, entries.values, entries.positions, *entries.run_table, entries.bias
        return _attend(
            (q, own_keys, own_values), rule, tiles, lanes, slot_tables, runs, *self._split(layer, len(tiles))
        )

    def retire(self, rows: Sequence[int]) -> None:
        for tiles in self._tiles.values():  # when decoding, a row is one tile
            tiles[list(rows), 0] = -1

    def _tile_table(self, device: torch.device, width: int) -> Tensor:
        if (device, width) not in self._tiles:
            layout = self.layout
            rows = zip(
                layout.forks, accumulate(layout.counts, initial=0), layout.counts, layout.first_slots, strict=False
            )
            tiles = [
                (fork, first + done, min(width, count - done), first_slot)
                for fork, first, count, first_slot in rows
                for done in range(0, count, width)
            ]
            self._tiles[device, width] = torch.tensor(tiles, dtype=torch.int32, device=device)
        return self._tiles[device, width]


def _split_runs(lengths: Tensor, tiles: int) -> tuple[int, int]:
    """Into how many parts, of what length, to cut runs of these (rows, KV heads) lengths."""
    longest = max(1, int(lengths.max()))
    if tiles > len(lengths) and tiles * lengths.shape[1] >= _BUSY_PROGRAMS:
        return 1, longest
    shortest_part, longest_part = _PART_LENGTHS
    even_share = triton.next_power_of_2(max(1, int(lengths.sum()) * tiles // len(lengths) // _BUSY_PROGRAMS))
    part_length = min(max(even_share, shortest_part), longest_part)
    return triton.cdiv(longest, part_length), part_length


class TritonBackend(Backend):
    name = "triton"
    capturable = True

    def general_causal(self, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule, skipped: int = 0) -> Tensor:
        batch, _, length, _ = q.shape
        constants = _constants(q, k, rule)
        lanes = _lanes(constants, decoding=False)
        width = lanes // constants["GROUP"]
        slots = torch.arange(batch * length, dtype=torch.int32, device=q.device)
        first = slots.view(batch, length)[:, ::width].flatten()
        offset = first % length
        reach = offset.clamp(max=(rule.window or length) - 1)
        tiles = torch.stack([torch.zeros_like(first), first, (length - offset).clamp(max=width), first - reach], 1)
        packed = [x.transpose(0, 1).flatten(1, 2) for x in (q, k, v)]
        slot_tables = slots, slots, torch.full_like(slots, batch * length)
        return _attend(packed, rule, tiles, lanes, slot_tables).unflatten(0, (batch, length))[:, skipped:]

    def column_sums(self, q: Tensor, k: Tensor, rule: AttentionRule) -> Tensor:
        q, k = _rows_contiguous(q, k)
        (batch, heads, count, _), (_, kv_heads, length, _) = q.shape, k.shape
        constants = _statistics_constants(q, k, rule)
        query_blocks, key_blocks = (triton.cdiv(size, constants["LANES"]) for size in (count, length))
        # A few queries would leave most of the GPU idle, so then several programs share their keys.
        few = batch * heads * query_blocks < _BUSY_PROGRAMS
        part_length = _KEYS_PER_PART * (1 if few else triton.cdiv(length, _KEYS_PER_PART))
        parts = triton.cdiv(length, part_length)
        by_part = q.new_empty((parts, batch, heads, count), dtype=torch.float32)
        sums = q.new_empty((batch, kv_heads, heads // kv_heads, length), dtype=torch.float32)
        sizes = (*q.stride()[:3], *k.stride()[:3], length, count, rule.scale)
        with torch.cuda.device_of(q):
            kernels.row_log_totals[batch * heads, query_blocks, parts](q, k, by_part, *sizes, part_length, **constants)
            log_totals = rule.with_sinks(by_part[0] if parts == 1 else by_part.logsumexp(0), 1)
            kernels.column_sums[batch * heads, key_blocks](q, k, log_totals, sums, *sizes, **constants)
        return sums.mean(2)

    def reader(self, cache: Cache, layout: Layout) -> Reader:
        return TritonReader(cache, layout)
