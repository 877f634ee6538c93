"""Attention over a pack on CUDA: the tile kernels as a differentiable operator."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor, nn
from torch.nn.functional import pad

from rollwise.device.accelerator import Accelerator
from rollwise.kernels import tile_kernels
from rollwise.model.attention import Scoring
from rollwise.model.gated_delta import DeltaPlan, gated_delta_over_pack
from rollwise.model.packing import Pack, Segment

TILE = 64
LOG2_E = math.log2(math.e)  # the kernels' scores are scaled by it


class Blocks(NamedTuple):
    """The launch settings of a kernel."""

    block: int  # tokens per program; it divides TILE
    step: int  # tokens per iteration of the program's loop
    warps: int
    stages: int


class Tuning(NamedTuple):
    """The launch settings of the forward kernel, and of the two for the gradients."""

    forward: Blocks
    grad_queries: Blocks
    grad_keys: Blocks


# Tuned on an H200 in bfloat16, by the widest head that each serves.
TUNED = {
    128: Tuning(Blocks(64, 64, 4, 3), Blocks(64, 64, 4, 2), Blocks(64, 64, 4, 2)),
    256: Tuning(Blocks(64, 32, 4, 2), Blocks(64, 32, 4, 1), Blocks(64, 32, 8, 2)),
    512: Tuning(Blocks(16, 32, 4, 2), Blocks(16, 32, 4, 2), Blocks(16, 32, 4, 2)),
}
# For float32, and for GPUs with less shared memory.
SMALL = Blocks(32, 32, 4, 1)
SMALLEST = Blocks(16, 16, 4, 1)  # for heads wider than 256
LARGE_SHARED_MEMORY = 160_000
# For each block of keys in the backward pass. With fewer, a prompt's run long after the others.
KEY_PROGRAMS = 8


class TileLayout:
    """Attention over a pack with Triton kernels, which work on tiles of TILE tokens."""

    def __init__(self, pack: Pack, accelerator: Accelerator, plan: DeltaPlan | None = None) -> None:
        """Upload the pack's tables. Only models with Gated DeltaNet layers need a `plan`."""
        self._tiles, self._places = (
            accelerator.varying(accelerator.upload(table))
            for table in (tile_table(pack), pack.places.astype(np.int32))
        )
        self._plan = plan

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: Scoring,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Return one layer's attention output; see `Layout.attend`."""
        value_dim = value.shape[2]
        if value_dim < key.shape[2]:  # as in latent attention; the kernels know only one width
            value = pad(value, (0, key.shape[2] - value_dim))
        tensors = (query.contiguous(), key.contiguous(), value.contiguous())
        settings = (scoring.scale, scoring.window, scoring.softcap)
        sinks = None if sinks is None else sinks.float() * LOG2_E
        output = _forward(*tensors, self._tiles, self._places, sinks, *settings)[0]
        return output if value_dim == key.shape[2] else output[..., :value_dim]

    def gated_delta(
        self, module: Any, mixed_qkv: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """Return one Gated DeltaNet layer's output, [tokens, value_heads, value_dim]."""
        assert self._plan is not None
        return gated_delta_over_pack(module, mixed_qkv, log_decay, beta, self._plan)


def tile_table(pack: Pack) -> np.ndarray:
    """Return the kernels' work, [tiles + 1, TILE_FIELDS]: a row per TILE tokens of a segment."""
    segments = np.array(pack.segments, np.int32).reshape(-1, len(Segment._fields))
    start, end, readers_end, _, range_start, range_end, range_head, range_count = segments.T
    # Leaves last: the others' gradients take longest, and must not be left to run alone at the end.
    order = np.argsort(readers_end == end, kind="stable")
    counts = (end - start + TILE - 1) // TILE
    first_tile = np.empty_like(counts)
    first_tile[order] = counts[order].cumsum() - counts[order]
    next_range = np.where(range_count > 1, first_tile[range_head], 0)
    fields = [start, start, end, range_start, range_end, readers_end, range_count, next_range]

    owners = order.repeat(counts[order])  # each tile's segment
    # The last row stays zero and does nothing; a table of one row would cause a recompilation.
    table = np.zeros((len(owners) + 1, len(fields)), np.int32)
    table[:-1] = np.stack(fields, axis=1)[owners]
    table[:-1, 0] += TILE * (np.arange(len(owners)) - first_tile[owners])
    return table


def kernel_constants(query: Tensor, key: Tensor, scoring: Scoring) -> dict[str, Any]:
    """Return the compile-time arguments that all attention kernels take."""
    _, heads, dim = query.shape
    return {
        "HEADS": heads,
        "KV_HEADS": key.shape[1],
        "DIM": dim,
        "WIDTH": max(16, triton.next_power_of_2(dim)),
        "SCALE": scoring.scale,
        "WINDOW": scoring.window,
        "SOFTCAP": scoring.softcap,
    }


def has_room_for_large_blocks(query: Tensor) -> bool:
    """Return whether the tuned block sizes fit in shared memory, for this head size and dtype."""
    return query.shape[-1] <= 128 and has_shared_memory(query, LARGE_SHARED_MEMORY)


def has_shared_memory(like: Tensor, size: int) -> bool:
    """Return whether the GPU of `like` has `size` bytes of shared memory per multiprocessor.

    Blocks are sized for 16-bit dtypes, so the answer for a wider dtype is always no.
    """
    if like.element_size() > 2:
        return False
    return torch.cuda.get_device_properties(like.device).shared_memory_per_multiprocessor >= size


def tuning_for(query: Tensor) -> Tuning:
    """Return the fastest launch settings that fit, for this head size, dtype and GPU."""
    dim = query.shape[-1]
    for widest, tuning in TUNED.items():
        if dim <= widest and has_shared_memory(query, LARGE_SHARED_MEMORY):
            return tuning
    blocks = SMALL if dim <= 256 else SMALLEST
    return Tuning(blocks, blocks, blocks)


def _launch(
    kernel: Any, blocks: Blocks, heads: int, tensors: tuple[Any, ...], scoring: Scoring, **more: Any
) -> None:
    query, key = tensors[:2]
    tiles = tensors[-2]
    block, step, warps, stages = blocks
    kernel[heads, len(tiles), TILE // block](
        *tensors,
        **kernel_constants(query, key, scoring),
        **more,
        BLOCK=block,
        STEP=step,
        num_warps=warps,
        num_stages=stages,
    )


def _outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Allocate the attention output, and the scores' log-sum-exp (LSE), [tokens, heads]."""
    return torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)


