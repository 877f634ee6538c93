"""Recording the experts of each token that the engine computes, for router replay."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollwise.engines.embedded.cache import copy_page, slots_of
from rollwise.engines.embedded.pages import PAGE
from rollwise.engines.embedded.requests import Request, Row
from rollwise.model.routing import Routers


class RouteCache:
    """A table of experts, [slots, layers, k], with the same slots as the KV cache."""

    def __init__(self, routers: Routers, pages: int, device: torch.device) -> None:
        shape = ((pages + 1) * PAGE, *routers.shape)
        self._routers = routers
        self._table = torch.zeros(shape, dtype=torch.int16, device=device)

    def expect(self, slots: Tensor) -> None:
        """Record the experts of the next forward pass, whose tokens have these slots."""
        self._routers.listener = functools.partial(self.record, slots)

    def record(self, slots: Tensor, layer: int, experts: Tensor) -> None:
        """Store one layer's experts, [tokens, k]."""
        self._table[slots, layer] = experts.to(torch.int16)

    def copy_page(self, source: int, target: int) -> None:
        """Copy the experts of one page's tokens to another page."""
        copy_page([self._table], source, target)

    def copy_to_samples(self, rows: Sequence[tuple[Request, Row]]) -> None:
        """Append the newly recorded experts to each row's sample.

        Call this after each burst: a preempted sample is computed again, maybe with other experts.
        """
        unread = []
        for request, row in rows:
            sample = row.sample
            own = slots_of(row.pages, request.first_offset + len(sample.token_ids))
            slots = np.concatenate([slots_of(request.pages, request.trunk_length), own])
            unread.append(slots[sample.routed_tokens :])
        found = self._table[torch.as_tensor(np.concatenate(unread), device=self._table.device)]
        for (_, row), routes in zip(rows, found.cpu().split(list(map(len, unread))), strict=True):
            row.sample.add_routes(routes.numpy())
