"""Rollwise's attention function, which transformers' model code calls in place of its own.

A forward pass is handed a `Layout`, which knows what each token attends to and computes that.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rollwise.device import internals
from rollwise.device.accelerator import Accelerator
from rollwise.model.gated_delta import DeltaPlan, gated_delta_over_pack
from rollwise.model.gated_delta_modules import use_our_gated_delta
from rollwise.model.gated_delta_probe import uses_delta_kernels
from rollwise.model.gated_delta_torch import WavePlan
from rollwise.model.packing import Pack

NAME = "rollwise"
SHORT_SEQUENCE = 2048  # tokens, up to which a CPU keeps the masks, to save computing them twice


@dataclass(frozen=True)
class Scoring:
    """How one layer scores a query against a key: `softcap * tanh(scale * q @ k / softcap)`.

    A query sees the last `window` tokens, itself included. 0 turns the window or the soft cap off.
    """

    scale: float
    window: int = 0
    softcap: float = 0.0

    def visible(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """Return the causal, sliding-window mask, given the tokens' indices in their sequence."""
        causal = key_positions <= query_positions
        return causal & (key_positions > query_positions - self.window) if self.window else causal

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Return masked attention. The inputs are [batch, heads, tokens, head_dim], and [heads]."""
        repeats = query.shape[1] // key.shape[1]
        if repeats > 1:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        if sinks is not None:
            sinks = sinks[:, None]
        elif not self.softcap:
            return scaled_dot_product_attention(query, key, value, visible, scale=self.scale)
        return self.weights(query @ key.mT, visible, sinks).to(value.dtype) @ value

    def attend_at_end(
        self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        """Return the attention of a sequence's last tokens. Tensors are [tokens, heads, dim]."""
        places = torch.arange(len(key), device=key.device)
        visible = self.visible(places[-len(query) :, None], places)
        query, key, value = map(_heads_first, (query, key, value))
        return self.attend(query, key, value, visible, sinks)[0].transpose(0, 1)

    def weights(self, products: Tensor, visible: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Return the attention weights, in float32, from the dot products of queries and keys.

        A sink is one more score, whose value is zero. `sinks` is broadcast over the queries.
        """
        scores = self._scores(products, visible)
        if sinks is None:
            return scores.softmax(-1)
        sinks = sinks.float().expand(scores.shape[:-1])[..., None]
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]

    def _scores(self, products: Tensor, visible: Tensor) -> Tensor:
        scores = products.float() * self.scale
        scores = (scores / self.softcap).tanh() * self.softcap if self.softcap else scores
        return torch.where(visible, scores, -torch.inf)


class Layout(Protocol):
    """What each token of a forward pass attends to, and a way to compute that attention."""

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: Scoring,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Return one layer's attention output.

        `sinks` is [heads], and all other tensors are [tokens, heads, head_dim].
        """

    def gated_delta(
        self, module: Any, mixed_qkv: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """Return one Gated DeltaNet layer's output, as `gated_delta_over_pack` describes it."""


class SegmentLayout:
    """Attention over a pack with one SDPA call per segment. It runs on every device."""

    def __init__(self, pack: Pack) -> None:
        self._pack = pack
        self._plan_on = functools.cache(functools.partial(WavePlan, pack))

    @torch.compiler.disable
    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: Scoring,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Return one layer's attention output; see `Layout.attend`."""
        # One split has one `cat` as its backward pass; each slice would have a full-size tensor.
        lengths = [segment.end - segment.start for segment in self._pack.segments]
        queries, keys, values = (_heads_first(t).split(lengths, 2) for t in (query, key, value))

        def attend_at_end_of(path: list[int]) -> Tensor:
            seen_keys = torch.cat([keys[i] for i in path], 2)
            seen_values = torch.cat([values[i] for i in path], 2)
            places = torch.arange(seen_keys.shape[2], device=query.device)
            visible = scoring.visible(places[-lengths[path[-1]] :, None], places)
            return scoring.attend(queries[path[-1]], seen_keys, seen_values, visible, sinks)

        outputs = []
        for path in map(self._pack.path, range(len(lengths))):
            # Or a deep tree would keep a copy of each segment's history for the backward pass.
            if len(path) > 2 and torch.is_grad_enabled():
                output = checkpoint(attend_at_end_of, path, use_reentrant=False)
            else:
                output = attend_at_end_of(path)
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    @torch.compiler.disable
    def gated_delta(
        self, module: Any, mixed_qkv: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """Return one Gated DeltaNet layer's output, [tokens, value_heads, value_dim]."""
        plan = self._plan_on(mixed_qkv.device)
        return gated_delta_over_pack(module, mixed_qkv, log_decay, beta, plan)


def packed_layout(pack: Pack, accelerator: Accelerator, has_delta_layers: bool = False) -> Layout:
    """Return the layout for a pack: Triton kernels where they run, and SDPA elsewhere."""
    if not accelerator.has_kernels:
        if accelerator.is_cpu and pack.places.max(initial=0) < SHORT_SEQUENCE:
            return SegmentLayout(pack)
        from rollwise.model.block_attention import BlockLayout

        return BlockLayout(pack)
    from rollwise.model.tile_attention import TileLayout

    return TileLayout(
        pack, accelerator, delta_plan(pack, accelerator) if has_delta_layers else None
    )


def delta_plan(pack: Pack, accelerator: Accelerator) -> DeltaPlan:
    """Return the plan with which `gated_delta_over_pack` computes a pack on this device."""
    if not uses_delta_kernels(accelerator):
        return WavePlan(pack, accelerator.device)
    from rollwise.model.gated_delta_triton import LevelPlan

    return LevelPlan(pack, accelerator)


def hidden_states(model: Any, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    """Return the last hidden states, [tokens, hidden], of a model that uses our attention.

    `tokens` is [tokens], and `positions` is [tokens] or [3, tokens].
    """
    output = model.base_model(
        input_ids=tokens[None], position_ids=positions.unsqueeze(-2), use_cache=False, layout=layout
    )
    return output.last_hidden_state[0]


def use_our_attention(model: Any) -> None:
    """Switch the model to our attention and Gated DeltaNet. Its passes then need a `layout`."""
    use_our_gated_delta(model)
    internals.set_attention_implementation(model, NAME)


@contextlib.contextmanager
def our_attention(model: Any) -> Iterator[None]:
    """Switch the model to our attention and Gated DeltaNet for the duration of the context."""
    original = internals.attention_implementation(model)
    internals.set_attention_implementation(model, NAME)
    try:
        with use_our_gated_delta(model):
            yield
    finally:
        internals.set_attention_implementation(model, original)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Adapt transformers' `AttentionInterface`, on [1, heads, tokens, head_dim], to a layout."""
    if attention_mask is not None:
        raise NotImplementedError("a mask of the model's own")
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, sliding_window or 0, softcap or 0.0)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return layout.attend(module, query, key, value, scoring, s_aux)[None], None


AttentionInterface.register(NAME, _attend)
