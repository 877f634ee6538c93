"""The matmuls of a fused decode step, which leave their results as split-K partial sums."""

import math

import torch
import triton
from torch import Tensor
from torch.nn.functional import linear

from rollwise.kernels import fused_kernels
from rollwise.kernels.fused_kernels import TILE_COLUMNS, TILE_ROWS, tile_for
from rollwise.kernels.overlap import launch_options
from rollwise.model.tile_attention import has_shared_memory

# Tuned on an H200. With more work, or on a GPU with less shared memory, cuBLAS does the matmuls.
SHARED_MEMORY = 200_000  # bytes
PROGRAMS = 132  # one for each multiprocessor
MAX_SPLITS = 8  # of a split-K matmul
MAX_ROWS = 256
MAX_WEIGHTS = 5_000_000  # for a larger weight matrix, MAX_ROWS is halved
GATE_BLOCK = 1024


def fits_our_tiles(x: Tensor) -> bool:
    """Return whether the GPU has the shared memory that our matmuls need for this dtype."""
    return has_shared_memory(x, SHARED_MEMORY)


def matmul(x: Tensor, weight: Tensor, activation: str | None = None) -> Tensor:
    """Return `linear(x, weight)` as split-K partial sums, [splits, rows, width]."""
    if not _suits_our_matmul(x, weight):
        return linear(x, weight)[None]
    rows, inner = x.shape
    column_tiles, row_tiles = _tiles(x, weight)
    height, step = tile_for(rows, x)
    wanted = 1 if activation else min(MAX_SPLITS, max(1, PROGRAMS // (column_tiles * row_tiles)))
    span = triton.cdiv(triton.cdiv(inner, step), wanted) * step
    splits = triton.cdiv(inner, span)
    width = len(weight) // 2 if activation else len(weight)
    out = x.new_empty((splits, rows, width), dtype=x.dtype if splits == 1 else torch.float32)
    # Pipeline stages. A program with `alone` stages takes over half of the shared memory, so it has
    # a multiprocessor to itself. Two programs with `paired` stages can share one.
    alone, paired = {16: (6, 5), 32: (5, 4), 64: (4, 3)}[height]
    fused_kernels.matmul[column_tiles, splits, row_tiles](
        x,
        weight,
        out,
        rows,
        width,
        inner,
        span,
        activation,
        height,
        TILE_COLUMNS,
        step,
        num_stages=paired if PROGRAMS < column_tiles <= 2 * PROGRAMS else alone,
        **launch_options(x),
    )
    return out


def gated_matmul(x: Tensor, weight: Tensor, activation: str) -> Tensor:
    """Return `activation(gate) * up`, where gate and up are the halves of `linear(x, weight)`."""
    if _suits_our_matmul(x, weight):
        return matmul(x, weight, activation)[0]
    gates, ups = linear(x, weight).chunk(2, 1)
    return activate_and_mul(gates[None], ups, activation)


def activate_and_mul(gates: Tensor, ups: Tensor, activation: str) -> Tensor:
    """Return `activation(gates.sum(0)) * ups`, [rows, width]. Both may be slices of columns."""
    rows, width = ups.shape
    out = ups.new_empty(rows, width)
    fused_kernels.activate_and_mul[rows, triton.cdiv(width, GATE_BLOCK)](
        gates,
        len(gates),
        gates.stride(1),
        ups,
        ups.stride(0),
        out,
        activation,
        width,
        min(GATE_BLOCK, triton.next_power_of_2(width)),
        **launch_options(out),
    )
    return out


def _tiles(x: Tensor, weight: Tensor) -> tuple[int, int]:
    return triton.cdiv(len(weight), TILE_COLUMNS), triton.cdiv(len(x), TILE_ROWS)


def _suits_our_matmul(x: Tensor, weight: Tensor) -> bool:
    most = MAX_ROWS if weight.numel() <= MAX_WEIGHTS else MAX_ROWS // 2
    in_one_wave = len(x) <= most and math.prod(_tiles(x, weight)) <= PROGRAMS
    return (len(x) <= TILE_ROWS or in_one_wave) and fits_our_tiles(x)
