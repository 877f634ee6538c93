"""A decode step of a Gated DeltaNet layer on CUDA, which updates the rows' state slots in place."""

from typing import Any

import torch
import triton
from torch import Tensor

from rollwise.engines.embedded.batch import Batch
from rollwise.kernels import delta_step_kernels
from rollwise.kernels.overlap import launch_options
from rollwise.model.gated_delta import NORM_EPSILON

WARPS = 4  # with more, each thread would repeat the convolution for all its rows of the state


def delta_step(
    module: Any, mixed_qkv: Tensor, log_decay: Tensor, beta: Tensor, batch: Batch[Tensor]
) -> Tensor:
    """Advance each row's state by one token. Return the output, [rows, value_heads, value_dim]."""
    inputs = (mixed_qkv.contiguous(), log_decay.contiguous(), beta.contiguous())
    return _step(*inputs, *_slots_and_rows(module, batch))


def fused_delta_step(module: Any, partials: Tensor, batch: Batch[Tensor]) -> Tensor:
    """Do all that lies between a layer's input projections and its output projection.

    `partials` holds the partial sums of the merged projections qkv, z, b and a, [splits, rows,
    width]. The result is [rows, value_heads, value_dim].
    """
    gating = (None, None, module.A_log, module.dt_bias, module.norm.weight)
    return _launch(partials, gating, module.norm.variance_epsilon, *_slots_and_rows(module, batch))


def _slots_and_rows(
    module: Any, batch: Batch[Tensor]
) -> tuple[Tensor, Tensor, Tensor, Tensor, list[Tensor]]:
    rows = [batch.state_slots, batch.remaining, batch.lengths, batch.trunk_lengths]
    slots = (module.conv_inputs, module.recurrent_states, module.pending_updates)
    return module.conv1d.weight, *slots, rows


def _launch(
    partials: Tensor,
    gating: tuple[Tensor | None, ...],
    rms_epsilon: float,
    conv_weight: Tensor,
    conv_inputs: Tensor,
    states: Tensor,
    pending: Tensor,
    row_fields: list[Tensor],
) -> Tensor:
    _, heads, key_dim, value_dim = states.shape
    _, taps, channels = conv_inputs.shape
    splits, rows, _ = partials.shape
    out = conv_inputs.new_empty(rows, heads, value_dim)
    delta_step_kernels.step[heads, rows](
        partials,
        splits,
        *gating,
        conv_weight,
        conv_inputs,
        states,
        pending,
        *row_fields,
        out,
        L2_EPSILON=NORM_EPSILON,
        RMS_EPSILON=rms_epsilon,
        KEY_HEADS=(channels - heads * value_dim) // (2 * key_dim),
        HEADS=heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        TAPS=taps,
        PERIOD=pending.shape[2] + 1,
        KEY_BLOCK=triton.next_power_of_2(key_dim),
        VALUE_BLOCK=triton.next_power_of_2(value_dim),
        num_warps=WARPS,
        **launch_options(out),
    )
    return out


@torch.library.custom_op("rollwise::delta_step", mutates_args=("conv_inputs", "states", "pending"))
def _step(
    mixed_qkv: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    conv_weight: Tensor,
    conv_inputs: Tensor,
    states: Tensor,
    pending: Tensor,
    row_fields: list[Tensor],
) -> Tensor:
    gating = (log_decay, beta, None, None, None)
    slots = (conv_inputs, states, pending)
    return _launch(mixed_qkv[None], gating, 0.0, conv_weight, *slots, row_fields)


@_step.register_fake
def _output(mixed_qkv: Tensor, *others: Any) -> Tensor:
    *_, conv_inputs, states, _, _ = others
    return conv_inputs.new_empty(mixed_qkv.shape[0], states.shape[1], states.shape[3])
