"""Rounding weights to the compute precision without bias.

Pretrained weights lie exactly on bfloat16's grid. Rounded to nearest, one would not move until its
updates added up to half a grid step, which takes some 60 steps at a rate of 1e-6. So weights are
rounded stochastically, with a fixed dither: a weight that has moved a share p of the way to its
neighbour is rounded to that neighbour with probability p. A weight on the grid stays as it is.
"""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwise.device import internals
from rollwise.model.own_experts import OwnRows

CHUNK = 2**26  # weights that are rounded at a time, each with 5 bytes of scratch memory


def round_weight(name: str, weight: Tensor, dtype: torch.dtype, first: int = 0) -> Tensor:
    """Return `weight` in `dtype`. It is not copied if it has that precision already.

    The dither follows from `name` and each element's index alone. If `weight` is a slice of the
    parameter along its first dimension, `first` is where that slice starts.
    """
    if dtype != torch.bfloat16 or weight.dtype == dtype or not weight.numel():
        return weight.to(dtype)
    matrix = weight.detach().reshape(-1, _columns(weight))
    row_noise, column_noise = _dither(name, weight, first)
    rounded = torch.empty_like(matrix, dtype=dtype, memory_format=torch.contiguous_format)
    rows_at_once = max(1, CHUNK // matrix.shape[1])
    for start in range(0, len(matrix), rows_at_once):
        rows = slice(start, start + rows_at_once)
        _round(matrix[rows].float(), row_noise[rows], column_noise, rounded[rows])
    return rounded.view(weight.shape)


def round_into(targets: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    """Set each target to `round_weight` of the weight of that name.

    Small weights of one shape are rounded together, or launching the kernels would take the time.
    """
    by_shape: dict[torch.Size, list[str]] = defaultdict(list)
    most = CHUNK // 2  # a stack is one more copy
    for name, target in targets.items():
        if target.dtype == torch.bfloat16 and 0 < target.numel() <= most:
            by_shape[target.shape].append(name)
        else:
            target.copy_(round_weight(name, weights[name], target.dtype))
    for shape, names in by_shape.items():
        at_once = most // shape.numel()
        for start in range(0, len(names), at_once):
            some = names[start : start + at_once]
            stack = torch.stack([weights[name] for name in some]).float()
            dithers = zip(*(_dither(name, weights[name]) for name in some), strict=True)
            row_noise, column_noise = map(torch.stack, dithers)
            matrices = stack.view(len(some), -1, column_noise.shape[1])
            rounded = torch.empty_like(matrices, dtype=torch.bfloat16)
            _round(matrices, row_noise, column_noise, rounded)
            internals.copy_all([targets[name] for name in some], list(rounded.view_as(stack)))


def _columns(weight: Tensor) -> int:
    return weight.shape[-1] if weight.ndim > 1 else 1


def _dither(name: str, weight: Tensor, first: int = 0) -> tuple[Tensor, Tensor]:
    """Return a random number for each row and each column of the weight, seen as a matrix.

    Together they give pairwise independent ones for all elements.
    """
    columns, first_row = _columns(weight), first * math.prod(weight.shape[1:-1])
    row_noise = _noise(f"{name} rows", first_row, weight.numel() // columns, weight.device)
    return row_noise, _noise(f"{name} columns", 0, columns, weight.device)


def _round(values: Tensor, row_noise: Tensor, column_noise: Tensor, out: Tensor) -> None:
    """Round float32 `values`, [..., rows, columns], into the bfloat16 `out`."""
    bits = row_noise[..., None] ^ column_noise[..., None, :]
    bits += values.view(torch.int32)
    out.copy_(bits.view(out.dtype)[..., 1::2])  # bfloat16 is the upper half of a float32
    out.masked_fill_(values.isnan(), math.nan)  # whose bits can overflow into a zero


def compute_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return each parameter's precision: `dtype`, or float32 where the model insists on it."""
    sensitive = internals.float32_modules(model)
    return {
        name: torch.float32 if any(part in name for part in sensitive) else dtype
        for name, _ in model.named_parameters()
    }


def cast_parameters(model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """Round the parameters, but no buffer, to `dtype`. Return their old values by name."""
    originals = {}
    for name, precision in compute_dtypes(model, dtype).items():
        parameter = model.get_parameter(name)
        originals[name] = parameter.data
        parameter.data = round_weight(name, parameter.data, precision)
    return originals


def load_rounded(
    files: Any, device: torch.device, dtype: torch.dtype, own_rows: OwnRows | None = None
) -> Any:
    """Load a model that will not be trained, rounded just as the learner would round it.

    `own_rows` is as in `ModelFiles.load_model`.
    """
    precision = dtype if dtype == torch.float32 else "auto"
    model = files.load_model(torch.device("cpu"), precision, own_rows)
    cast_parameters(model, dtype)
    return model.to(device).requires_grad_(False)


@functools.lru_cache(maxsize=8192)
def _noise(seed: str, first: int, count: int, device: torch.device) -> Tensor:
    """Return `count` random integers below 65,536, from place `first` of the seed's stream."""
    stream = hashlib.shake_128(seed.encode()).digest(2 * (first + count))
    return torch.from_numpy(np.frombuffer(stream, "<u2")[first:].astype(np.int32)).to(device)
