"""Triton kernels for everything in a decode step but attention.

A matmul with few rows fills the GPU only if its inner dimension is split too (split-K). Its result
is left as partial sums, [splits, rows, width], which the next kernel adds up as it reads them.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollwise.kernels.overlap import await_inputs, prefetch

TILE_ROWS, TILE_COLUMNS, STEP_BYTES = 64, 64, 256  # per matmul program, tuned on an H200
# A gated MLP's activation is None, "silu", "gelu" (its tanh form) or "clamped" (gpt-oss's SwiGLU).
CLAMPED_ALPHA, CLAMPED_LIMIT = tl.constexpr(1.702), tl.constexpr(7.0)


def tile_for(rows: int, x: Tensor) -> tuple[int, int]:
    """Return the rows that a program multiplies at once, and its step along the inner dimension."""
    return min(TILE_ROWS, max(16, triton.next_power_of_2(rows))), STEP_BYTES // x.element_size()


@triton.jit
def sum_splits(
    pointers: tl.tensor, valid: tl.tensor, SPLITS: tl.constexpr, stride: tl.tensor
) -> tl.tensor:
    """Load SPLITS partial sums that lie `stride` apart, and return their total in float32."""
    total = tl.load(pointers, mask=valid, other=0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(pointers + split * stride, mask=valid, other=0.0)
    return total


@triton.jit
def _activate(gates: tl.tensor, ups: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return activation(gates) * ups, for float32 gates."""
    if ACTIVATION == "silu":
        inner = gates
    elif ACTIVATION == "gelu":  # (1 + tanh(x)) / 2 is sigmoid(2 x), and this is 2 sqrt(2 / pi)
        inner = 1.5957691216057308 * (gates + 0.044715 * gates * gates * gates)
    else:
        gates = tl.minimum(gates, CLAMPED_LIMIT)
        inner = CLAMPED_ALPHA * gates
        ups = tl.maximum(tl.minimum(ups, CLAMPED_LIMIT), -CLAMPED_LIMIT) + 1
    return gates * tl.sigmoid(inner) * ups


