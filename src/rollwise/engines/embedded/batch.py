"""The decode batch as arrays, so that a decode step needs nothing from the host."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from rollwise.engines.embedded.pages import SCRATCH_PAGE
from rollwise.engines.embedded.requests import Request

Array = TypeVar("Array", np.ndarray, Tensor)
ADVANCING = 3  # each decode step updates this many leading fields of a batch, in place


class Batch(NamedTuple, Generic[Array]):
    """The inputs of a decode step. Each field but the page tables is [rows].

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
    window_pages: Array  # their twins; without a window pool, only the scratch page


def describe(requests: Sequence[Request], size: int) -> Batch[np.ndarray]:
    """Return the batch of the requests' rows, in order, padded with idle rows to `size`."""
    pages, window_pages = [SCRATCH_PAGE], [SCRATCH_PAGE]
    integers = np.zeros((9, size), np.int64)
    temperatures = np.ones(size, np.float32)
    rows: list[tuple[int, ...]] = []
    for request in requests:
        temperatures[len(rows) : len(rows) + len(request.rows)] = request.sampling.temperature
        trunk = (request.trunk_length, request.first_offset)
        trunk_table = len(pages)
        pages += request.pages
        window_pages += request.window_pages
        for row in request.rows:
            token = (row.sample.token_ids or request.prompt)[-1]
            length = request.first_offset + request.length(row) + 1
            remaining = request.remaining(row)
            places = (len(pages), trunk_table, row.state_slot)
            rows.append((token, length, remaining, *trunk, *places, row.sample.seed))
            pages += row.pages
            window_pages += row.window_pages
    if rows:
        integers[:, : len(rows)] = np.array(rows).T
    tables = (np.array(each, np.int64) for each in (pages, window_pages))
    return Batch._make([*integers, temperatures, *tables])
