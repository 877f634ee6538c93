"""Running the model over the paged cache: prefill, and decode steps."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwise.accelerator import Accelerator
from rollwise.engines.embedded.batch import Batch, describe
from rollwise.engines.embedded.cache import Caching, GatherLayout, slots_in, slots_of
from rollwise.engines.embedded.requests import Request
from rollwise.engines.embedded.routes import RouteCache
from rollwise.engines.embedded.sampler import Sampler
from rollwise.model.attention import Layout, hidden_states, packed_layout
from rollwise.model.head import ChunkedHead
from rollwise.model.packing import Pack, Tree

IDLE = -1  # stands in for the token of a row that has finished
Draw = tuple[Tensor, Tensor]  # a token and a log-probability per row


class Decoder:
    """Plain torch, one step at a time."""

    burst = 1  # steps between the host's visits

    def __init__(
        self,
        model: Any,
        sampler: Sampler,
        eos_ids: Collection[int],
        accelerator: Accelerator,
        routes: RouteCache | None,
    ) -> None:
        self._model, self._head, self._sampler = model, ChunkedHead(model), sampler
        self._accelerator, self._routes = accelerator, routes
        self._eos = self._on_device(np.array([*eos_ids, IDLE]))

    @torch.no_grad()
    def prefill(self, requests: Sequence[Request]) -> None:
        """Cache the prompts, and whatever their samples have generated already."""
        trees: list[Tree] = []
        slots: list[np.ndarray] = []
        for request in requests:
            made = [row.sample.token_ids for row in request.rows]
            tree = Tree.predicting(request.prompt, made)
            if sum(map(len, slots)) + tree.size > self._accelerator.efficient_tokens:
                self._prefill_pack(trees, slots)
                trees, slots = [], []
            trees.append(tree)
            slots.append(slots_of(request.pages, request.trunk_length))
            slots += [slots_of(row.pages, len(row.sample.token_ids)) for row in request.rows]
        self._prefill_pack(trees, slots)

    @torch.no_grad()
    def decode(self, requests: Sequence[Request], steps: int) -> list[Draw]:
        """Start `steps` steps for the requests' rows. The results may still be in the making."""
        rows = sum(len(request.rows) for request in requests)
        batch = Batch(*map(self._on_device, describe(requests, rows)))
        return [self._step(batch, GatherLayout(batch)) for _ in range(steps)]

    def _prefill_pack(self, trees: list[Tree], slots: list[np.ndarray]) -> None:
        if any(tree.size for tree in trees):
            pack = Pack.of(trees)
            targets = self._accelerator.varying(self._on_device(np.concatenate(slots)))
            tokens, positions = map(self._on_device, (pack.tokens, pack.positions))
            self._forward(tokens, positions, targets, packed_layout(pack, self._accelerator))

    def _step(self, batch: Batch[Tensor], layout: Layout) -> Draw:
        """Sample one token per row and advance `batch`, all on the device."""
        active = batch.remaining > 0
        offsets = (batch.lengths - 1).clamp(min=0)
        slots = self._accelerator.varying(slots_in(batch.pages, batch.tables, offsets) * active)
        positions = batch.trunk_lengths + offsets
        logits = self._head.logits(self._forward(batch.tokens, positions, slots, layout))
        tokens, logprobs = self._sampler(logits, batch.temperatures, batch.seeds, offsets)
        state = [self._accelerator.varying(tensor) for tensor in (*batch[:3], tokens)]
        return self._accelerator.compile(_advance)(self._eos, *state), logprobs

    def _forward(self, tokens: Tensor, positions: Tensor, slots: Tensor, layout: Layout) -> Tensor:
        if self._routes:
            self._routes.expect(slots)
        return hidden_states(self._model, tokens, positions, Caching(slots, layout))

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self._accelerator.device)


def _advance(
    eos: Tensor, inputs: Tensor, lengths: Tensor, remaining: Tensor, drawn: Tensor
) -> Tensor:
    tokens = torch.where(remaining > 0, drawn, IDLE)
    left = torch.where((tokens[:, None] == eos).any(-1), 0, remaining - 1)
    inputs.copy_(drawn)
    lengths.copy_(torch.where(left > 0, lengths + 1, 0))  # an idle row reads no keys of its own
    remaining.copy_(left)
    return tokens
