"""Compiling and checkpointing a model's decoder layers, from outside the model."""

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rollwise.accelerator import Accelerator


class LayerRunner:
    """Stands in for a layer's `forward`. All layers of a kind share one compilation."""

    def __init__(self, layer: nn.Module, accelerator: Accelerator) -> None:
        self._layer, self._accelerator = layer, accelerator
        self.recompute = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._accelerator.compiles:
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, torch.Tensor) and leaf.ndim > 1:
                    self._accelerator.varying(leaf, 1)  # [1, tokens, ...]
        run = self._accelerator.compile(_forward)
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(
                lambda *inputs: run(self._layer, inputs, kwargs), *args, use_reentrant=False
            )
        return run(self._layer, args, kwargs)


def install_runners(model: nn.Module, accelerator: Accelerator) -> list[LayerRunner]:
    layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = LayerRunner(layer, accelerator)
    return [layer.forward for layer in layers]


def _forward(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)
