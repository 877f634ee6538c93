"""Triton kernels for split-KV attention over the paged cache, in decoding and in prefill.

A chunk is a run of keys together with the rows that read it. A prompt's chunks serve a group's rows
at once, so its keys and values are read once. Long runs are split, so that a few rows still fill
the GPU. Each chunk leaves a partial result per row, and `merge` combines them. A prefill after
a cached prefix works on tiles of consecutive tokens instead, and is merged in the same way.
"""

import triton
import triton.language as tl

from rollwise.kernels.overlap import await_inputs, prefetch
from rollwise.kernels.tile_kernels import LOG2_E, load_rows, score, softmax_step, store_rows

# A chunk's fields: first row, number of rows, start of its page table, first key, end of its keys,
# index of its partial result, and whether its keys are the trunk's.
CHUNK_FIELDS = tl.constexpr(7)
# A tile's fields: first row, number of rows, the first row's position, start of its page table.
TILE_FIELDS = tl.constexpr(4)


@triton.jit
def attend_chunk(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    chunks: tl.tensor,
    pages: tl.tensor,
    lengths: tl.tensor,
    trunk_lengths: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PARTIALS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attend to one chunk with one KV head. Store each query's output and base-2 log-sum-exp."""
    kv_head, chunk = tl.program_id(0), chunks + tl.program_id(1) * CHUNK_FIELDS
    first_row, row_count, table = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2)
    start, end, partial = tl.load(chunk + 3), tl.load(chunk + 4), tl.load(chunk + 5)
    in_trunk = tl.load(chunk + 6) > 0
    # Unused chunks return at once. One program must still wait, for the sake of later kernels.
    if row_count == 0 and tl.program_id(1) > 0:
        return
    # Chunks are planned for a whole burst, so only the device knows a row's current length. It is 0
    # once the row has ended, and a trunk that has no other reader is then skipped too.
    length = tl.load(lengths + first_row).to(tl.int32)
    end = tl.where(in_trunk & ((row_count > 1) | (length > 0)), end, tl.minimum(end, length))
    if OVERLAP:  # a chunk starts where a page does
        first_slots = tl.load(pages + table + start // PAGE) * PAGE + tl.arange(0, PAGE)
        counts = tl.where(start + tl.arange(0, PAGE) < end, DIM, 0)
        prefetch(k_ptr + (first_slots * KV_HEADS + kv_head) * DIM, counts, WIDTH)
        prefetch(v_ptr + (first_slots * KV_HEADS + kv_head) * DIM, counts, WIDTH)
    await_inputs(OVERLAP)

    QUERIES_PER_KV: tl.constexpr = HEADS // KV_HEADS
    lanes = tl.arange(0, BLOCK)
    rows, heads = (
        first_row + lanes // QUERIES_PER_KV,
        kv_head * QUERIES_PER_KV + lanes % QUERIES_PER_KV,
    )
    live = lanes < row_count * QUERIES_PER_KV
    q = load_rows(q_ptr, rows * HEADS + heads, live, DIM, WIDTH)
    if WINDOW > 0:
        oldest = tl.load(lengths + rows, mask=live, other=0) - WINDOW
        oldest += tl.load(trunk_lengths + rows, mask=live, other=0) * tl.load(chunk + 6)
        # Keys that have left the windows of all these rows are not read.
        first_seen = tl.maximum(tl.min(tl.where(live, oldest, end)), start)
        start = first_seen.to(tl.int32) // STEP * STEP

    summed = tl.zeros([BLOCK, WIDTH], tl.float32)
    peak = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(start, end, STEP):
        keys = first + tl.arange(0, STEP)
        slots = tl.load(pages + table + first // PAGE) * PAGE + first % PAGE + tl.arange(0, STEP)
        k = load_rows(k_ptr, slots * KV_HEADS + kv_head, keys < end, DIM, WIDTH)
        v = load_rows(v_ptr, slots * KV_HEADS + kv_head, keys < end, DIM, WIDTH)
        visible = keys[None, :] < end
        if WINDOW > 0:
            visible = visible & (keys[None, :] >= oldest[:, None])
        scores = tl.where(visible, score(q, k, SCALE, SOFTCAP), float("-inf"))
        peak, total, summed = softmax_step(scores, v, peak, total, summed)

    total = tl.maximum(total, 1e-30)  # a chunk may have had nothing to see
    targets = (rows * HEADS + heads) * PARTIALS + partial
    store_rows(partial_ptr, targets, live, summed / total[:, None], DIM, WIDTH)
    tl.store(partial_lse_ptr + targets, peak + tl.log2(total), mask=live)


@triton.jit
def attend_tile(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PARTIALS: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attend with one head of BLOCK rows of a tile, to one of PARTIALS shares of their keys."""
    head, partial, block = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tile, skipped = tiles + block // (TILE // BLOCK) * TILE_FIELDS, block % (TILE // BLOCK) * BLOCK
    first_row, row_count = tl.load(tile) + skipped, tl.minimum(tl.load(tile + 1) - skipped, BLOCK)
    position, table = tl.load(tile + 2) + skipped, tl.load(tile + 3)
    # Unused blocks return at once. One program must still wait, for the sake of later kernels.
    if row_count <= 0 and block > 0:
        return
    await_inputs(OVERLAP)

    lanes = tl.arange(0, BLOCK)
    live, positions = lanes < row_count, position + lanes
    q = load_rows(q_ptr, (first_row + lanes) * HEADS + head, live, DIM, WIDTH)
    start, end = position * 0, position + row_count
    if WINDOW > 0:
        start = tl.maximum(position + 1 - WINDOW, 0) // STEP * STEP
    share = tl.cdiv(end - start, STEP * PARTIALS) * STEP
    start += partial * share
    end = tl.minimum(start + share, end)

    kv_head = head // (HEADS // KV_HEADS)
    peak, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    summed = tl.zeros([BLOCK, WIDTH], tl.float32)
    for first in range(start, end, STEP):
        keys = first + tl.arange(0, STEP)
        slots = tl.load(pages + table + first // PAGE) * PAGE + first % PAGE + tl.arange(0, STEP)
        cached = slots * KV_HEADS + kv_head
        k = load_rows(k_ptr, cached, keys < end, DIM, WIDTH)
        v = load_rows(v_ptr, cached, keys < end, DIM, WIDTH)
        scores = score(q, k, SCALE, SOFTCAP)
        if WINDOW > 0 or first + STEP > position:
            visible = keys[None, :] <= positions[:, None]
            if WINDOW > 0:
                visible = visible & (keys[None, :] > positions[:, None] - WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
        peak, total, summed = softmax_step(scores, v, peak, total, summed)

    total = tl.maximum(total, 1e-30)  # a share may have had nothing to see
    targets = ((first_row + lanes) * HEADS + head) * PARTIALS + partial
    store_rows(partial_ptr, targets, live, summed / total[:, None], DIM, WIDTH)
    tl.store(partial_lse_ptr + targets, peak + tl.log2(total), mask=live)


@triton.jit
def merge(
    partial_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    out_ptr: tl.tensor,
    counts: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTIALS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Combine a row's partial results for BLOCK heads, weighting each by its log-sum-exp."""
    row, heads = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    targets, live, count = row * HEADS + heads, heads < HEADS, tl.load(counts + row)
    await_inputs(OVERLAP)
    summed = tl.zeros([BLOCK, WIDTH], tl.float32)
    peak, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    if sinks_ptr is not None:  # a sink is one more score, whose value is zero
        peak = tl.load(sinks_ptr + heads, mask=live, other=0.0).to(tl.float32) * LOG2_E
        total += 1
    for nth in tl.static_range(PARTIALS):  # unrolled, so that all loads are under way at once
        partials, valid = targets * PARTIALS + nth, live & (nth < tl.full([BLOCK], count, tl.int32))
        lse = tl.load(partial_lse_ptr + partials, mask=valid, other=-1e30)
        values = load_rows(partial_ptr, partials, valid, DIM, WIDTH)
        new_peak = tl.maximum(peak, lse)
        shrink, weight = tl.exp2(peak - new_peak), tl.exp2(lse - new_peak)
        summed = summed * shrink[:, None] + values * weight[:, None]
        peak, total = new_peak, total * shrink + weight
    out = summed / total[:, None]
    if gates_ptr is not None:
        out *= load_rows(gates_ptr, targets, live, DIM, WIDTH)
    store_rows(out_ptr, targets, live, out, DIM, WIDTH)
