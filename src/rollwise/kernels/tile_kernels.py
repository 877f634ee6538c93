"""Triton kernels for attention over a pack, forward and backward, after FlashAttention.

Each program takes BLOCK tokens of one segment and loops over just the tokens they interact with,
STEP at a time, so no mask over the pack is ever built. Tensors are [tokens, heads, DIM] and
contiguous. `places` holds each token's index in its own sequence, for sliding windows. Scores are
multiplied by log2(e), so that the softmax can use exp2.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# A row of `tiles` holds: 0 the tile's first token; 1, 2 the start and end of its segment; 3, 4 the
# start and end of the nearest range of ancestors; 5 the end of the segment's readers; 6 the number
# of ranges of ancestors; 7 the tile whose fields 3, 4 and 7 describe the next range.
TILE_FIELDS = tl.constexpr(8)


@triton.jit
def load_rows(
    base: tl.tensor, rows: tl.tensor, valid: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Load vectors of DIM numbers, zero-padded to WIDTH, a power of two. Invalid rows are zero."""
    dims = tl.arange(0, WIDTH)[None, :]
    mask = valid[:, None] if DIM == WIDTH else valid[:, None] & (dims < DIM)
    return tl.load(base + rows[:, None] * DIM + dims, mask=mask, other=0.0)


