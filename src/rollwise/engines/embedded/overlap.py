"""Letting a kernel start while those before it still run, which Hopper and later GPUs can do.

A decode step is hundreds of kernels of a few microseconds each. Started early, a kernel has its
weights or keys on their way to the L2 cache by the time that its input exists. Until it calls
`await_inputs` it must write nothing, and read only what no kernel of the step writes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

ENABLED, MODE, KIND = True, 0, 0


def launch_options(like: Tensor) -> dict[str, Any]:
    able = ENABLED and like.is_cuda and torch.cuda.get_device_capability(like.device) >= (9, 0)
    return {"OVERLAP": (1 + MODE + 2 * KIND) if able else 0, "launch_pdl": able}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr, BIG: tl.constexpr = False) -> None:
    if OVERLAP:
        if BIG and (OVERLAP - 1) % 2 == 1:
            gdc_wait()
            gdc_launch_dependents()
        else:
            gdc_launch_dependents()
            gdc_wait()


@triton.jit
def prefetch(starts: tl.tensor, counts: tl.tensor, MOST: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    """Runs of memory that begin and end on multiples of 16 bytes."""
    if OVERLAP and MOST > 0:
        BYTES: tl.constexpr = starts.dtype.element_ty.primitive_bitwidth // 8
        KIND: tl.constexpr = (OVERLAP - 1) // 2
        if KIND == 0:
            tl.inline_asm_elementwise(
                "{ .reg .pred p; setp.gt.s32 p, $2, 0; "
                "@p cp.async.bulk.prefetch.L2.global [$1], $2; }",
                "=r,l,r",
                [starts, tl.minimum(counts, MOST).to(tl.int32) * BYTES],
                dtype=tl.int32,
                is_pure=False,
                pack=1,
            )
        else:
            LINE: tl.constexpr = 128 // KIND // BYTES
            offsets = tl.arange(0, (MOST + LINE - 1) // LINE)[None, :] * LINE
            tl.inline_asm_elementwise(
                "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p prefetch.global.L2 [$1]; }",
                "=r,l,r",
                [starts[:, None] + offsets, counts[:, None].to(tl.int32) - offsets],
                dtype=tl.int32,
                is_pure=False,
                pack=1,
            )
