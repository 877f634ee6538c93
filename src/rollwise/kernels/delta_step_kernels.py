"""A Triton kernel that advances Gated DeltaNet states by one token, in place.

A program holds one head's whole state in registers. It reads that at every step, but writes it back
only at every PERIOD-th position. In between it stores just the step's rank-one update.
"""

import triton
import triton.language as tl

from rollwise.kernels.fused_kernels import sum_splits
from rollwise.kernels.overlap import await_inputs, prefetch


@triton.jit
def _conv_history(
    ring: tl.tensor,
    weight_ptr: tl.tensor,
    channels: tl.tensor,
    valid: tl.tensor,
    position: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the earlier tokens' part of the convolution, and the weight of the new token."""
    weights = weight_ptr + channels * TAPS
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(TAPS - 1):
        entry = (position + 1 + tap) % TAPS
        earlier = tl.load(ring + entry * CHANNELS + channels, mask=valid, other=0.0)
        total += earlier.to(tl.float32) * tl.load(weights + tap, mask=valid, other=0.0)
    return total, tl.load(weights + TAPS - 1, mask=valid, other=0.0)


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def step(
    partials_ptr: tl.tensor,
    SPLITS: tl.constexpr,
    log_decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    conv_weight_ptr: tl.tensor,
    conv_inputs_ptr: tl.tensor,
    states_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    state_slots: tl.tensor,
    remaining: tl.tensor,
    lengths: tl.tensor,
    trunk_lengths: tl.tensor,
    out_ptr: tl.tensor,
    L2_EPSILON: tl.constexpr,
    RMS_EPSILON: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    PERIOD: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Apply the convolution and the delta rule to one value head of one row.

    Without `norm_ptr`, a row of the partial sums is the convolution's input, and the decay and beta
    are given. With it, the row goes on with the projections z, b and a, from which this computes
    the decay and beta, and the output goes through the gated norm.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS if norm_ptr is None else CHANNELS + HEADS * (VALUE_DIM + 2)
    head, row = tl.program_id(0), tl.program_id(1)
    keys, values = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    outputs = out_ptr + (row * HEADS + head) * VALUE_DIM + values
    slot, running = tl.load(state_slots + row), tl.load(remaining + row) > 0
    position = (tl.load(trunk_lengths + row) + tl.load(lengths + row) - 1).to(tl.int32)
    if not running:  # an idle row's slot is neither read nor written
        await_inputs(OVERLAP)
        tl.store(outputs, 0.0, mask=is_value)
        return

    # No earlier kernel of the step writes the slot, so it is read while they still run.
    cells = states_ptr + (slot * HEADS + head) * KEY_DIM * VALUE_DIM
    cells += keys[:, None] * VALUE_DIM + values[None, :]
    is_cell = is_key[:, None] & is_value[None, :]
    UPDATE: tl.constexpr = KEY_DIM + VALUE_DIM + 1  # a key, what it writes, and a log decay
    pending, phase = pending_ptr + (slot * HEADS + head) * (PERIOD - 1) * UPDATE, position % PERIOD
    if OVERLAP:
        entries = tl.arange(0, PERIOD)
        prefetch(pending + entries * UPDATE, tl.where(entries < phase, UPDATE, 0), 2 * KEY_BLOCK)
    state = tl.load(cells, mask=is_cell, other=0.0)
    for entry in range(phase):
        update = pending + entry * UPDATE
        old_key = tl.load(update + keys, mask=is_key, other=0.0)
        old_value = tl.load(update + KEY_DIM + values, mask=is_value, other=0.0)
        state *= tl.exp(tl.load(update + KEY_DIM + VALUE_DIM))
        state += old_key[:, None] * old_value[None, :]
    ring = conv_inputs_ptr + slot * TAPS * CHANNELS
    q_at = head // (HEADS // KEY_HEADS) * KEY_DIM + keys
    k_at = q_at + KEY_HEADS * KEY_DIM
    v_at = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + values
    q, q_weight = _conv_history(ring, conv_weight_ptr, q_at, is_key, position, CHANNELS, TAPS)
    k, k_weight = _conv_history(ring, conv_weight_ptr, k_at, is_key, position, CHANNELS, TAPS)
    v, v_weight = _conv_history(ring, conv_weight_ptr, v_at, is_value, position, CHANNELS, TAPS)
    if norm_ptr is not None:
        gain = tl.load(norm_ptr + values, mask=is_value, other=0.0)
        rate = tl.exp(tl.load(a_log_ptr + head).to(tl.float32))
        dt_bias = tl.load(dt_bias_ptr + head)
    await_inputs(OVERLAP)

    partials, stride = partials_ptr + row * WIDTH, tl.num_programs(1) * WIDTH
    dtype = conv_inputs_ptr.dtype.element_ty
    new_q = sum_splits(partials + q_at, is_key, SPLITS, stride).to(dtype)
    new_k = sum_splits(partials + k_at, is_key, SPLITS, stride).to(dtype)
    new_v = sum_splits(partials + v_at, is_value, SPLITS, stride).to(dtype)
    if norm_ptr is None:
        log_decay = tl.load(log_decay_ptr + row * HEADS + head).to(tl.float32)
        beta = tl.load(beta_ptr + row * HEADS + head).to(tl.float32)
    else:
        gate = sum_splits(partials + CHANNELS + head * VALUE_DIM + values, is_value, SPLITS, stride)
        b_at = CHANNELS + HEADS * VALUE_DIM + head
        beta = tl.sigmoid(sum_splits(partials + b_at, running, SPLITS, stride))
        dt = sum_splits(partials + b_at + HEADS, running, SPLITS, stride) + dt_bias
        log_decay = -rate * (tl.maximum(dt, 0.0) + tl.log(1 + tl.exp(-tl.abs(dt))))  # softplus
    # Value heads that share a key head store the same numbers, in an entry that none of them reads.
    newest = ring + position % TAPS * CHANNELS
    tl.store(newest + q_at, new_q, mask=is_key)
    tl.store(newest + k_at, new_k, mask=is_key)
    tl.store(newest + v_at, new_v, mask=is_value)

    q = _silu(q + new_q.to(tl.float32) * q_weight)
    k = _silu(k + new_k.to(tl.float32) * k_weight)
    v = _silu(v + new_v.to(tl.float32) * v_weight)
    q *= tl.rsqrt((tl.sum(q * q) + L2_EPSILON) * KEY_DIM)
    k *= tl.rsqrt(tl.sum(k * k) + L2_EPSILON)
    state *= tl.exp(log_decay)
    written = beta * (v - tl.sum(state * k[:, None], 0))
    state += k[:, None] * written[None, :]
    if phase == PERIOD - 1:
        tl.store(cells, state, mask=is_cell)
    else:
        newest_update = pending + phase * UPDATE
        tl.store(newest_update + keys, k, mask=is_key)
        tl.store(newest_update + KEY_DIM + values, written, mask=is_value)
        tl.store(newest_update + KEY_DIM + VALUE_DIM, log_decay)
    out = tl.sum(state * q[:, None], 0)
    if norm_ptr is not None:
        out *= tl.rsqrt(tl.sum(out * out) / VALUE_DIM + RMS_EPSILON) * gain * _silu(gate)
    tl.store(outputs, out.to(out_ptr.dtype.element_ty), mask=is_value)
