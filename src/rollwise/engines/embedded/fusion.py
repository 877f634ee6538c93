"""Running projections that share an input as one matrix product."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def fuse_projections(model: nn.Module) -> None:
    """The parameters keep their names, as views of the fused ones, so weights load as before."""
    for module in list(model.modules()):
        for names in SIBLINGS:
            parts = [getattr(module, name, None) for name in names]
            linears = [part for part in parts if type(part) is nn.Linear]
            kinds = {(part.in_features, part.bias is None) for part in linears}
            if len(linears) == len(names) and len(kinds) == 1:
                product = _Product(linears)
                for index, name in enumerate(names):
                    setattr(module, name, _Part(linears[index], product, index))


class _Product:
    """Whichever part is called first computes all; the others collect their share."""

    def __init__(self, linears: list[nn.Linear]) -> None:
        self._sizes = [part.out_features for part in linears]
        self._weight = self._join([part.weight for part in linears])
        self._bias = None if linears[0].bias is None else self._join([p.bias for p in linears])
        self._uncollected: dict[int, Tensor] = {}

    def take(self, index: int, hidden: Tensor) -> Tensor:
        if index not in self._uncollected:
            shares = linear(hidden, self._weight, self._bias).split(self._sizes, -1)
            self._uncollected = dict(enumerate(shares))
        return self._uncollected.pop(index)

    def _join(self, parameters: list[Tensor]) -> Tensor:
        joined = torch.cat([parameter.data for parameter in parameters])
        for parameter, view in zip(parameters, joined.split(self._sizes), strict=True):
            parameter.data = view
        return joined


class _Part(nn.Module):
    def __init__(self, original: nn.Linear, product: _Product, index: int) -> None:
        super().__init__()
        self.weight, self.bias = original.weight, original.bias
        self._product, self._index = product, index

    def forward(self, hidden: Tensor) -> Tensor:
        return self._product.take(self._index, hidden)
