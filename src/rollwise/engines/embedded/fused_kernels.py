"""Triton kernels for all of a decode step but attention.

A product of few rows fills the device only if its inner dimension is split too. So it is left as
partial sums, [splits, rows, width], which the next kernel adds up as it reads them.
"""

import triton
import triton.language as tl

from rollwise.engines.embedded.overlap import await_inputs, prefetch

MAX_SPLITS = tl.constexpr(8)


@triton.jit
def _summed(
    pointers: tl.tensor, valid: tl.tensor, splits: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    total = tl.load(pointers, mask=valid, other=0.0).to(tl.float32)
    counts = tl.where(valid, splits, 0)
    for split in tl.static_range(1, MAX_SPLITS):
        total += tl.load(pointers + split * stride, mask=counts > split, other=0.0)
    return total


@triton.jit(do_not_specialize=["rows"])
def product(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    span: tl.tensor,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    AHEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """x times the transposed weight. If GATED, SiLU of its first half times its second."""
    lanes, steps = tl.arange(0, COLUMNS), tl.arange(0, STEP)[None, :]
    if GATED:
        columns = tl.program_id(1) * (COLUMNS // 2) + lanes // 2
        weight_rows = tl.minimum(columns, width - 1) + lanes % 2 * width
    else:
        columns = tl.program_id(1) * COLUMNS + lanes
        weight_rows = tl.minimum(columns, width - 1)
    split, mine = tl.program_id(2), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    start, end = split * span, tl.minimum(split * span + span, inner)
    weights = weight_ptr + weight_rows.to(tl.int64) * inner
    if tl.program_id(0) == 0:
        prefetch(weights + start, end - start + 0 * lanes, AHEAD, OVERLAP)
    await_inputs(OVERLAP, True)

    # The weight comes first, where the matrix unit wants at least 64 rows.
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    xs = x_ptr + tl.minimum(mine, rows - 1) * inner
    for first in range(start, end, STEP):
        weight = tl.load(weights[:, None] + first + steps, mask=first + steps < inner, other=0.0)
        x = tl.load(xs[:, None] + first + steps, mask=first + steps < inner, other=0.0)
        total = tl.dot(weight, tl.trans(x), total, input_precision="ieee")
    out = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(out, [ROWS, COLUMNS // 2, 2]))
        out = gate * tl.sigmoid(gate) * up
        columns = tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    targets = out_ptr + (split * rows + mine[:, None]) * width + columns[None, :]
    inside = (mine[:, None] < rows) & (columns[None, :] < width)
    tl.store(targets, out.to(out_ptr.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["splits"])
def gate(
    parts_ptr: tl.tensor,
    splits: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    parts, stride = parts_ptr + row * 2 * WIDTH + columns, tl.num_programs(0) * 2 * WIDTH
    await_inputs(OVERLAP)
    gates = _summed(parts, columns < WIDTH, splits, stride)
    out = gates * tl.sigmoid(gates) * _summed(parts + WIDTH, columns < WIDTH, splits, stride)
    tl.store(out_ptr + row * WIDTH + columns, out.to(out_ptr.dtype.element_ty), columns < WIDTH)


@triton.jit(do_not_specialize=["splits"])
def add_and_norm(
    parts_ptr: tl.tensor,
    splits: tl.tensor,
    stream_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Add a row to the residual stream, in place, and apply an RMS norm to the sum."""
    columns = tl.arange(0, BLOCK)
    places, valid = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    weight = tl.load(weight_ptr + columns, mask=valid)
    await_inputs(OVERLAP)
    stream = _summed(parts_ptr + places, valid, splits, tl.num_programs(0) * WIDTH)
    stream += tl.load(stream_ptr + places, mask=valid, other=0.0)
    tl.store(stream_ptr + places, stream.to(stream_ptr.dtype.element_ty), mask=valid)
    out = stream * tl.rsqrt(tl.sum(stream * stream) / WIDTH + EPSILON) * weight
    tl.store(out_ptr + places, out.to(out_ptr.dtype.element_ty), mask=valid)


@triton.jit(do_not_specialize=["splits"])
def rotate_and_cache(
    parts_ptr: tl.tensor,
    splits: tl.tensor,
    bias_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    slots: tl.tensor,
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Finish BLOCK heads of a row's QKV product: bias, norm and rotation, where they apply."""
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    row, heads = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None, None]
    halves, within = tl.arange(0, 2)[None, :, None], tl.arange(0, WIDTH // 2)[None, None, :]
    dims, valid = halves * (DIM // 2) + within, (heads < ALL) & (within < DIM // 2) & (halves < 2)
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    x = tl.zeros([BLOCK, 2, WIDTH // 2], tl.float32)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + heads * DIM + dims, mask=valid, other=0.0)
    if query_norm_ptr is not None:
        gains = tl.load(tl.where(is_query, query_norm_ptr, key_norm_ptr) + dims, mask=valid)
    await_inputs(OVERLAP)

    cos = tl.load(cos_ptr + row * DIM + dims, mask=within < DIM // 2)
    sin = tl.load(sin_ptr + row * DIM + dims, mask=within < DIM // 2)
    cached = (tl.load(slots + row) * KV_HEADS + (heads + KV_HEADS - HEADS) % KV_HEADS) * DIM
    parts = parts_ptr + (row * ALL + heads) * DIM + dims
    x += _summed(parts, valid, splits, tl.num_programs(0) * ALL * DIM)
    turned = x
    if query_norm_ptr is not None:
        squares = tl.sum(tl.sum(x * x, 2, keep_dims=True), 1, keep_dims=True)
        turned = x * tl.rsqrt(squares / DIM + EPSILON) * gains
    turned = turned * cos + tl.flip(turned, 1) * (2 * halves - 1) * sin
    out = tl.where(is_value, x, turned).to(query_ptr.dtype.element_ty)
    tl.store(query_ptr + (row * HEADS + heads) * DIM + dims, out, mask=valid & is_query)
    tl.store(tl.where(is_value, values_ptr, keys_ptr) + cached + dims, out, mask=valid & ~is_query)
