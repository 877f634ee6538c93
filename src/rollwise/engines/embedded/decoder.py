"""The model runner: prefill and decode steps over the paged KV cache."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwise.algorithms.distribution import TopKTopP
from rollwise.device.accelerator import Accelerator
from rollwise.engines.embedded.batch import ADVANCING, Batch, describe
from rollwise.engines.embedded.cache import (
    Caching,
    GatherLayout,
    Slots,
    cache_tensors,
    copy_page,
    slots_in,
    slots_of,
)
from rollwise.engines.embedded.extensions import ExtensionLayout, passes, token_inputs
from rollwise.engines.embedded.pages import PAGE
from rollwise.engines.embedded.prefill import StoringStates
from rollwise.engines.embedded.requests import Extension, Request, Row
from rollwise.engines.embedded.routes import RouteCache
from rollwise.engines.embedded.sampler import Sampler
from rollwise.engines.embedded.states import StateCache
from rollwise.model.attention import Layout, hidden_states, packed_layout
from rollwise.model.head import ChunkedHead
from rollwise.model.packing import Pack, Tree

EXTENSION_TOKENS = 2048  # the most in one forward pass
IDLE = -1  # stands in for the token of a row that has finished
Draw = tuple[Tensor, Tensor]  # token ids and their log-probabilities, each [rows]


class Decoder:
    """Runs the model in plain torch, one decode step at a time."""

    burst = 1  # decode steps that the device runs before the host reads their tokens
    bursts_ahead = 0  # bursts that the device may run while the host reads an earlier one

    def __init__(
        self,
        model: Any,
        sampler: Sampler,
        eos_ids: Collection[int],
        accelerator: Accelerator,
        routes: RouteCache | None,
        states: StateCache | None = None,
    ) -> None:
        self._model = model
        self._head = ChunkedHead(model, accelerator)
        self._sampler = sampler
        self._accelerator = accelerator
        self._routes = routes
        self._states = states
        self._caches = cache_tensors(model, of_window_pool=False)
        self._window_caches = cache_tensors(model, of_window_pool=True)
        self._eos = self._accelerator.upload(np.array([*eos_ids, IDLE]))

    @torch.no_grad()
    def prefill(self, requests: Sequence[Request]) -> None:
        """Fill the cache and the states for the prompts, and any tokens that their samples have."""
        if extensions := [request.extension for request in requests if request.extension]:
            for extensions_of_pass in passes(extensions, EXTENSION_TOKENS):
                self._copy_from_cache(extensions_of_pass[0])
                if with_tokens := [each for each in extensions_of_pass if each.tokens]:
                    self._extend(with_tokens)
            return
        trees: dict[Request, Tree] = {}
        size = 0
        for request in requests:
            generated = [row.sample.token_ids for row in request.rows]
            tree = Tree.predicting(request.prompt, generated)
            if size + tree.size > self._accelerator.efficient_tokens:
                self._prefill_pack(trees)
                trees, size = {}, 0
            trees[request] = tree
            size += tree.size
        self._prefill_pack(trees)
        if self._states:
            # A prompt of one token leaves nothing to compute for a row that has just begun.
            rows = [row for request in requests if not request.trunk_length for row in request.rows]
            self._states.clear([row.state_slot for row in rows if not row.sample.token_ids])

    @torch.no_grad()
    def decode(self, requests: Sequence[Request], steps: int) -> list[Draw]:
        """Launch `steps` decode steps, and return the draw of each without waiting for the device.

        The requests must all have the same top-k and top-p.
        """
        batch, top_k_top_p = self._upload(requests), requests[0].top_k_top_p
        return [self._step(batch, GatherLayout(batch), top_k_top_p) for _ in range(steps)]

    @torch.no_grad()
    def next_hidden_states(self, requests: Sequence[Request]) -> Tensor:
        """Run one decode step without sampling. Return its final hidden states, [rows, hidden]."""
        batch = self._upload(requests)
        return self._forward(batch, GatherLayout(batch))[0]

    def stop_fusing(self) -> bool:
        """Decode in the model's own code from now on, and return whether that is a change."""
        return False

    def _upload(self, requests: Sequence[Request]) -> Batch[Tensor]:
        rows = sum(len(request.rows) for request in requests)
        return Batch(*map(self._accelerator.upload, describe(requests, rows)))

    def _prefill_pack(self, trees: dict[Request, Tree]) -> None:
        if any(tree.size for tree in trees.values()):
            pack = Pack.of(list(trees.values()))
            targets = self._slots_of_pack(trees)
            tokens, positions = map(self._accelerator.upload, (pack.tokens, pack.positions))
            self._expect(targets.full)
            layout = packed_layout(pack, self._accelerator)
            if self._states:
                layout = StoringStates.for_requests(list(trees), pack, layout, self._accelerator)
            hidden_states(self._model, tokens, positions, Caching(targets, layout))

    def _slots_of_pack(self, requests: Collection[Request]) -> Slots:
        """Return the slots of each request's trunk, and then of its rows' tokens."""
        runs: list[tuple[Request | Row, int]] = []
        for request in requests:
            runs.append((request, request.trunk_length))
            runs += [(row, len(row.sample.token_ids)) for row in request.rows]
        full = window = self._to_device(np.concatenate([slots_of(o.pages, n) for o, n in runs]))
        if self._window_caches:
            window = self._to_device(np.concatenate([slots_of(o.window_pages, n) for o, n in runs]))
        return Slots(full, window)

    def _to_device(self, array: np.ndarray) -> Tensor:
        return self._accelerator.varying(self._accelerator.upload(array.copy()))

    def _copy_from_cache(self, extension: Extension) -> None:
        """Copy the page in which the prefix ends, and its state if no tokens follow it."""
        index = extension.start // PAGE
        if source := extension.page_to_copy:
            copy_page(self._caches, source, extension.pages[index])
            if self._routes:
                self._routes.copy_page(source, extension.pages[index])
        if source := extension.window_page_to_copy:
            copy_page(self._window_caches, source, extension.window_pages[index])
        if self._states and not extension.tokens:
            if extension.start:
                self._states.restore(extension.state_to, self._states.save(extension.state_from))
            else:
                self._states.clear([extension.state_to])

    def _extend(self, extensions: Sequence[Extension]) -> None:
        """Run one forward pass over the extensions' tokens, in the model's own code."""
        size = sum(len(each.tokens) for each in extensions)
        inputs = token_inputs(extensions, size)
        tokens, positions = map(self._accelerator.upload, inputs[:2])
        slots = Slots(*map(self._to_device, inputs[2:]))
        self._expect(slots.full)
        layout = self._extension_layout(extensions, size)
        if self._states:
            layout = StoringStates.for_extensions(extensions, layout, self._accelerator)
        hidden_states(self._model, tokens, positions, Caching(slots, layout))

    def _extension_layout(self, extensions: Sequence[Extension], size: int) -> Layout:
        return ExtensionLayout(extensions, self._accelerator)

    def _step(self, batch: Batch[Tensor], layout: Layout, top_k_top_p: TopKTopP) -> Draw:
        """Sample one token per row and advance `batch` in place, all on the device."""
        accelerator = self._accelerator
        hidden, offsets = self._forward(batch, layout)
        logits = self._head.logits(hidden)
        tokens, logprobs = self._sampler(
            logits, top_k_top_p, batch.temperatures, batch.seeds, offsets
        )
        state = [accelerator.varying(tensor) for tensor in (*batch[:ADVANCING], tokens)]
        return accelerator.compile(_advance)(self._eos, *state), logprobs

    def _forward(self, batch: Batch[Tensor], layout: Layout) -> tuple[Tensor, Tensor]:
        """Return the final hidden states of the input tokens, and each response's length."""
        places = (batch.trunk_lengths, batch.first_offsets, batch.tables)
        window_pages = batch.window_pages if self._window_caches else None
        offsets, positions, *in_pools = self._accelerator.call(
            _locate, batch.pages, window_pages, batch.lengths, batch.remaining, *places
        )
        slots = Slots(*map(self._accelerator.varying, in_pools))
        self._expect(slots.full)
        return self._last_states(batch.tokens, positions, slots, layout), offsets

    def _last_states(self, tokens: Tensor, positions: Tensor, slots: Slots, layout: Any) -> Tensor:
        return hidden_states(self._model, tokens, positions, Caching(slots, layout))

    def _expect(self, slots: Tensor) -> None:
        if self._routes:
            self._routes.expect(slots)


def _locate(
    pages: Tensor,
    window_pages: Tensor | None,
    lengths: Tensor,
    remaining: Tensor,
    trunk_lengths: Tensor,
    first_offsets: Tensor,
    tables: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each response's length so far, and its input token's position and slots."""
    offsets = (lengths - 1).clamp(min=0)
    live = remaining > 0  # idle rows get scratch slot 0
    slots = window_slots = slots_in(pages, tables, offsets) * live
    if window_pages is not None:
        window_slots = slots_in(window_pages, tables, offsets) * live
    return offsets - first_offsets, trunk_lengths + offsets, slots, window_slots


def _advance(
    eos: Tensor, inputs: Tensor, lengths: Tensor, remaining: Tensor, drawn: Tensor
) -> Tensor:
    """Move the batch on to the drawn tokens, in place. Return them, with IDLE for idle rows."""
    tokens = torch.where(remaining > 0, drawn, IDLE)
    left = torch.where((tokens[:, None] == eos).any(-1), 0, remaining - 1)
    inputs.copy_(drawn)
    lengths.copy_(torch.where(left > 0, lengths + 1, 0))  # an idle row reads no keys of its own
    remaining.copy_(left)
    return tokens
