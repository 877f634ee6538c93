"""Loading only one rank's experts.

transformers maps most weights from their files, so a rank reads just the rows that it touches. But
it stacks a layer's experts into one tensor, which reads them all and copies them on every rank.
"""

import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

OwnRows = Callable[[int], slice]  # which of so many rows of a parameter belong to this rank


def load_own_experts(load: Callable[[], Any], own_rows: OwnRows) -> Any:
    """Return the model that `load` returns, with zeros in place of the other ranks' experts.

    Those zeros take no memory. If the experts are rearranged in any way other than stacking and
    joining them, the whole model is loaded.
    """
    with _PartialStacks(own_rows) as stacks:
        model = load()
    parameters = {_identity(parameter) for parameter in model.parameters()}
    if stacks.partial.keys() <= parameters:
        return model
    del model, stacks
    return load()


class _PartialStacks(TorchFunctionMode):
    """Has `stack` fill only the own rows of a stack of matrices, and `cat` keep it that way."""

    def __init__(self, own_rows: OwnRows) -> None:
        self._own_rows = own_rows
        self.partial: dict[object, Tensor] = {}  # those that have not gone into a `cat`

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.stack, torch.cat) and args and kwargs.keys() <= {"dim"}:
            tensors, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
            if func is torch.stack and dim == 0 and _are_alike_matrices(tensors):
                return self._stack(tensors)
            is_partial = all(_identity(tensor) in self.partial for tensor in tensors)
            if func is torch.cat and dim % 3 and is_partial:
                return self._cat(tensors, dim)
        return func(*args, **kwargs)

    def _stack(self, matrices: Sequence[Tensor]) -> Tensor:
        stacked = self._zeros([len(matrices), *matrices[0].shape], matrices[0].dtype)
        for expert in range(len(matrices))[self._own_rows(len(matrices))]:
            stacked[expert] = matrices[expert]
        return stacked

    def _cat(self, stacks: Sequence[Tensor], dim: int) -> Tensor:
        shape, rows = list(stacks[0].shape), self._own_rows(len(stacks[0]))
        shape[dim] = sum(stack.shape[dim] for stack in stacks)
        joined = self._zeros(shape, stacks[0].dtype)
        joined[rows] = torch.cat([stack[rows] for stack in stacks], dim)
        for stack in stacks:
            del self.partial[_identity(stack)]
        return joined

    def _zeros(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        # Unlike torch's zeros, a fresh mapping takes memory only where it is written to.
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
        zeros = torch.frombuffer(memory, dtype=dtype).view(shape)
        self.partial[_identity(zeros)] = zeros
        return zeros


def _are_alike_matrices(tensors: Sequence[Tensor]) -> bool:
    kinds = {(tensor.shape, tensor.dtype) for tensor in tensors}
    return len(kinds) == 1 and all(tensor.ndim == 2 and tensor.is_cpu for tensor in tensors)


def _identity(tensor: Tensor) -> object:
    """Return what two tensors have in common only if they are the same view of the same memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
