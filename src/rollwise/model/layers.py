"""Compilation, activation checkpointing and upcasting of decoder layers, applied from outside."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rollwise.device import internals
from rollwise.device.accelerator import Accelerator


class LayerRunner:
    """A replacement for a decoder layer's `forward` that compiles and checkpoints it.

    All layers of a kind share one compilation. `recompute` turns activation checkpointing on.
    """

    def __init__(self, layer: nn.Module, accelerator: Accelerator) -> None:
        self._layer, self._accelerator = layer, accelerator
        self.recompute = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._accelerator.compiles:
            for leaf in internals.tree_leaves((args, kwargs)):
                if isinstance(leaf, torch.Tensor) and leaf.ndim > 1:
                    self._accelerator.varying(leaf, 1)  # [1, tokens, ...]
        run = self._accelerator.compile(_forward)
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(
                lambda *inputs: run(self._layer, inputs, kwargs), *args, use_reentrant=False
            )
        return run(self._layer, args, kwargs)


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    """Return the model's decoder layers, in order."""
    layers: list[nn.Module] = [
        module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    if layers:
        return layers
    # A model with remote code may only name the class of its layers.
    class_names = internals.layer_class_names(model)
    return [module for module in model.modules() if type(module).__name__ in class_names]


@contextlib.contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Run a model of any precision in float32, with only one layer held that way at a time."""
    stored = {parameter: parameter.data for parameter in model.parameters()}

    def widen(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter].float()

    def narrow(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter]

    layers = decoder_layers(model)
    with contextlib.ExitStack() as stack:
        stack.callback(narrow, stored)
        widen(stored.keys() - {parameter for layer in layers for parameter in layer.parameters()})
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda m, _: widen(m.parameters())))
            stack.enter_context(layer.register_forward_hook(lambda m, *_: narrow(m.parameters())))
        yield


@contextlib.contextmanager
def with_borrowed_weights(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Run a model that is on the host in float32 on `device`, as a probe of its code.

    Layers of one kind all use the weights of the first, so that few of a large model's are read.
    """
    stored = {tensor: tensor.data for tensor in (*model.parameters(), *model.buffers())}
    lenders: dict[object, nn.Parameter] = {}
    lender_of = {}
    for layer in decoder_layers(model):
        for name, parameter in layer.named_parameters():
            lender_of[parameter] = lenders.setdefault((name, parameter.shape), parameter)
    try:
        for buffer in model.buffers():
            buffer.data = buffer.data.to(device)
        for parameter in model.parameters():  # a lender comes before its borrowers
            parameter.data = lender_of.get(parameter, parameter).data.to(device).float()
        yield
    finally:
        for tensor, data in stored.items():
            tensor.data = data


def install_runners(model: nn.Module, accelerator: Accelerator) -> list[LayerRunner]:
    """Replace each decoder layer's `forward` with a `LayerRunner`, and return the runners."""
    layers = decoder_layers(model)
    runners = [LayerRunner(layer, accelerator) for layer in layers]
    for layer, runner in zip(layers, runners, strict=True):
        layer.forward = runner
    return runners


def _forward(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)