@triton.jit
def store_rows(
    base: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    values: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Store the first DIM numbers of each valid row of `values`."""
    dims = tl.arange(0, WIDTH)[None, :]
    mask = valid[:, None] if DIM == WIDTH else valid[:, None] & (dims < DIM)
    tl.store(base + rows[:, None] * DIM + dims, values.to(base.dtype.element_ty), mask=mask)


@triton.jit
def score(a: tl.tensor, b: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Return `a @ b.T`, scaled, soft-capped and multiplied by log2(e)."""
    products = tl.dot(a, tl.trans(b), input_precision="ieee")
    if SOFTCAP > 0:
        scores = (2 * tl.sigmoid(products * (2 * SCALE / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)  # tanh
    else:
        scores = products * (SCALE * LOG2_E)
    return scores


@triton.jit
def softmax_step(
    scores: tl.tensor, values: tl.tensor, peak: tl.tensor, total: tl.tensor, summed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one block of keys into an online softmax, and return its new state.

    Per query, `peak` is the highest score so far, `total` is `sum(exp2(score - peak))`, and
    `summed` is the sum of the values with those same weights.
    """
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shrink = tl.exp2(peak - new_peak)
    weights = tl.exp2(scores - new_peak[:, None])
    summed = tl.dot(
        weights.to(values.dtype), values, summed * shrink[:, None], input_precision="ieee"
    )
    return new_peak, total * shrink + tl.sum(weights, 1), summed


@triton.jit
def _score_gradient(scores: tl.tensor, upstream: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:
        tanh = scores / (SOFTCAP * LOG2_E)
        upstream = upstream * (1 - tanh * tanh)
    return upstream


@triton.jit
def _visible(
    queries: tl.tensor,
    keys: tl.tensor,
    valid: tl.tensor,
    places: tl.tensor,
    last: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    visible = valid & (keys <= queries)
    if WINDOW > 0:
        query_places = tl.load(places + tl.minimum(queries, last))
        visible = visible & (query_places - tl.load(places + tl.minimum(keys, last)) < WINDOW)
    return visible


@triton.jit
def over_keys(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,
    grad_q_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    tiles: tl.tensor,
    places: tl.tensor,
    BACKWARD: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Compute the output of a block of queries or, with BACKWARD, their gradient.

    `sinks_ptr` may be None. Otherwise each head has one more score there, whose value is zero.
    """
    head, tile = tl.program_id(0), tiles + tl.program_id(1) * TILE_FIELDS
    first = tl.load(tile) + tl.program_id(2) * BLOCK
    start, end = tl.load(tile + 1), tl.load(tile + 2)
    if first >= end:
        return
    queries = first + tl.arange(0, BLOCK)
    rows, live = queries * HEADS + head, queries < end
    q = load_rows(q_ptr, rows, live, DIM, WIDTH)
    summed = tl.zeros([BLOCK, WIDTH], tl.float32)
    peak = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    if sinks_ptr is not None:
        peak = tl.zeros([BLOCK], tl.float32) + tl.load(sinks_ptr + head)
        total += 1.0
    if BACKWARD:
        grad_out = load_rows(grad_out_ptr, rows, live, DIM, WIDTH)
        out = load_rows(out_ptr, rows, live, DIM, WIDTH)
        delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
        tl.store(delta_ptr + rows, delta, mask=live)
        lse = tl.load(lse_ptr + rows, mask=live, other=0.0)

    # Each round takes one range of ancestors. The first also takes the segment's own keys, in the
    # same pipelined loop, so a prompt with its responses needs no second round. Code that is
    # hoisted out of the rounds (LICM) would take registers from that loop.
    link = tl.program_id(1)
    if WINDOW > 0:  # keys that not even the first query sees are skipped
        oldest = tl.load(places + first) - (WINDOW - 1)
        start = tl.maximum(start, first - (WINDOW - 1))
    own_steps = tl.cdiv(tl.minimum(first + BLOCK, end) - start, STEP)
    for turn in tl.range(tl.maximum(tl.load(tile + 6), 1), disable_licm=True):
        linked = tiles + link * TILE_FIELDS
        range_start, range_end = tl.load(linked + 3), tl.load(linked + 4)
        link = tl.load(linked + 7)
        if WINDOW > 0:
            unseen = tl.maximum(oldest - tl.load(places + range_start), 0)
            range_start = tl.minimum(range_start + unseen, range_end)
        range_steps = tl.cdiv(range_end - range_start, STEP)
        for step in range(range_steps + tl.where(turn == 0, own_steps, 0)):
            in_range = step < range_steps
            first_key = tl.where(in_range, range_start, start - range_steps * STEP) + step * STEP
            keys = first_key + tl.arange(0, STEP)
            valid = keys < tl.where(in_range, range_end, end)
            kv_rows = keys * KV_HEADS + head // (HEADS // KV_HEADS)
            k = load_rows(k_ptr, kv_rows, valid, DIM, WIDTH)
            v = load_rows(v_ptr, kv_rows, valid, DIM, WIDTH)
            scores = score(q, k, SCALE, SOFTCAP)
            seen = scores
            if WINDOW > 0 or first_key + STEP > tl.where(in_range, range_end, first):
                visible = _visible(
                    queries[:, None], keys[None, :], valid[None, :], places, end - 1, WINDOW
                )
                seen = tl.where(visible, scores, float("-inf"))
            if BACKWARD:
                weights = tl.exp2(seen - lse[:, None])
                grad_weights = tl.dot(grad_out, tl.trans(v), input_precision="ieee")
                grad = _score_gradient(scores, weights * (grad_weights - delta[:, None]), SOFTCAP)
                summed = tl.dot(grad.to(k.dtype), k, summed, input_precision="ieee")
            else:
                peak, total, summed = softmax_step(seen, v, peak, total, summed)

    if BACKWARD:
        store_rows(grad_q_ptr, rows, live, summed * SCALE, DIM, WIDTH)
    else:
        store_rows(out_ptr, rows, live, summed / total[:, None], DIM, WIDTH)
        tl.store(lse_ptr + rows, peak + tl.log2(total), mask=live)


@triton.jit
def over_queries(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    grad_k_ptr: tl.tensor,
    grad_v_ptr: tl.tensor,
    tiles: tl.tensor,
    places: tl.tensor,
    SPLITS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Compute the gradients of a block of keys and values, summed over their readers.

    The query heads that share a KV head are divided among SPLITS programs, so the gradients are
    partial sums, [tokens, KV_HEADS, SPLITS, DIM].
    """
    part, tile = tl.program_id(0), tiles + tl.program_id(1) * TILE_FIELDS
    first = tl.load(tile) + tl.program_id(2) * BLOCK
    end, readers_end = tl.load(tile + 2), tl.load(tile + 5)
    if first >= end:
        return
    if WINDOW > 0:  # if the window passes these keys within their segment, nothing later sees them
        passed = first + BLOCK + WINDOW - 1
        readers_end = tl.where(passed <= end, passed, readers_end)
    keys = first + tl.arange(0, BLOCK)
    kv_rows, live = keys * KV_HEADS + part // SPLITS, keys < end
    k = load_rows(k_ptr, kv_rows, live, DIM, WIDTH)
    v = load_rows(v_ptr, kv_rows, live, DIM, WIDTH)
    grad_k = tl.zeros([BLOCK, WIDTH], tl.float32)
    grad_v = tl.zeros([BLOCK, WIDTH], tl.float32)

    SHARING: tl.constexpr = HEADS // KV_HEADS // SPLITS
    for step in range(tl.cdiv(readers_end - first, STEP) * SHARING):
        queries = first + step // SHARING * STEP + tl.arange(0, STEP)
        rows = queries * HEADS + part * SHARING + step % SHARING
        valid = queries < readers_end
        q = load_rows(q_ptr, rows, valid, DIM, WIDTH)
        grad_out = load_rows(grad_out_ptr, rows, valid, DIM, WIDTH)
        lse = tl.load(lse_ptr + rows, mask=valid, other=0.0)
        delta = tl.load(delta_ptr + rows, mask=valid, other=0.0)
        scores = score(k, q, SCALE, SOFTCAP)
        weights = tl.exp2(scores - lse[None, :])
        # A query past the end adds nothing, since its upstream gradient was loaded as zero.
        if WINDOW > 0 or step < tl.cdiv(BLOCK, STEP) * SHARING:
            visible = _visible(
                queries[None, :], keys[:, None], valid[None, :], places, readers_end - 1, WINDOW
            )
            weights = tl.where(visible, weights, 0.0)
        grad_v = tl.dot(weights.to(q.dtype), grad_out, grad_v, input_precision="ieee")
        grad_weights = tl.dot(v, tl.trans(grad_out), input_precision="ieee")
        grad = _score_gradient(scores, weights * (grad_weights - delta[None, :]), SOFTCAP)
        grad_k = tl.dot(grad.to(q.dtype), q, grad_k, input_precision="ieee")

    targets = keys * (KV_HEADS * SPLITS) + part
    store_rows(grad_k_ptr, targets, live, grad_k * SCALE, DIM, WIDTH)
    store_rows(grad_v_ptr, targets, live, grad_v, DIM, WIDTH)