@triton.jit
def weight_block(
    width: tl.tensor, ACTIVATION: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's output columns, and the rows of the weight that produce them."""
    block, lanes = tl.program_id(0), tl.arange(0, COLUMNS)
    if ACTIVATION is None:
        columns = block * COLUMNS + lanes
        weight_rows = tl.minimum(columns, width - 1)
    else:  # a gate column and its up column take neighbouring lanes
        columns = block * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        pairs = tl.minimum(block * (COLUMNS // 2) + lanes // 2, width - 1)
        # In gpt-oss they are neighbours in the weight too. In the others the gates come first.
        INTERLEAVED: tl.constexpr = ACTIVATION == "clamped"
        weight_rows = 2 * pairs + lanes % 2 if INTERLEAVED else pairs + lanes % 2 * width
    return columns[None, :], weight_rows.to(tl.int64)


@triton.jit
def matmul_tile(
    inputs: tl.tensor,
    valid: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    inner: tl.tensor,
    ACTIVATION: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Return x @ w.T over the inner range [start, end), as [rows, columns].

    `inputs`, [rows, 1], and `weights`, [columns], point to the starts of the rows of x and w.
    `bias` is None or [columns]. With an ACTIVATION the result is activation(gate) * up, which has
    half as many columns.
    """
    # The weight is the left operand, for which the tensor cores want at least 64 rows.
    total = tl.zeros([weights.shape[0], inputs.shape[0]], tl.float32)
    for first in range(start, end, STEP):
        at = first + tl.arange(0, STEP)[None, :]
        weight = tl.load(weights[:, None] + at, mask=at < inner, other=0.0)
        x = tl.load(inputs + at, mask=valid & (at < inner), other=0.0)
        total = tl.dot(weight, tl.trans(x), total, input_precision="ieee")
    if bias is not None:
        total += bias[:, None]
    out = tl.trans(total)
    if ACTIVATION is not None:
        gates, ups = tl.split(tl.reshape(out, [out.shape[0], out.shape[1] // 2, 2]))
        out = _activate(gates, ups, ACTIVATION)
    return out


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    span: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Compute one split of x @ weight.T. An ACTIVATION gates the second half by the first."""
    split = tl.program_id(1)
    columns, weight_rows = weight_block(width, ACTIVATION, COLUMNS)
    start, end = split * span, tl.minimum(split * span + span, inner)
    weights = weight_ptr + weight_rows * inner
    if OVERLAP:
        prefetch(weights + start, tl.full([COLUMNS], end - start, tl.int32), 2 * STEP)
    await_inputs(OVERLAP)

    row = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None]
    inputs = x_ptr + row * inner
    out = matmul_tile(inputs, row < rows, weights, None, start, end, inner, ACTIVATION, STEP)
    targets = out_ptr + (split * rows + row) * width + columns
    tl.store(targets, out.to(out_ptr.dtype.element_ty), mask=(row < rows) & (columns < width))


@triton.jit
def activate_and_mul(
    gates_ptr: tl.tensor,
    SPLITS: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    ups_ptr: tl.tensor,
    UPS_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Compute activation(gates) * ups, where the gates are partial sums. Strides are of rows."""
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    valid, stride = columns < WIDTH, tl.num_programs(0) * GATES_STRIDE
    await_inputs(OVERLAP)
    gates = sum_splits(gates_ptr + row * GATES_STRIDE + columns, valid, SPLITS, stride)
    out = _activate(gates, tl.load(ups_ptr + row * UPS_STRIDE + columns, mask=valid), ACTIVATION)
    tl.store(out_ptr + row * WIDTH + columns, out.to(out_ptr.dtype.element_ty), mask=valid)


@triton.jit
def _load_gain(pointers: tl.tensor, valid: tl.tensor, ZERO_CENTRED: tl.constexpr) -> tl.tensor:
    """Load what a norm scales by: its weight, or 1 + weight if that is centred on zero."""
    gain = tl.load(pointers, mask=valid, other=0.0)
    if ZERO_CENTRED:
        gain = 1 + gain.to(tl.float32)
    return gain


@triton.jit
def _rms_norm(x: tl.tensor, WIDTH: tl.constexpr, EPSILON: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + EPSILON)


@triton.jit
def add_rms_norm(
    partials_ptr: tl.tensor,
    SPLITS: tl.constexpr,
    bias_ptr: tl.tensor,
    post_norm_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EPSILON: tl.constexpr,
    ZERO_CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Compute `residual = (residual + post_norm(sum + bias)) * scale`, and store its RMS norm.

    The sum is that of a row's partial sums. A step whose pointer is None is left out.
    """
    columns = tl.arange(0, BLOCK)
    offsets, valid = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    if weight_ptr is not None:
        weight = _load_gain(weight_ptr + columns, valid, ZERO_CENTRED)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + columns, mask=valid, other=0.0)
    if post_norm_ptr is not None:
        post_weight = _load_gain(post_norm_ptr + columns, valid, ZERO_CENTRED)
    if scale_ptr is not None:
        scale = tl.load(scale_ptr)
    await_inputs(OVERLAP)
    residual = sum_splits(partials_ptr + offsets, valid, SPLITS, tl.num_programs(0) * WIDTH)
    if bias_ptr is not None:
        residual += bias
    if post_norm_ptr is not None:
        residual = _rms_norm(residual, WIDTH, EPSILON) * post_weight
    residual += tl.load(residual_ptr + offsets, mask=valid, other=0.0)
    if scale_ptr is not None:
        residual *= scale
    tl.store(residual_ptr + offsets, residual.to(residual_ptr.dtype.element_ty), mask=valid)
    if weight_ptr is not None:
        out = _rms_norm(residual, WIDTH, EPSILON) * weight
        tl.store(out_ptr + offsets, out.to(out_ptr.dtype.element_ty), mask=valid)


@triton.jit
def rotate_and_cache(
    partials_ptr: tl.tensor,
    SPLITS: tl.constexpr,
    bias_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    slots: tl.tensor,
    query_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    EPSILON: tl.constexpr,
    ZERO_CENTRED: tl.constexpr,
    NORM_VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    ANGLES: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Finish BLOCK heads of a row's QKV matmul, and write the keys and values to the cache.

    It applies the bias, the QK norm and the rotary embedding, where a head has them. A head is held
    as its two halves, which the rotation mixes. HALF is DIM / 2 rounded up to a power of two.
    Only the first ROTATED numbers of a head are rotated. With `gates_ptr`, each query head is
    followed by its output gate, whose sigmoid is stored there. With NORM_VALUES, values get a norm
    without weights. KV_HEADS is 0 for a layer that reads the keys of another.
    """
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    heads, row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.program_id(1)
    low = tl.arange(0, HALF)[None, :]
    high, inside = low + DIM // 2, low < DIM // 2
    rotates = inside
    if ROTATED < DIM:  # the halves of the rotated part, each followed by a half of the rest
        rotates = low < ROTATED // 2
        high = tl.where(rotates, low + ROTATED // 2, high)
        low = tl.where(rotates, low, low + ROTATED // 2)
    # Where each head lies in a row of the matmul's result, counted in heads.
    PLACES: tl.constexpr = ALL if gates_ptr is None else ALL + HEADS
    places = heads if gates_ptr is None else heads + tl.minimum(heads, HEADS)
    valid, is_query, is_value = inside & (heads < ALL), heads < HEADS, heads >= HEADS + KV_HEADS
    if query_norm_ptr is not None:
        gains = tl.where(is_query, query_norm_ptr, key_norm_ptr)
        gain_a = _load_gain(gains + low, valid, ZERO_CENTRED)
        gain_b = _load_gain(gains + high, valid, ZERO_CENTRED)
    a, b = tl.zeros([BLOCK, HALF], tl.float32), tl.zeros([BLOCK, HALF], tl.float32)
    if bias_ptr is not None:
        a += tl.load(bias_ptr + places * DIM + low, mask=valid, other=0.0)
        b += tl.load(bias_ptr + places * DIM + high, mask=valid, other=0.0)
    await_inputs(OVERLAP)

    angles = row * ANGLES + low  # a row may hold each angle twice
    cos, sin = tl.load(cos_ptr + angles, mask=rotates), tl.load(sin_ptr + angles, mask=rotates)
    if ROTATED < DIM:
        cos, sin = (
            tl.where(rotates, cos.to(tl.float32), 1.0),
            tl.where(rotates, sin.to(tl.float32), 0.0),
        )
    cached = (tl.load(slots + row) * KV_HEADS + heads - HEADS) * DIM
    partials = partials_ptr + (row * PLACES + places) * DIM
    stride = tl.num_programs(1) * PLACES * DIM
    a += sum_splits(partials + low, valid, SPLITS, stride)
    b += sum_splits(partials + high, valid, SPLITS, stride)
    if gates_ptr is not None:
        gates, gated = gates_ptr + (row * HEADS + heads) * DIM, valid & is_query
        gate_a = tl.sigmoid(sum_splits(partials + DIM + low, gated, SPLITS, stride))
        gate_b = tl.sigmoid(sum_splits(partials + DIM + high, gated, SPLITS, stride))
        tl.store(gates + low, gate_a, mask=gated)
        tl.store(gates + high, gate_b, mask=gated)
    c, d = a, b
    if query_norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / DIM + EPSILON)
        c, d = a * scale * gain_a, b * scale * gain_b
        if NORM_VALUES:
            a, b = a * scale, b * scale
    a, b = tl.where(is_value, a, c * cos - d * sin), tl.where(is_value, b, d * cos + c * sin)
    targets = tl.where(is_value, values_ptr + cached - KV_HEADS * DIM, keys_ptr + cached)
    targets = tl.where(is_query, query_ptr + (row * HEADS + heads) * DIM, targets)
    tl.store(targets + low, a.to(query_ptr.dtype.element_ty), mask=valid)
    tl.store(targets + high, b.to(query_ptr.dtype.element_ty), mask=valid)