def _gradients(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """Allocate the three gradients, and FlashAttention's delta: each head's `out @ grad_out`."""
    delta = query.new_empty(query.shape[:2], dtype=torch.float32)
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), delta


@torch.library.custom_op("rollwise::tile_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tiles: Tensor,
    places: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    out, lse = _outputs(query)
    tensors = (query, key, value, out, lse, sinks, None, None, None, tiles, places)
    scoring = Scoring(scale, window, softcap)
    _launch(
        tile_kernels.over_keys,
        tuning_for(query).forward,
        query.shape[1],
        tensors,
        scoring,
        BACKWARD=False,
    )
    return out, lse


@torch.library.custom_op("rollwise::tile_attention_backward", mutates_args=())
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tiles: Tensor,
    places: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    scale: float,
    window: int,
    softcap: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_query, grad_key, grad_value, delta = _gradients(query, key, value)
    tuning = tuning_for(query)
    scoring = Scoring(scale, window, softcap)
    tensors: tuple[Tensor | None, ...]
    tensors = (query, key, value, out, lse, None, grad_out, grad_query, delta, tiles, places)
    _launch(
        tile_kernels.over_keys, tuning.grad_queries, query.shape[1], tensors, scoring, BACKWARD=True
    )
    tokens, kv_heads, dim = key.shape
    splits = _head_splits(query.shape[1], kv_heads)
    parts: tuple[Tensor, ...] = (grad_key, grad_value)
    if splits > 1:
        parts = key.new_empty(2, tokens, kv_heads, splits, dim).unbind()
    tensors = (query, key, value, lse, grad_out, delta, *parts, tiles, places)
    programs = kv_heads * splits
    _launch(tile_kernels.over_queries, tuning.grad_keys, programs, tensors, scoring, SPLITS=splits)
    if splits > 1:
        for part, total in zip(parts, (grad_key, grad_value), strict=True):
            torch.sum(part, 2, out=total)
    return grad_query, grad_key, grad_value, delta


def _head_splits(heads: int, kv_heads: int) -> int:
    """Return into how many equal parts to divide the query heads that share a KV head."""
    sharing, most = heads // kv_heads, max(1, KEY_PROGRAMS // kv_heads)
    return max(splits for splits in range(1, most + 1) if sharing % splits == 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output, inputs[5])
    ctx.settings = inputs[6:]


def _differentiate(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, lse, sinks = ctx.saved_tensors
    *gradients, delta = _backward(*tensors, lse, grad_out.contiguous(), *ctx.settings)
    # A sink is a score whose value is zero, so its gradient is just `-weight * delta`.
    grad_sinks = None if sinks is None else -((sinks - lse).exp2() * delta).sum(0) / LOG2_E
    return *gradients, None, None, grad_sinks, None, None, None


_forward.register_fake(_outputs)
_backward.register_fake(_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)
