"""The learner's weights as an engine or a saved model needs them."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rollwise.learner.sharding import whole
from rollwise.model.lora import Adapters


class Weights(Mapping[str, Tensor]):
    """Whole, merged and in the compute precision, with tied ones named once.

    Each is made when it is read, so all ranks must read the same ones in the same order.
    """

    def __init__(
        self, model: Any, dtypes: dict[str, torch.dtype], adapters: Adapters | None
    ) -> None:
        self._parameters = adapters.originals() if adapters else dict(model.named_parameters())
        self._dtypes, self._adapters = dtypes, adapters

    def __getitem__(self, name: str) -> Tensor:
        def read(parameter: Tensor) -> Tensor:
            return whole(parameter.detach().to(self._dtypes[name]))

        weight = read(self._parameters[name])
        return self._adapters.merged(name, weight, read) if self._adapters else weight

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    @property
    def nbytes(self) -> int:
        return sum(p.numel() * self._dtypes[name].itemsize for name, p in self._parameters.items())
