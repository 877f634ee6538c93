"""Prefill of a model with Gated DeltaNet layers, which leaves each row's state in its slot."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor

from rollwise.device.accelerator import Accelerator
from rollwise.engines.embedded.pages import SCRATCH_STATE
from rollwise.engines.embedded.requests import Extension, Request
from rollwise.engines.embedded.states import load_states, store_states
from rollwise.model.attention import Layout, Scoring, delta_plan
from rollwise.model.gated_delta import gated_delta_over_pack
from rollwise.model.packing import Pack, Tree


class StoringStates:
    """A layout for a pack that copies the states at the ends of some segments to state slots."""

    def __init__(
        self,
        pack: Pack,
        layout: Layout,
        accelerator: Accelerator,
        stores: Sequence[tuple[int, int, int]],
        loads: Sequence[tuple[int, int]] = (),
    ) -> None:
        """Each of `stores` is a segment's end in the pack, a slot, and the sequence's length there.

        `loads` has a slot and a length for each root. Without it, roots begin their sequences.
        """
        self._layout = layout
        self._plan = delta_plan(pack, accelerator)
        segment_ending_at = {segment.end: index for index, segment in enumerate(pack.segments)}
        by_segment = [(segment_ending_at[end], slot, length) for end, slot, length in stores]
        # Each table has a spare row, since one with a single row would be compiled anew.
        self._stores = _columns([(0, SCRATCH_STATE, 0), *by_segment], accelerator)
        self._loads = _columns([*loads, (SCRATCH_STATE, 0)], accelerator) if loads else None

    @classmethod
    def for_requests(
        cls, requests: Sequence[Request], pack: Pack, layout: Layout, accelerator: Accelerator
    ) -> Self:
        """Store each row's state, for a pack of each request's trunk and then its rows' tokens.

        A prompt is computed once, and each row that has no tokens yet gets a copy of its state.
        """
        stores, end = [], 0
        for request in requests:
            end = trunk_end = end + request.trunk_length
            for row in request.rows:
                own = len(row.sample.token_ids)
                end += own
                if length := request.trunk_length + own:
                    stores.append((end if own else trunk_end, row.state_slot, length))
        return cls(pack, layout, accelerator, stores)

    @classmethod
    def for_extensions(
        cls, extensions: Sequence[Extension], layout: Layout, accelerator: Accelerator
    ) -> Self:
        """Go on from each extension's cached state, and store its snapshots and its last state."""
        stores, end = [], 0
        for each in extensions:
            end += len(each.tokens)
            for length, slot in (*each.snapshots.items(), (each.end, each.state_to)):
                stores.append((end - (each.end - length), slot, length))
        pack = Pack.of([_cut_at_snapshots(each) for each in extensions])
        loads = [(each.state_from, each.start) for each in extensions]
        return cls(pack, layout, accelerator, stores, loads)

    def attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: Scoring,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Return an attention layer's output, as the other layout computes it."""
        return self._layout.attend(module, query, key, value, scoring, sinks)

    def gated_delta(
        self, module: Any, mixed_qkv: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """Return a Gated DeltaNet layer's output, and store its final states."""
        initial = load_states(module, *self._loads) if self._loads else None
        output, states = gated_delta_over_pack(
            module, mixed_qkv, log_decay, beta, self._plan, return_states=True, initial=initial
        )
        store_states(module, states, *self._stores)
        return output


def _columns(rows: Sequence[tuple[int, ...]], accelerator: Accelerator) -> list[Tensor]:
    columns = (np.array(column, np.int64) for column in zip(*rows, strict=True))
    return [accelerator.varying(accelerator.upload(column)) for column in columns]


def _cut_at_snapshots(extension: Extension) -> Tree:
    """Return the extension's tokens as a chain of nodes, of which one ends at each snapshot."""
    tree = nothing = Tree([])
    bounds = sorted({extension.start, *extension.snapshots, extension.end}, reverse=True)
    for end, start in itertools.pairwise(bounds):
        tokens = extension.tokens[start - extension.start : end - extension.start]
        tree = Tree(tokens, [tree, nothing])  # without a fork, a pack would join the nodes
    return tree
