"""The engine's linear layers: merged where they share an input, and prepacked on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rollwise.device import internals
from rollwise.device.accelerator import Accelerator

MERGED_NAMES = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)
PACKED_ROWS = 64  # more rows gain little, and oneDNN keeps a kernel in memory for each row count


class Projections:
    """Merges a model's QKV, gate-up and Gated DeltaNet input projections into one matmul each.

    The parameters keep their names, as views of the merged weights, so weights load as before.
    """

    def __init__(self, model: nn.Module, accelerator: Accelerator) -> None:
        fused: list[_Matmul] = []
        for module in list(model.modules()):
            fused += _fuse(module)
        self._packed: list[_Matmul] = []
        if accelerator.packs_weights:
            self._packed += fused
            for module in model.modules():
                if type(module) is nn.Linear:
                    self._packed.append(_Matmul(module.weight, module.bias))
                    module.forward = self._packed[-1]  # type: ignore[assignment]
        self.refresh()  # now, so that the KV cache is sized around the copies

    def refresh(self) -> None:
        """Pack the weights again. Call this whenever the parameters have changed."""
        for matmul in self._packed:
            matmul.pack()


class _Matmul:
    """A linear layer that may keep a copy of its weight in oneDNN's layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        self._packed: Tensor | None = None

    def pack(self) -> None:
        """Copy the weight into oneDNN's layout.

        Otherwise torch rearranges it in every call, which takes half of the time at 32 rows.
        """
        self._packed = internals.onednn_pack(self.weight)

    def __call__(self, hidden: Tensor) -> Tensor:
        if self._packed is None or hidden.shape[:-1].numel() > PACKED_ROWS:
            return linear(hidden, self.weight, self.bias)
        return internals.onednn_linear(hidden, self._packed, self.bias)


class _MergedLinear:
    """Linear layers with the same input, computed as one matmul."""

    def __init__(self, linears: list[nn.Linear]) -> None:
        self._sizes = [part.out_features for part in linears]
        bias = None if linears[0].bias is None else self._join([part.bias for part in linears])
        self.matmul = _Matmul(self._join([part.weight for part in linears]), bias)
        self._uncollected: dict[int, Tensor] = {}

    def take(self, index: int, hidden: Tensor) -> Tensor:
        """Return one layer's output. The first call computes all, and the others collect theirs."""
        if index not in self._uncollected:
            self._uncollected = dict(enumerate(self.matmul(hidden).split(self._sizes, -1)))
        return self._uncollected.pop(index)

    def _join(self, parameters: list[Tensor]) -> Tensor:
        merged = torch.cat([parameter.data for parameter in parameters])
        for parameter, view in zip(parameters, merged.split(self._sizes), strict=True):
            parameter.data = view
        return merged


class _Slice(nn.Module):
    """Stands in the model for one of the layers of a `_MergedLinear`."""

    def __init__(self, original: nn.Linear, merged_linear: _MergedLinear, index: int) -> None:
        super().__init__()
        self.weight, self.bias = original.weight, original.bias
        self.merged_linear, self._index = merged_linear, index

    def forward(self, hidden: Tensor) -> Tensor:
        return self.merged_linear.take(self._index, hidden)


def merged_weights(part: _Slice | nn.Linear) -> tuple[Tensor, Tensor | None]:
    """Return the weight and bias of the merged matmul that a projection belongs to, or its own."""
    if not isinstance(part, _Slice):
        return part.weight, part.bias
    return part.merged_linear.matmul.weight, part.merged_linear.matmul.bias


def _fuse(module: nn.Module) -> list[_Matmul]:
    matmuls = []
    for names in MERGED_NAMES:
        parts = [getattr(module, name, None) for name in names]
        linears = [part for part in parts if type(part) is nn.Linear]
        kinds = {(part.in_features, part.bias is None) for part in linears}
        if len(linears) == len(names) and len(kinds) == 1:
            merged_linear = _MergedLinear(linears)
            matmuls.append(merged_linear.matmul)
            for index, name in enumerate(names):
                setattr(module, name, _Slice(linears[index], merged_linear, index))
    return matmuls
