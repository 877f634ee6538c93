"""The decode batch as arrays, so that a decode step needs nothing from the host."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from rollwise.engines.embedded.requests import Request
from rollwise.engines.embedded.scheduler import SCRATCH_PAGE

Array = TypeVar("Array", np.ndarray, Tensor)
ADVANCING = 3  # each decode step updates this many leading fields of a batch, in place


class Batch(NamedTuple, Generic[Array]):
    """The inputs of a decode step. Each field but `pages` is [rows].

    An idle row, which is padding or has finished, has `remaining == 0`.
    """

    tokens: Array  # the next input token
    lengths: Array  # tokens in the row's own pages, with that input
    remaining: Array  # tokens that the row may still sample
    trunk_lengths: Array  # tokens of the shared prompt
    first_offsets: Array  # the offset in the row's own pages of the prompt's last token
    tables: Array  # where in `pages` the row's own page table starts
    trunk_tables: Array  # where in `pages` the prompt's page table starts
    state_slots: Array
    seeds: Array
    temperatures: Array
    pages: Array  # all page tables, one after another


def describe(requests: Sequence[Request], size: int) -> Batch[np.ndarray]:
    """Return the batch of the requests' rows, in order, padded with idle rows to `size`."""
    pages = [SCRATCH_PAGE]
    integers = np.zeros((9, size), np.int64)
    temperatures = np.ones(size, np.float32)
    rows: list[tuple[int, ...]] = []
    for request in requests:
        temperatures[len(rows) : len(rows) + len(request.rows)] = request.sampling.temperature
        trunk = (request.trunk_length, request.first_offset)
        trunk_table = len(pages)
        pages += request.pages
        for row in request.rows:
            token = (row.sample.token_ids or request.prompt)[-1]
            length = request.first_offset + request.length(row) + 1
            remaining = request.remaining(row)
            places = (len(pages), trunk_table, row.state_slot)
            rows.append((token, length, remaining, *trunk, *places, row.sample.seed))
            pages += row.pages
    if rows:
        integers[:, : len(rows)] = np.array(rows).T
    return Batch._make([*integers, temperatures, np.array(pages, np.int64)])
