"""Triton kernels for the mixture-of-experts block of a decode step.

An assignment is a row paired with one of its k experts. The one for the row's expert of a given
rank has the index `rank * rows + row`. So the assignments' outputs are partial sums, [k, rows,
width], like those of a split-K matmul.
"""

import triton
import triton.language as tl

from rollwise.kernels.fused_kernels import matmul_tile, sum_splits, weight_block
from rollwise.kernels.overlap import await_inputs


@triton.jit
def route(
    partials_ptr: tl.tensor,
    SPLITS: tl.constexpr,
    bias_ptr: tl.tensor,
    slots: tl.tensor,
    topk_ids_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    counts: tl.tensor,
    assignments_ptr: tl.tensor,
    out_ptr: tl.tensor,
    NORMALISE: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Pick a row's top K experts from the router's logits, and list its assignments under them."""
    row, rows, experts = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    slot = tl.load(slots + row)
    logits = sum_splits(
        partials_ptr + row * EXPERTS + experts, experts < EXPERTS, SPLITS, rows * EXPERTS
    )
    if bias_ptr is not None:
        logits += tl.load(bias_ptr + experts, mask=experts < EXPERTS, other=0.0)
    logits = logits.to(out_ptr.dtype.element_ty).to(tl.float32)  # as the learner rounds them
    logits = tl.where(experts < EXPERTS, logits, float("-inf"))
    odds = tl.exp(logits - tl.max(logits))

    ranks = tl.full([BLOCK], K, tl.int32)
    for rank in tl.static_range(K):
        best = tl.argmax(tl.where(ranks == K, logits, float("-inf")), 0)
        ranks = tl.where(experts == best, rank, ranks)
    picked, assignments = (ranks < K) & (experts < EXPERTS), ranks * rows + row
    topk_weights = odds / tl.sum(tl.where(picked, odds, 0.0) if NORMALISE else odds)
    tl.store(topk_ids_ptr + row * K + ranks, experts, mask=picked)
    tl.store(topk_weights_ptr + assignments, topk_weights, mask=picked)
    if slot > 0:  # the order within a list varies between runs, which changes no result
        indices = tl.atomic_add(counts + experts, 1, mask=picked, sem="relaxed")
        tl.store(assignments_ptr + experts * rows + indices, assignments, mask=picked)
    else:  # an idle row gets zeros, so that no expert's weights are read for it
        for part in range(K):
            for first in range(0, WIDTH, 512):
                columns = first + tl.arange(0, 512)
                tl.store(out_ptr + (part * rows + row) * WIDTH + columns, 0.0, columns < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    counts: tl.tensor,
    assignments_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    ACTIVATION: tl.constexpr,
    ASSIGNMENTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Multiply the inputs of one expert's assignments by that expert's weight.

    With an ACTIVATION this is the gate-up projection. Otherwise it is the down projection,
    scaled by the router's weights.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    expert = tl.program_id(1)
    columns, weight_rows = weight_block(width, ACTIVATION, COLUMNS)
    weight_rows += expert * width * (2 if GATED else 1)
    weights = weights_ptr + weight_rows * inner
    bias = None if bias_ptr is None else tl.load(bias_ptr + weight_rows)
    await_inputs(OVERLAP)
    count = tl.load(counts + expert)
    for first in range(0, count, ASSIGNMENTS):
        indices = first + tl.arange(0, ASSIGNMENTS)[:, None]
        assignments = tl.load(
            assignments_ptr + expert * rows + indices, mask=indices < count, other=0
        )
        inputs = x_ptr + (assignments % rows if GATED else assignments) * inner
        out = matmul_tile(inputs, indices < count, weights, bias, 0, inner, inner, ACTIVATION, STEP)
        if not GATED:
            out *= tl.load(topk_weights_ptr + assignments, mask=indices < count, other=0.0)
        inside = (indices < count) & (columns < width)
        tl.store(
            out_ptr + assignments * width + columns, out.to(out_ptr.dtype.element_ty), mask=inside
        )


@triton.jit
def gate_shared_expert(
    partials_ptr: tl.tensor,
    SPLITS: tl.constexpr,
    hidden_ptr: tl.tensor,
    gate_weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Scale a row's output of the shared expert, given as partial sums, by its sigmoid gate."""
    columns = tl.arange(0, BLOCK)
    offsets, valid = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    weight = tl.load(gate_weight_ptr + columns, mask=valid, other=0.0).to(tl.float32)
    await_inputs(OVERLAP)
    out = sum_splits(partials_ptr + offsets, valid, SPLITS, tl.num_programs(0) * WIDTH)
    out *= tl.sigmoid(tl.sum(weight * tl.load(hidden_ptr + offsets, mask=valid, other=0.0)))
    tl.store(out_ptr + offsets, out.to(out_ptr.dtype.element_ty), mask=valid)
