"""Attention for a pass of extensions on CUDA, which reads the cached pages in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwise.engines.embedded.cache import in_window_pool
from rollwise.engines.embedded.extensions import MAX_PER_PASS
from rollwise.engines.embedded.paged_attention import CacheReader, merge_partials
from rollwise.engines.embedded.pages import PAGE, SCRATCH_PAGE
from rollwise.engines.embedded.requests import Extension
from rollwise.kernels import paged_kernels
from rollwise.kernels.overlap import launch_options
from rollwise.model.attention import Scoring
from rollwise.model.tile_attention import TILE, kernel_constants, tuning_for

PROGRAMS = 264  # two for each multiprocessor of an H200; with fewer, the keys are split
MAX_SPLITS = 8


def plan_tiles(extensions: Sequence[Extension], size: int) -> list[np.ndarray]:
    """Plan a pass that is padded to `size` tokens.

    Return its tiles, [tiles, 4], whose number depends only on `size`; the most partial results of
    each token, [size]; the page tables, one after another; and their twins.
    """
    tiles = np.zeros((size // TILE + MAX_PER_PASS, 4), np.int32)
    pages, window_pages = [SCRATCH_PAGE], [SCRATCH_PAGE]  # so that neither is empty
    row = tile = 0
    for each in extensions:
        for start in range(each.start, each.end, TILE):
            count = min(TILE, each.end - start)
            tiles[tile] = row, count, start, len(pages)  # as `paged_kernels.TILE_FIELDS` lists them
            row, tile = row + count, tile + 1
        pages += each.pages
        window_pages += each.window_pages
    counts = np.where(np.arange(size) < row, MAX_SPLITS, 0).astype(np.int32)
    return [tiles, counts, np.array(pages, np.int64), np.array(window_pages, np.int64)]


class PagedTileLayout(CacheReader):
    """Attention over the paged cache for many tokens of a few sequences, from `plan_tiles`."""

    def __init__(self, tiles: Tensor, counts: Tensor, pages: Tensor, window_pages: Tensor) -> None:
        self._plan, self._pages, self._window_pages = (tiles, counts), pages, window_pages

    def read(
        self,
        module: Any,
        query: Tensor,
        scoring: Scoring,
        sinks: Tensor | None,
        gates: Tensor | None = None,
    ) -> Tensor:
        """Return the attention output; see `CacheReader.read`."""
        pages = self._window_pages if in_window_pool(module) else self._pages
        tensors = (query.contiguous(), module.paged_keys, module.paged_values, *self._plan, pages)
        return _attend(*tensors, sinks, gates, scoring.scale, scoring.window, scoring.softcap)

    def gated_delta(
        self, module: Any, mixed_qkv: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """Refuse: `StoringStates` computes these layers."""
        raise NotImplementedError


@torch.library.custom_op("rollwise::extension_attention", mutates_args=())
def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    tiles: Tensor,
    counts: Tensor,
    pages: Tensor,
    sinks: Tensor | None,
    gates: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    tokens, heads, dim = query.shape
    block, step, warps, stages = tuning_for(query).forward
    wanted = max(1, PROGRAMS // (heads * -(-tokens // block)))
    splits = min(MAX_SPLITS, 2 ** (wanted.bit_length() - 1))  # each number is compiled apart
    partials = query.new_empty((tokens, heads, splits, dim), dtype=torch.float32)
    lse = query.new_empty((tokens, heads, splits), dtype=torch.float32)
    paged_kernels.attend_tile[heads, splits, len(tiles) * (TILE // block)](
        query,
        keys,
        values,
        partials,
        lse,
        tiles,
        pages,
        **kernel_constants(query, keys, Scoring(scale, window, softcap)),
        PARTIALS=splits,
        PAGE=PAGE,
        TILE=TILE,
        BLOCK=block,
        STEP=step,
        num_warps=warps,
        num_stages=stages,
        **launch_options(query),
    )
    return merge_partials(query, partials, lse, counts, sinks, gates)


_attend.register_fake(lambda query, *_: torch.empty_like(query))
