"""Attention over a pack in blocks of queries, for devices without our kernels.

No mask or matrix of scores is larger than one block by one sequence, and none is kept: the backward
pass computes each block again. So memory grows linearly with the length of a sequence.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rollwise.model.attention import Scoring, SegmentLayout
from rollwise.model.packing import Pack

FUSED_BLOCK = 1024  # queries, where SDPA computes the scores without storing them
UNFUSED_BLOCK = 128  # with sinks or a soft cap, every head's scores exist in float32


class _Block(NamedTuple):
    """Some consecutive queries, and the keys that any of them sees, which end with their own."""

    queries: slice  # rows of the pack
    keys: Tensor  # [keys], rows of the pack in the order of their sequence


class BlockLayout(SegmentLayout):
    """Attention over a pack that keeps only its inputs for the backward pass."""

    def __init__(self, pack: Pack) -> None:
        super().__init__(pack)
        self._blocks = functools.cache(lambda *settings: list(_blocks_of(pack, *settings)))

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
        size = UNFUSED_BLOCK if sinks is not None or scoring.softcap else FUSED_BLOCK
        blocks = self._blocks(size, scoring.window, query.device)
        return _InBlocks.apply(query, key, value, sinks, scoring, blocks)


def _blocks_of(pack: Pack, size: int, window: int, device: torch.device) -> Iterator[_Block]:
    """Yield blocks of at most `size` queries, which together cover the pack."""
    for index, segment in enumerate(pack.segments):
        sequence = torch.as_tensor(pack.sequence_rows(index), device=device)
        for start in range(segment.start, segment.end, size):
            end, place = min(start + size, segment.end), int(pack.places[start])
            first = max(0, place - window + 1) if window else 0
            yield _Block(slice(start, end), sequence[first : place + end - start])


class _InBlocks(torch.autograd.Function):
    """Attention one block at a time. The keys' and values' gradients are summed in float32."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        scoring: Scoring,
        blocks: list[_Block],
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        ctx.scoring, ctx.blocks = scoring, blocks
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for queries, keys in blocks:
            output[queries] = scoring.attend_at_end(query[queries], key[keys], value[keys], sinks)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        grad_query = torch.empty_like(query)
        grad_key, grad_value = (torch.zeros_like(t, dtype=torch.float32) for t in (key, value))
        grad_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)
        for queries, keys in ctx.blocks:
            inputs = [query[queries], key[keys], value[keys], sinks]
            leaves = [tensor.detach().requires_grad_() for tensor in inputs if tensor is not None]
            with torch.enable_grad():
                output = ctx.scoring.attend_at_end(*leaves)
            gradients = torch.autograd.grad(output, leaves, upstream[queries])
            grad_query[queries] = gradients[0]
            grad_key.index_add_(0, keys, gradients[1].float())
            grad_value.index_add_(0, keys, gradients[2].float())
            if grad_sinks is not None:
                grad_sinks += gradients[3]
        return grad_query, grad_key, grad_value, grad_sinks, None, None
