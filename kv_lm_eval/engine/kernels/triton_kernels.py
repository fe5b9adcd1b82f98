# mypy: disable-error-code="no-untyped-def"
"""Triton kernels. An annotation changes how Triton compiles an argument, so only constants carry one.

The last axis of every tensor is contiguous. SOFTCAP and WINDOW are 0 where the model has none. Inside a kernel,
logits and log-sum-exps are in bits, since a GPU's exponential is to base 2; in memory they are in nats.
"""

import triton
import triton.language as tl

HIDDEN = tl.constexpr(float("-inf"))
LOWEST_PEAK = tl.constexpr(-1e30)  # finite, so that a query that sees nothing gives no NaN
BITS_PER_NAT = tl.constexpr(1.4426950408889634)


@triton.jit
def _load_rows(base, rows, stride, live, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    dims = tl.arange(0, BLOCK_D)
    pointers = base + rows.to(tl.int64)[:, None] * stride + dims[None, :]
    return tl.load(pointers, mask=live[:, None] & (dims < DIM)[None, :], other=0.0)


@triton.jit
def _logits(left, right, scale, SOFTCAP: tl.constexpr):
    products = tl.dot(left, tl.trans(right), input_precision="ieee")
    if SOFTCAP > 0:
        return SOFTCAP * BITS_PER_NAT * (2 * tl.sigmoid(products * (2 * scale / SOFTCAP)) - 1)  # tanh
    else:  # noqa: RET505 (Triton would compile both returns)
        return products * (scale * BITS_PER_NAT)


@triton.jit
def _fold(logits, peak, total):
    """One step of the online softmax: this block's weights, the factor for earlier sums, and the new state."""
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights = tl.exp2(logits - new_peak[:, None])
    rescale = tl.exp2(peak - new_peak)
    return weights, rescale, new_peak, total * rescale + tl.sum(weights, 1)


@triton.jit
def _log_total(peak, total):
    return (peak + tl.log2(tl.where(total == 0, 1.0, total))) / BITS_PER_NAT


@triton.jit
def _causal(later, earlier, WINDOW: tl.constexpr):
    visible = later >= earlier
    if WINDOW > 0:
        visible &= later - earlier < WINDOW
    return visible


# fmt: off
@triton.jit(do_not_specialize=["length", "count"])
def row_log_totals(
    q_ptr, k_ptr, totals_ptr, q_batch, q_head, q_token, k_batch, k_head, k_token, length, count, scale, part_length,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
    LANES: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr,
):
    """The log-sum-exp of each of the last `count` queries, as (parts, sequences, heads, count).

    One program per (sequence, head), LANES queries and part of the keys. The last queries go first: they take longest.
    """
    run, part = tl.program_id(0).to(tl.int64), tl.program_id(2)
    batch, head = run // HEADS, run % HEADS
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * LANES
    rows = first + tl.arange(0, LANES)
    skipped = length - count
    q = _load_rows(q_ptr + batch * q_batch + head * q_head, rows, q_token, rows < count, DIM, BLOCK_D)
    k_base = k_ptr + batch * k_batch + head // GROUP * k_head
    peak, total = tl.full([LANES], LOWEST_PEAK, tl.float32), tl.zeros([LANES], tl.float32)
    start, end = part * part_length, tl.minimum(tl.minimum(skipped + first + LANES, length), (part + 1) * part_length)
    if WINDOW > 0:
        start = tl.maximum(start, (skipped + first - WINDOW + 1) // BLOCK * BLOCK)
    # Blocks of keys before this need no mask.
    middle = start if WINDOW > 0 else tl.maximum(start, tl.minimum((skipped + first) // BLOCK * BLOCK, end))
    for masked in tl.static_range(2):
        for block in range(middle if masked else start, end if masked else middle, BLOCK):
            columns = block + tl.arange(0, BLOCK)
            logits = _logits(q, _load_rows(k_base, columns, k_token, columns < length, DIM, BLOCK_D), scale, SOFTCAP)
            if masked:
                logits = tl.where(_causal(skipped + rows[:, None], columns[None, :], WINDOW), logits, HIDDEN)
            _, _, peak, total = _fold(logits, peak, total)
    tl.store(totals_ptr + (part * tl.num_programs(0) + run) * count + rows, _log_total(peak, total), mask=rows < count)


@triton.jit(do_not_specialize=["length", "count"])
def column_sums(
    q_ptr, k_ptr, totals_ptr, sums_ptr, q_batch, q_head, q_token, k_batch, k_head, k_token, length, count, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
    LANES: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr,
):
    """Attention summed over those queries. One program per (sequence, head) and LANES keys."""
    run = tl.program_id(0).to(tl.int64)
    batch, head = run // HEADS, run % HEADS
    first = tl.program_id(1) * LANES
    columns = first + tl.arange(0, LANES)
    skipped = length - count
    k = _load_rows(k_ptr + batch * k_batch + head // GROUP * k_head, columns, k_token, columns < length, DIM, BLOCK_D)
    q_base = q_ptr + batch * q_batch + head * q_head
    sums = tl.zeros([LANES], tl.float32)
    start = tl.maximum(first - skipped, 0)
    end = tl.minimum(first + LANES + WINDOW - skipped, count) if WINDOW > 0 else count
    # Blocks of queries from here on need no mask.
    middle = end if WINDOW > 0 else start + tl.cdiv(tl.maximum(first + LANES - skipped - start, 0), BLOCK) * BLOCK
    for plain in tl.static_range(2):
        for block in range(middle if plain else start, end if plain else middle, BLOCK):
            rows = block + tl.arange(0, BLOCK)
            logits = _logits(k, _load_rows(q_base, rows, q_token, rows < count, DIM, BLOCK_D), scale, SOFTCAP)
            if not plain:
                logits = tl.where(_causal(skipped + rows[None, :], columns[:, None], WINDOW), logits, HIDDEN)
            log_totals = tl.load(totals_ptr + run * count + rows, mask=rows < count, other=-HIDDEN) * BITS_PER_NAT
            sums += tl.sum(tl.exp2(logits - log_totals[None, :]), 1)
    tl.store(sums_ptr + run * length + columns, sums, mask=columns < length)


@triton.jit(do_not_specialize=["tokens", "part_length"])
def attend(
    q_ptr, out_ptr, totals_ptr, tiles_ptr, slots_ptr,
    own_k_ptr, own_v_ptr, own_positions_ptr, own_ends_ptr,
    k_ptr, v_ptr, positions_ptr, starts_ptr, lengths_ptr, bias_ptr,
    q_head, q_token, own_k_head, own_k_slot, own_v_head, own_v_slot, tokens, part_length, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr,
    LANES: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, CACHED: tl.constexpr,
):
    """Ragged grouped-query attention over a fork's run and the row's own slots.

    A tile is (fork or -1, first token, tokens, first slot): a few tokens of one row. Its lanes are those tokens times
    the heads of one group, so each key is read once. A long run is cut into parts, one program each; part 0 also
    takes the own slots. The output is (parts, tokens, heads, d), with each part's log-sum-exp.
    """
    tile, kv_head, part = tiles_ptr + 4 * tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    lanes, dims = tl.arange(0, LANES), tl.arange(0, BLOCK_D)
    live = lanes < tl.load(tile + 2) * GROUP
    token, head = tl.load(tile + 1).to(tl.int64) + lanes // GROUP, kv_head * GROUP + lanes % GROUP
    wanted = live[:, None] & (dims < DIM)[None, :]
    q = tl.load(q_ptr + head[:, None] * q_head + token[:, None] * q_token + dims[None, :], mask=wanted, other=0.0)
    slot = tl.load(slots_ptr + token, mask=live, other=0).to(tl.int32)
    position = tl.load(own_positions_ptr + slot)
    peak, total = tl.full([LANES], LOWEST_PEAK, tl.float32), tl.zeros([LANES], tl.float32)
    out = tl.zeros([LANES, BLOCK_D], tl.float32)

    if CACHED:
        fork = tl.load(tile)
        run = tl.maximum(fork, 0) * KV_HEADS + kv_head
        start = tl.load(starts_ptr + run)
        end = tl.where(fork < 0, 0, tl.minimum(tl.load(lengths_ptr + run).to(tl.int32), (part + 1) * part_length))
        for block in range(part * part_length, end, BLOCK):
            entries = block + tl.arange(0, BLOCK)
            k = _load_rows(k_ptr + start * DIM, entries, DIM, entries < end, DIM, BLOCK_D)
            v = _load_rows(v_ptr + start * DIM, entries, DIM, entries < end, DIM, BLOCK_D)
            visible = (entries < end)[None, :]
            if WINDOW > 0:
                kept_at = tl.load(positions_ptr + start + entries, mask=entries < end, other=0)
                visible = visible & _causal(position[:, None], kept_at[None, :], WINDOW)
            logits = _logits(q, k, scale, SOFTCAP)
            if bias_ptr is not None:
                logits += tl.load(bias_ptr + start + entries, mask=entries < end, other=0.0)[None, :] * BITS_PER_NAT
            weights, rescale, peak, total = _fold(tl.where(visible, logits, HIDDEN), peak, total)
            out = out * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")

    own_end = tl.where(part == 0, tl.max(slot) + 1, 0)
    for own_block in range(tl.load(tile + 3), own_end, BLOCK):
        own = own_block + tl.arange(0, BLOCK)
        own_k = _load_rows(own_k_ptr + kv_head * own_k_head, own, own_k_slot, own < own_end, DIM, BLOCK_D)
        own_v = _load_rows(own_v_ptr + kv_head * own_v_head, own, own_v_slot, own < own_end, DIM, BLOCK_D)
        subtree_ends = tl.load(own_ends_ptr + own, mask=own < own_end, other=0)
        ancestor = (own[None, :] <= slot[:, None]) & (slot[:, None] < subtree_ends[None, :])
        if WINDOW > 0:
            own_at = tl.load(own_positions_ptr + own, mask=own < own_end, other=0)
            ancestor &= _causal(position[:, None], own_at[None, :], WINDOW)
        own_logits = tl.where(ancestor, _logits(q, own_k, scale, SOFTCAP), HIDDEN)
        own_weights, own_rescale, peak, total = _fold(own_logits, peak, total)
        out = out * own_rescale[:, None] + tl.dot(own_weights.to(own_v.dtype), own_v, input_precision="ieee")

    row = (part * tokens + token) * (KV_HEADS * GROUP) + head
    tl.store(out_ptr + row[:, None] * DIM + dims[None, :], out / tl.where(total == 0, 1.0, total)[:, None], mask=wanted)
    tl.store(totals_ptr + row, _log_total(peak, total), mask=live)


@triton.jit(do_not_specialize=["parts", "rows"])
def merge_parts(
    parts_ptr, totals_ptr, sinks_ptr, out_ptr, parts, rows,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, LANES: tl.constexpr,
):
    """Joins the parts of `attend`'s output, and any sinks. A row is a (token, head), and a program takes LANES."""
    row = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    live, dims = row < rows, tl.arange(0, BLOCK_D)
    peak, total = tl.full([LANES], LOWEST_PEAK, tl.float32), tl.zeros([LANES], tl.float32)
    if sinks_ptr is not None:
        peak, total = tl.load(sinks_ptr + row % HEADS).to(tl.float32) * BITS_PER_NAT, total + 1
    out = tl.zeros([LANES, BLOCK_D], tl.float32)
    for part in range(parts):
        log_totals = tl.load(totals_ptr + part * rows + row, mask=live, other=0.0) * BITS_PER_NAT
        weights, rescale, peak, total = _fold(log_totals[:, None], peak, total)
        out = out * rescale[:, None] + weights * _load_rows(parts_ptr, part * rows + row, DIM, live, DIM, BLOCK_D)
    wanted = live[:, None] & (dims < DIM)[None, :]
    tl.store(out_ptr + row[:, None] * DIM + dims[None, :], out / total[:, None], mask=wanted)
# fmt: on
