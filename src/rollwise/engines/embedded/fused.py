"""A fused decode step on CUDA, of about nine kernels per layer, for the families in `fusable`.

The model's own code compiles to fifteen kernels that cannot overlap, and with few rows the number
of kernels sets the time. An episode's short prefills run here too, except with Gated DeltaNet.
Other prefills, training and all other models run the model's own code.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor, nn

from rollwise.device.accelerator import Accelerator
from rollwise.engines.embedded.cache import Slots, in_window_pool
from rollwise.engines.embedded.delta_step import fused_delta_step
from rollwise.engines.embedded.experts import (
    lay_out_experts,
    mix_experts,
    router_of,
    suits_our_experts,
)
from rollwise.engines.embedded.fusable import family_of
from rollwise.engines.embedded.matmuls import activate_and_mul, fits_our_tiles, gated_matmul, matmul
from rollwise.engines.embedded.paged_attention import SplitKvLayout
from rollwise.engines.embedded.projections import merged_weights
from rollwise.engines.embedded.routes import RouteCache
from rollwise.kernels import fused_kernels
from rollwise.kernels.overlap import launch_options
from rollwise.model.packing import ROTARY_AXES
from rollwise.model.support import AttentionLayer

HEADS_AT_ONCE = 8
Rotation = tuple[Tensor, Tensor]  # cos and sin, [1, rows, rotated width]


class _Branch(NamedTuple):
    """A block's output, to be added: `residual = (residual + post_norm(sum + bias)) * scale`."""

    partials: Tensor  # of the sum, [splits, rows, width]
    bias: Tensor | None = None
    post_norm: Any = None
    scale: Tensor | None = None


