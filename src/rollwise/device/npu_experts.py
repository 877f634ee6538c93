"""torch's grouped matmul on Ascend, through which transformers runs a layer's experts.

torch_npu has no kernel for that operator, but has one of its own under another name.
"""

import functools
import importlib

import torch
from torch import Tensor

# Values of `npu_grouped_matmul`'s arguments.
_GROUPS_OF_ROWS, _GROUPS_OF_INNER_DIMENSION = 0, 2  # group_type
_CUMULATIVE = 0  # group_list_type
_ONE_OUTPUT = {_GROUPS_OF_ROWS: 2, _GROUPS_OF_INNER_DIMENSION: 3}  # split_item


@functools.cache
def register_grouped_mm() -> torch.library.Library:
    """Have `torch.nn.functional.grouped_mm`, and its backward pass, use Ascend's kernel.

    That lasts as long as the result does, which the cache keeps.
    """
    library = torch.library.Library("aten", "IMPL")
    library.impl("_grouped_mm", grouped_mm, "PrivateUse1", allow_override=True)
    return library


def grouped_mm(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiply each expert's part of `left` and `right`. `offs` is where each expert's tokens end.

    [tokens, in] by [experts, in, out] gives [tokens, out]. For the gradient of the weights,
    [in, tokens] by [tokens, out] gives [experts, in, out].
    """
    if left.ndim != 2 or offs is None or bias is not None:
        raise NotImplementedError("only the grouped matmuls of experts are available on an NPU")
    if right.ndim == 3:
        group_type, left = _GROUPS_OF_ROWS, left.contiguous()
    else:  # the kernel wants the tokens as the outer dimension of both in memory
        group_type = _GROUPS_OF_INNER_DIMENSION
        left, right = left.T.contiguous().T, right.contiguous()
    (output,) = importlib.import_module("torch_npu").npu_grouped_matmul(
        [left],
        [right],
        group_list=offs.long(),
        group_list_type=_CUMULATIVE,
        group_type=group_type,
        split_item=_ONE_OUTPUT[group_type],
    )
    return output.to(out_dtype or left.dtype)
