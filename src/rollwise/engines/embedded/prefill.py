"""Prefill of a model with Gated DeltaNet layers, which leaves each row's state in its slot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rollwise.device.accelerator import Accelerator
from rollwise.engines.embedded.requests import Request
from rollwise.engines.embedded.scheduler import SCRATCH_STATE
from rollwise.engines.embedded.states import store_states
from rollwise.model.attention import Layout, Scoring, delta_plan
from rollwise.model.gated_delta import gated_delta_over_pack
from rollwise.model.packing import Pack


class StoringStates:
    """A layout for a pack of requests that stores the state with which each row's sequence ends.

    A prompt is computed once, and each of its rows that has no tokens yet gets a copy of its state.
    """

    def __init__(
        self, requests: Sequence[Request], pack: Pack, layout: Layout, accelerator: Accelerator
    ) -> None:
        self._layout = layout
        self._plan = delta_plan(pack, accelerator)
        self._copies = [
            accelerator.varying(accelerator.upload(column)) for column in _copies(requests, pack)
        ]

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
        output, states = gated_delta_over_pack(
            module, mixed_qkv, log_decay, beta, self._plan, return_states=True
        )
        store_states(module, states, *self._copies)
        return output


def _copies(requests: Sequence[Request], pack: Pack) -> list[np.ndarray]:
    """Return each row's last segment, state slot and length, as three arrays.

    The pack holds each request's trunk and then its rows' tokens. Empty sequences are left out.
    """
    segment_ending_at = {segment.end: index for index, segment in enumerate(pack.segments)}
    copies = [(0, SCRATCH_STATE, 0)]  # a spare one, since a single copy would be compiled anew
    end = 0
    for request in requests:
        end = trunk_end = end + request.trunk_length
        for row in request.rows:
            own = len(row.sample.token_ids)
            end += own
            if length := request.trunk_length + own:
                segment = segment_ending_at[end if own else trunk_end]
                copies.append((segment, row.state_slot, length))
    return [np.array(column, np.int64) for column in zip(*copies, strict=True)]
