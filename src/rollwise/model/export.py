"""Weights under the names, and in the layouts, of the checkpoint that they came from."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion


class CheckpointNames:
    """transformers renames some weights and fuses experts as it loads them. This undoes that."""

    def __init__(self, model: Any) -> None:
        self._model = model
        saved = model.state_dict().keys()
        # vLLM holds some of these, such as a router's bias, as parameters.
        self._buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
        self._only_renamed: dict[str, str] = {}

    def __call__(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Converts one layer at a time, since that may take a copy."""
        everything = [*weights.items(), *self._buffers.items()]
        for _, layer in itertools.groupby(everything, key=lambda item: _layer_of(item[0])):
            yield from self._convert(dict(layer))

    def _convert(self, layer: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        known = {name: self._only_renamed[name] for name in layer if name in self._only_renamed}
        yield from ((new, layer.pop(name)) for name, new in known.items())
        names = {id(tensor): name for name, tensor in layer.items()}
        for new, tensor in (revert_weight_conversion(self._model, layer) if layer else {}).items():
            if id(tensor) in names:
                self._only_renamed[names[id(tensor)]] = new
            yield new, tensor.detach()


def _layer_of(name: str) -> str:
    return re.split(r"(?<=\d)\.", name, maxsplit=1)[0]
