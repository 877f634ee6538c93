"""Noting the experts of each token that the engine computes, for router replay."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollwise.engines.embedded.cache import slots_of
from rollwise.engines.embedded.requests import Request, Row
from rollwise.engines.embedded.scheduler import PAGE
from rollwise.model.routing import Routers


class RouteCache:
    """Holds a token's experts in the same slot as its keys."""

    def __init__(self, routers: Routers, pages: int, device: torch.device) -> None:
        shape = ((pages + 1) * PAGE, *routers.shape)
        self._routers, self._table = routers, torch.zeros(shape, dtype=torch.int16, device=device)

    def expect(self, slots: Tensor) -> None:
        """The next forward pass is over the tokens of these slots."""
        self._routers.listener = functools.partial(self.note, slots)

    def note(self, slots: Tensor, layer: int, experts: Tensor) -> None:
        self._table[slots, layer] = experts.to(torch.int16)

    def hand_out(self, rows: Sequence[tuple[Request, Row]]) -> None:
        """After each burst: a preempted sample is computed again, maybe with other experts."""
        unread = []
        for request, row in rows:
            sample = row.sample
            own = slots_of(row.pages, len(sample.token_ids))
            slots = np.concatenate([slots_of(request.pages, request.trunk_length), own])
            unread.append(slots[sample.routed_tokens :])
        found = self._table[torch.as_tensor(np.concatenate(unread), device=self._table.device)]
        for (_, row), routes in zip(rows, found.cpu().split(list(map(len, unread))), strict=True):
            row.sample.add_routes(routes.numpy())
