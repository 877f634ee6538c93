"""One rank's device memory, computed from a model's config before any weight is loaded."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from rollwise.config import Config, LoraConfig
from rollwise.model.layers import decoder_layers

STAGING_BYTES = 2**30  # the weight sync's bucket, unless one tensor is larger
CHUNK_ROWS = 1024
# A layer's activations with their gradients, as a multiple of its matmuls' inputs and outputs.
WITH_GRADIENTS = 1.5
UNCOMPILED = 1.5  # norms and activation functions then keep their intermediate results too


@dataclass(frozen=True)
class ModelSizes:
    """The numbers of parameters in the parts of a model that FSDP gathers together."""

    total: int
    root: int  # all outside the decoder layers: mostly the embedding and the head
    head: int
    layer: int  # the largest decoder layer

    @classmethod
    def of(cls, model: Any) -> Self:
        """Count the parameters of a model, which may be sharded or on the meta device."""
        layers = [_count(layer) for layer in decoder_layers(model)]
        head = model.get_output_embeddings().weight.numel()
        return cls(_count(model), _count(model) - sum(layers), head, max(layers, default=0))


@dataclass(frozen=True)
class PassBytes:
    """What a pass holds beyond the model's state and its activations, at each of its peaks."""

    in_head: int  # while the loss is computed
    after_head: int  # as the backward pass begins
    in_layer: int  # while a layer's gradient is computed
    at_end: int  # while the root's gradient is reduced, when no activations are left

    @classmethod
    def of(cls, sizes: ModelSizes, dtype: torch.dtype, trains_all: bool, sharded: bool) -> Self:
        """Count the gathered weights and the whole gradients. LoRA's gradients are negligible."""
        weight = dtype.itemsize if sharded else 0
        gradient, summed = (dtype.itemsize, 4) if trains_all else (0, 0)
        reduced = summed if sharded else 0  # FSDP copies gradients into a float32 buffer
        root, head, layer = sizes.root, sizes.head, sizes.layer
        # FSDP gathers into one buffer and copies out of it, and it fetches one layer ahead.
        return cls(
            in_head=weight * (root + layer) + (summed + gradient) * head,
            after_head=2 * weight * root + summed * head,
            in_layer=weight * (root + 2 * layer) + gradient * (head + layer) + reduced * layer,
            at_end=(gradient + reduced) * root,
        )

    @property
    def most(self) -> int:
        """The largest of them."""
        return max(self.in_head, self.after_head, self.in_layer, self.at_end)


@dataclass(frozen=True)
class Budget:
    """The bytes that one rank needs at its peak, without a KV cache and the device's runtime."""

    state: int  # weights, and for those that train, gradients and AdamW's moments
    teachers: int  # the reference model and the local teachers
    engine: int  # the embedded engine's weights, or the bucket of the sync to vLLM
    gathered: int  # whole weights and gradients, which exist only during a pass
    activations: int  # of one micro-batch, with a chunk of its logits

    @property
    def total(self) -> int:
        """The sum of all the parts."""
        return self.state + self.teachers + self.engine + self.gathered + self.activations


def rank_budget(
    model_config: Any,
    config: Config,
    shard_size: int,
    tokens: int,
    dtype: torch.dtype = torch.bfloat16,
    *,
    teacher_configs: Mapping[str, Any] | None = None,
    chunk_rows: int = CHUNK_ROWS,
) -> Budget:
    """Return what one rank needs to train on a micro-batch of `tokens`. It touches no device.

    Args:
        model_config: The text model's config, as in `ModelFiles.config`.
        config: The run's settings. Activations are recomputed unless these say otherwise.
        shard_size: The number of ranks that share one copy of the model.
        tokens: The size of the micro-batch. The longest sequence is the least that has to fit.
        dtype: The compute precision.
        teacher_configs: The local teachers' model configs, by name. By default the student's.
        chunk_rows: The rows of logits that exist at a time.
    """
    model = _without_weights(model_config, config)
    sizes, sharded = ModelSizes.of(model), config.trainer.ranks > 1
    if config.lora:
        state = dtype.itemsize * sizes.total + 16 * _adapter_size(model, config.lora)
    else:  # without FSDP, the rounded weights are kept beside the float32 ones
        state = (16 if sharded or dtype == torch.float32 else 16 + dtype.itemsize) * sizes.total

    teachers = 0
    for name in config.active_teachers():
        if has_own_weights(config, name):
            own = (teacher_configs or {}).get(name)
            theirs = ModelSizes.of(_without_weights(own, config)) if own else sizes
            teachers += theirs.root + math.ceil((theirs.total - theirs.root) / shard_size)

    engine = dtype.itemsize * sizes.total
    if config.engine.kind != "embedded":
        engine = max(min(engine, STAGING_BYTES), dtype.itemsize * sizes.head)

    held = PassBytes.of(sizes, dtype, not config.lora, sharded)
    kept, in_layer, logits = _activations(model, config, dtype)
    peaks = [
        (held.in_head, tokens * kept + min(tokens, chunk_rows) * logits),
        (held.after_head, tokens * kept),
        (held.in_layer, tokens * (kept + in_layer)),
        (held.at_end, 0),
    ]
    gathered, activations = max(peaks, key=sum)
    return Budget(state // shard_size, dtype.itemsize * teachers, engine, gathered, activations)


def has_own_weights(config: Config, teacher_name: str) -> bool:
    """Return whether a teacher is loaded beside the student, and is not served or the student."""
    teacher = config.active_teachers()[teacher_name]
    is_initial = teacher.student == "initial" or teacher.model == config.model
    return teacher.is_local and teacher.student != "current" and not (config.lora and is_initial)


def _activations(model: Any, config: Config, dtype: torch.dtype) -> tuple[int, int, int]:
    """Return the bytes per token that are kept, that one layer adds, and of a row of logits."""
    trainer = config.trainer
    compiles = trainer.compile and trainer.device in ("auto", "cuda")
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    experts_per_token = getattr(model.config, "num_experts_per_tok", None) or 1
    widths = [_width(layer, experts_per_token) for layer in decoder_layers(model)]
    per_value = dtype.itemsize * (1 if compiles else UNCOMPILED)
    if trainer.activation_checkpointing is False:
        kept, in_layer = per_value * sum(widths), (WITH_GRADIENTS - 1) * per_value * max(widths)
    else:
        kept = dtype.itemsize * hidden * len(widths)
        in_layer = WITH_GRADIENTS * per_value * max(widths)
    per_logit = 6 if compiles else 24  # bytes
    if config.rollout.top_k or config.active_teachers():
        per_logit = 48
    return int(kept), int(in_layer), vocabulary * per_logit


def _width(layer: nn.Module, experts_per_token: int) -> int:
    """Return how many values go into and come out of a layer's matmuls, for one token."""
    width = 0
    for name, weight in layer.named_parameters():
        if weight.ndim > 1:
            uses = experts_per_token if weight.ndim == 3 and "experts" in name else 1
            width += uses * sum(weight.shape[-2:])
    return width


def _adapter_size(model: Any, lora: LoraConfig) -> int:
    """Return the number of parameters that LoRA adds to the decoder layers."""
    size = 0
    for layer in decoder_layers(model):
        for name, weight in layer.named_parameters():
            module = name.split(".")[-2:][0]
            is_target = module in lora.targets if lora.targets else weight.ndim == 2
            if is_target and weight.ndim > 1:
                size += lora.rank * math.prod(weight.shape[:-2]) * sum(weight.shape[-2:])
    return size


def _without_weights(model_config: Any, config: Config) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(model_config), trust_remote_code=config.trust_remote_code
        )


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
