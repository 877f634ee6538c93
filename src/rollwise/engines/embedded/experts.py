"""A decode step's mixture of experts on CUDA. Only chosen experts are read, once each."""

from typing import Any

import torch
import triton
from torch import Tensor

from rollwise.kernels import expert_kernels
from rollwise.kernels.fused_kernels import TILE_COLUMNS, TILE_ROWS, tile_for
from rollwise.kernels.overlap import launch_options

WARP = 32
MAX_MEAN_ASSIGNMENTS = 128  # per expert; with more, tiles this small would limit the speed


def router_of(block: Any) -> Any:
    """Return the module whose `weight`, [experts, width], gives a block's router logits."""
    return block.router if hasattr(block, "router") else block.gate


def lay_out_experts(block: Any) -> None:
    """Store the experts' weights as [experts, outputs, inputs], which is how the kernels read them.

    The parameters of gpt-oss, which are transposed, keep their shapes and values.
    """
    if _is_gpt_oss(block):
        for weight in (block.experts.gate_up_proj, block.experts.down_proj):
            weight.data = weight.data.mT.contiguous().mT


def suits_our_experts(block: Any, rows: int) -> bool:
    """Return whether `mix_experts` should run this block for a batch of `rows`.

    A block with further parts, beyond a gated shared expert, runs its own code.
    """
    parts = dict(block.named_children()).keys() - {"gate", "router", "experts"}
    known = not parts or parts == {"shared_expert", "shared_expert_gate"}
    return known and _mean_assignments(block, rows) <= MAX_MEAN_ASSIGNMENTS


def mix_experts(
    block: Any,
    hidden: Tensor,
    logits: Tensor,
    slots: Tensor,
    counts: Tensor,
    shared: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the block's output as partial sums, [k, rows, width], and the experts, [rows, k].

    `hidden` is [rows, width]. `logits` holds the router's split-K partial sums, [splits, rows,
    experts]. Rows with no positive slot are idle. `counts`, [experts], must be zero. `shared` holds
    the partial sums of a shared expert's output, which is gated and becomes one more partial sum.
    """
    router, activation = router_of(block), "silu"
    gate_up, down = block.experts.gate_up_proj, block.experts.down_proj
    gate_up_bias = down_bias = None
    if _is_gpt_oss(block):
        gate_up, down, activation = gate_up.mT, down.mT, "clamped"
        gate_up_bias, down_bias = block.experts.gate_up_proj_bias, block.experts.down_proj_bias
    experts, width, inner = down.shape
    rows = len(hidden)
    k = router.top_k
    topk_ids = counts.new_empty(rows, k)
    assignments = counts.new_empty(experts, rows)
    topk_weights = hidden.new_empty(k, rows, dtype=torch.float32)
    activations = hidden.new_empty(k, rows, inner)
    out = hidden.new_empty(k if shared is None else k + 1, rows, width)
    normalises = getattr(router, "norm_topk_prob", True)  # those without the setting always do
    expert_kernels.route[(rows,)](
        logits,
        len(logits),
        getattr(router, "bias", None),
        slots,
        topk_ids,
        topk_weights,
        counts,
        assignments,
        out,
        NORMALISE=normalises,
        WIDTH=width,
        EXPERTS=experts,
        K=k,
        BLOCK=max(WARP, triton.next_power_of_2(experts)),
        num_warps=1,
        **launch_options(out),
    )
    height, step = tile_for(2 * _mean_assignments(block, rows), hidden)
    for x, weights, bias, target in (
        (hidden, gate_up, gate_up_bias, activations),
        (activations, down, down_bias, out),
    ):
        expert_kernels.matmul[triton.cdiv(weights.shape[1], TILE_COLUMNS), experts](
            x,
            weights,
            bias,
            target,
            topk_weights,
            counts,
            assignments,
            rows,
            target.shape[-1],
            x.shape[-1],
            ACTIVATION=activation if weights is gate_up else None,
            ASSIGNMENTS=height,
            COLUMNS=TILE_COLUMNS,
            STEP=step,
            num_stages=3 if height == TILE_ROWS else 4,  # two programs share a multiprocessor
            **launch_options(out),
        )
    if shared is not None:
        expert_kernels.gate_shared_expert[(rows,)](
            shared,
            len(shared),
            hidden,
            block.shared_expert_gate.weight,
            out[k],
            WIDTH=width,
            BLOCK=triton.next_power_of_2(width),
            num_warps=8,
            **launch_options(out),
        )
    return out, topk_ids


def _mean_assignments(block: Any, rows: int) -> int:
    """Return the mean number of rows that are assigned to an expert, rounded up."""
    router = router_of(block)
    return triton.cdiv(rows * router.top_k, len(router.weight))


def _is_gpt_oss(block: Any) -> bool:
    return type(block).__name__ == "GptOssMLP"