class FusedLayers:
    """Runs a model's decoder layers for one decode step, in Triton kernels."""

    def __init__(
        self,
        model: Any,
        layers: Sequence[AttentionLayer],
        accelerator: Accelerator,
        routes: RouteCache | None,
    ) -> None:
        family = family_of(model)
        assert family is not None
        self._family = family
        self._base = model.base_model
        self._accelerator = accelerator
        self._epsilon = model.config.rms_norm_eps
        self._attention = {model.get_submodule(layer.name): layer for layer in layers}
        self._rotary_types: Sequence[str | None] = [None] * len(self._base.layers)
        if family.rotary == "by layer type":
            self._rotary_types = model.config.layer_types
        self._routes = routes
        blocks = [layer.mlp for layer in self._base.layers if hasattr(layer.mlp, "experts")]
        for block in blocks:
            lay_out_experts(block)
        experts = max((len(router_of(block).weight) for block in blocks), default=0)
        # The number of assignments of each expert in the current step, [layers, experts].
        size = (len(self._base.layers), experts)
        self._counts = torch.empty(size, dtype=torch.int32, device=accelerator.device)

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, slots: Slots, layout: SplitKvLayout
    ) -> Tensor:
        """Return the final hidden states, [rows, width], and write keys and values to `slots`."""
        embed = self._accelerator.compile(_embed)
        embedded, residual, rotations, per_layer_inputs = embed(
            self._base,
            self._family.rotary == "multimodal",
            tuple(dict.fromkeys(self._rotary_types)),
            self._accelerator.varying(tokens),
            self._accelerator.varying(positions),
        )
        self._counts.zero_()
        branch = _Branch(embedded)
        for number, layer in enumerate(self._base.layers):
            hidden = self._add_rms_norm(branch, residual, layer.input_layernorm)
            if hasattr(layer, "linear_attn"):
                branch = _gated_delta(layer.linear_attn, hidden, layout)
            else:
                rotation = rotations[self._rotary_types[number]]
                branch = self._attend(layer.self_attn, hidden, rotation, slots, layout)

            if not hasattr(layer, "pre_feedforward_layernorm"):
                hidden = self._add_rms_norm(branch, residual, layer.post_attention_layernorm)
                branch = _Branch(self._feed_forward(number, layer.mlp, hidden, slots.full))
                continue
            # Gemma has a norm after each block too.
            branch = branch._replace(post_norm=layer.post_attention_layernorm)
            hidden = self._add_rms_norm(branch, residual, layer.pre_feedforward_layernorm)
            partials = self._feed_forward(number, layer.mlp, hidden, slots.full)
            branch = _Branch(partials, post_norm=layer.post_feedforward_layernorm)
            if per_layer_inputs is not None:
                self._add_rms_norm(branch, residual, None)
                branch = self._per_layer_embedding(layer, residual, per_layer_inputs[:, number])
            branch = branch._replace(scale=getattr(layer, "layer_scalar", None))
        return self._add_rms_norm(branch, residual, self._base.norm)

    def _add_rms_norm(self, branch: _Branch, residual: Tensor, norm: Any) -> Tensor:
        """Add the branch to `residual` in place. Return its RMS norm, or with no norm itself."""
        out = torch.empty_like(residual) if norm else residual
        rows, width = residual.shape
        block = triton.next_power_of_2(width)
        fused_kernels.add_rms_norm[(rows,)](
            branch.partials,
            len(branch.partials),
            branch.bias,
            branch.post_norm.weight if branch.post_norm else None,
            branch.scale,
            residual,
            norm.weight if norm else None,
            out,
            self._epsilon,
            self._family.zero_centred_norms,
            width,
            block,
            num_warps=min(16, max(1, block // 128)),
            **launch_options(out),
        )
        return out

    def _attend(
        self, module: Any, hidden: Tensor, rotation: Rotation, slots: Slots, layout: SplitKvLayout
    ) -> _Branch:
        """Return an attention layer's output, and cache the new keys and values."""
        layer = self._attention[module]
        weight, bias = merged_weights(module.q_proj)
        partials = matmul(hidden, weight)
        query = hidden.new_empty(len(hidden), layer.heads, layer.key_dim)
        gated = self._family.gated_attention
        gates = torch.empty_like(query, dtype=torch.float32) if gated else None
        q_norm = getattr(module, "q_norm", None)
        k_norm = getattr(module, "k_norm", q_norm)  # a layer without keys has no norm for them
        new_kv_heads = 0 if layer.keys_from else layer.kv_heads
        cos, sin = rotation
        blocks = triton.cdiv(layer.heads + 2 * new_kv_heads, HEADS_AT_ONCE)
        fused_kernels.rotate_and_cache[blocks, len(hidden)](
            partials,
            len(partials),
            bias,
            q_norm.weight if q_norm else None,
            k_norm.weight if k_norm else None,
            cos,
            sin,
            slots.window if in_window_pool(module) else slots.full,
            query,
            gates,
            module.paged_keys,
            module.paged_values,
            self._epsilon,
            self._family.zero_centred_norms,
            NORM_VALUES=hasattr(module, "v_norm"),
            HEADS=layer.heads,
            KV_HEADS=new_kv_heads,
            DIM=layer.key_dim,
            ROTATED=cos.shape[-1] if self._family.rotary == "multimodal" else layer.key_dim,
            ANGLES=cos.shape[-1],
            HALF=triton.next_power_of_2(layer.key_dim // 2),
            BLOCK=HEADS_AT_ONCE,
            num_warps=4,
            **launch_options(query),
        )
        sinks = module.sinks if layer.sinks else None
        attended = layout.read(module, query, layer.scoring, sinks, gates)
        return _Branch(matmul(attended.flatten(1), module.o_proj.weight), module.o_proj.bias)

    def _feed_forward(self, layer: int, block: Any, hidden: Tensor, slots: Tensor) -> Tensor:
        """Return the output of an MLP or a mixture of experts, as partial sums."""
        if not hasattr(block, "experts"):
            return self._mlp(block, hidden)
        if not (suits_our_experts(block, len(hidden)) and fits_our_tiles(hidden)):
            return self._accelerator.compile(_experts)(block, self._accelerator.varying(hidden))
        logits = matmul(hidden, router_of(block).weight)
        shared = self._mlp(block.shared_expert, hidden) if hasattr(block, "shared_expert") else None
        partials, topk_ids = mix_experts(block, hidden, logits, slots, self._counts[layer], shared)
        if self._routes:
            self._routes.record(slots, layer, topk_ids)
        return partials

    def _mlp(self, block: Any, hidden: Tensor) -> Tensor:
        """Return a gated MLP's output as partial sums."""
        weight, _ = merged_weights(block.gate_proj)
        return matmul(gated_matmul(hidden, weight, self._family.activation), block.down_proj.weight)

    def _per_layer_embedding(self, layer: Any, residual: Tensor, embedding: Tensor) -> _Branch:
        """Return Gemma 4's third block, in which the residual gates the layer's own embedding."""
        gates = matmul(residual, layer.per_layer_input_gate.weight)
        gated = activate_and_mul(gates, embedding, self._family.activation)
        partials = matmul(gated, layer.per_layer_projection.weight)
        return _Branch(partials, post_norm=layer.post_per_layer_input_norm)


def _gated_delta(module: Any, hidden: Tensor, layout: SplitKvLayout) -> _Branch:
    """Return a Gated DeltaNet layer's output, and advance the rows' states."""
    weight, _ = merged_weights(module.in_proj_qkv)
    mixed = fused_delta_step(module, matmul(hidden, weight), layout.batch)
    return _Branch(matmul(mixed.flatten(1), module.out_proj.weight))


def _embed(
    base: Any,
    multimodal: bool,
    rotary_types: tuple[str | None, ...],
    tokens: Tensor,
    positions: Tensor,
) -> tuple[Tensor, Tensor, dict[str | None, Rotation], Tensor | None]:
    """Return what the layers start from.

    That is the embeddings as one partial sum, a zero residual, the rotation of each type of layer,
    and Gemma 4's per-layer embeddings, [rows, layers, width].
    """
    embedded = base.embed_tokens(tokens)[None]
    # For a multimodal rotary embedding, text has the same position on every axis.
    position_ids = positions.expand(ROTARY_AXES, 1, -1) if multimodal else positions[None]
    rotations = {}
    for kind in rotary_types:
        cos, sin = base.rotary_emb(embedded, position_ids, *([kind] if kind else []))
        rotations[kind] = (cos.contiguous(), sin.contiguous())
    per_layer = None
    if getattr(base, "hidden_size_per_layer_input", 0):
        looked_up = base.get_per_layer_inputs(tokens[None], embedded)
        per_layer = base.project_per_layer_inputs(embedded, looked_up)[0].contiguous()
    return embedded, torch.zeros_like(embedded[0]), rotations, per_layer


def _experts(block: nn.Module, hidden: Tensor) -> Tensor:
    output = block(hidden[None])
    return (output[0] if isinstance(output, tuple) else output).contiguous()  # gpt-oss adds scores
