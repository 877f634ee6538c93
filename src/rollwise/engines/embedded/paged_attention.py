"""Split-KV decode attention on CUDA: planning the chunks, and launching the kernels on them."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from rollwise.engines.embedded.batch import Batch
from rollwise.engines.embedded.cache import in_window_pool
from rollwise.engines.embedded.delta_step import delta_step
from rollwise.engines.embedded.pages import PAGE, pages_for
from rollwise.engines.embedded.requests import Request
from rollwise.kernels import paged_kernels
from rollwise.kernels.overlap import launch_options
from rollwise.model.attention import Scoring
from rollwise.model.support import AttentionLayer
from rollwise.model.tile_attention import (
    LARGE_SHARED_MEMORY,
    has_room_for_large_blocks,
    has_shared_memory,
    kernel_constants,
)

PARTIALS = 16  # results per row: at most half from its trunk, and half from its own tokens
PROGRAMS = 1056  # splitting beyond about this many gains nothing
MIN_CHUNK_PAGES = 2
MERGED_HEADS = 4
NARROW_HEAD, WIDE_HEAD = 128, 256  # the widest heads of the two sets of tuned program sizes


def plan_chunks(
    requests: Sequence[Request],
    batch: Batch[np.ndarray],
    steps: int,
    layers: Sequence[AttentionLayer],
) -> tuple[np.ndarray, np.ndarray]:
    """Plan the split-KV chunks for the next `steps` decode steps. All layers follow this plan.

    Return the chunks, [chunks, 7], and the number of partial results of each row, [rows]. The
    chunks are padded to a number that depends only on the size of the batch.
    """
    kinds = {(layer.heads // layer.kv_heads, layer.key_dim) for layer in layers}
    rows_per_program = min(_lanes(queries, dim) // queries for queries, dim in kinds)
    wanted_chunks = PROGRAMS // min(layer.kv_heads for layer in layers)
    # The rows of a request read its trunk together, in sets that one program can handle.
    readers = []  # the first row and the size of each set
    rows = 0
    for request in requests:
        end = rows + len(request.rows)
        for first in range(rows, end, rows_per_program):
            readers.append((first, min(rows_per_program, end - first)))
        rows = end
    leaders, members = np.array(readers, np.int64).reshape(-1, 2).T

    # The runs of keys: first the trunks, once per set of readers, then each row's own part.
    first_rows = np.concatenate([leaders, np.arange(rows)])
    row_counts = np.concatenate([members, np.ones(rows, np.int64)])
    tables = np.concatenate([batch.trunk_tables[leaders], batch.tables[:rows]])
    own = batch.lengths[:rows] + np.minimum(batch.remaining[:rows], steps) - 1
    lengths = np.concatenate([batch.trunk_lengths[leaders], own])
    is_trunk = np.arange(len(lengths)) < len(leaders)

    # Split each run into chunks of whole pages: about PROGRAMS in all, and few enough for PARTIALS.
    even_share = -(-int(lengths.sum()) // wanted_chunks)
    min_pages = max(MIN_CHUNK_PAGES, pages_for(even_share))
    spans = np.maximum(min_pages, -(-lengths // (PAGE * PARTIALS // 2))) * PAGE
    splits = -(-lengths // spans)
    trunk_splits = np.repeat(splits[: len(leaders)], members)
    first_partials = np.concatenate([np.zeros_like(leaders), trunk_splits])

    # Each chunk is the nth of its run. The fields are those of `paged_kernels.CHUNK_FIELDS`.
    run = np.repeat(np.arange(len(lengths)), splits)
    nth = np.arange(len(run)) - (splits.cumsum() - splits)[run]
    starts = nth * spans[run]
    ends = np.minimum(starts + spans[run], lengths[run])
    fields = [first_rows[run], row_counts[run], tables[run], starts, ends]
    fields += [first_partials[run] + nth, is_trunk[run]]
    chunks = np.zeros((2 * len(batch.tokens) + wanted_chunks, len(fields)), np.int32)
    longest_first = np.argsort(starts - ends, kind="stable")
    chunks[: len(run)] = np.stack(fields, 1)[longest_first]
    counts = np.zeros(len(batch.tokens), np.int32)
    counts[:rows] = trunk_splits + splits[len(leaders) :]
    return chunks, counts


class CacheReader(abc.ABC):
    """A layout whose kernels read all keys and values from the paged cache."""

    def attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: Scoring,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Return the attention output. `key` and `value` must already be in the cache."""
        return self.read(module, query, scoring, sinks)

    @abc.abstractmethod
    def read(
        self,
        module: Any,
        query: Tensor,
        scoring: Scoring,
        sinks: Tensor | None,
        gates: Tensor | None = None,
    ) -> Tensor:
        """Return the attention of `query`, [rows, heads, head_dim], over the module's cache.

        It is multiplied by `gates`, which has the same shape.
        """


class SplitKvLayout(CacheReader):
    """Attention for one decode step over the paged cache, following a plan from `plan_chunks`."""

    def __init__(self, batch: Batch[Tensor], chunks: Tensor, counts: Tensor) -> None:
        self.batch = batch
        self._plan = (chunks, counts)

    def gated_delta(
        self, module: Any, mixed_qkv: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """Advance each row's state by one token, and return a Gated DeltaNet layer's output."""
        return delta_step(module, mixed_qkv, log_decay, beta, self.batch)

    def read(
        self,
        module: Any,
        query: Tensor,
        scoring: Scoring,
        sinks: Tensor | None,
        gates: Tensor | None = None,
    ) -> Tensor:
        """Return the attention output; see `CacheReader.read`."""
        batch = self.batch
        pages = batch.window_pages if in_window_pool(module) else batch.pages
        plan = (*self._plan, pages, batch.lengths, batch.trunk_lengths)
        tensors = (query.contiguous(), module.paged_keys, module.paged_values, *plan)
        return _attend(*tensors, sinks, gates, scoring.scale, scoring.window, scoring.softcap)


def _lanes(queries_per_kv: int, head_dim: int) -> int:
    """Return the queries per program: the query heads of one KV head, for several rows."""
    least = 16 if queries_per_kv <= 2 or head_dim > NARROW_HEAD else 32
    return max(least, triton.next_power_of_2(queries_per_kv))


def _program_size(query: Tensor, lanes: int) -> tuple[int, int, int]:
    """Return a program's keys per iteration, warps and pipeline stages.

    They were tuned on an H200, where large batches run best in small programs.
    """
    if NARROW_HEAD < query.shape[-1] <= WIDE_HEAD and has_shared_memory(query, LARGE_SHARED_MEMORY):
        return 64, 4, 2
    if query.shape[-1] > WIDE_HEAD:
        return (32, 8, 2) if has_shared_memory(query, LARGE_SHARED_MEMORY) else (16, 8, 1)
    if not has_room_for_large_blocks(query):
        return 32, 4, 1
    if len(query) <= 64 or lanes > 16:
        return 64, 4, 2
    stages = 2 if len(query) <= 256 else 5
    return 32, 2, stages


@torch.library.custom_op("rollwise::paged_attention", mutates_args=())
def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    chunks: Tensor,
    counts: Tensor,
    pages: Tensor,
    lengths: Tensor,
    trunk_lengths: Tensor,
    sinks: Tensor | None,
    gates: Tensor | None,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    rows, heads, dim = query.shape
    constants = kernel_constants(query, keys, Scoring(scale, window, softcap))
    partials = query.new_empty((rows, heads, PARTIALS, dim), dtype=torch.float32)
    lse = query.new_empty((rows, heads, PARTIALS), dtype=torch.float32)
    lanes = _lanes(heads // keys.shape[1], dim)
    step, warps, stages = _program_size(query, lanes)
    paged_kernels.attend_chunk[keys.shape[1], len(chunks)](
        query,
        keys,
        values,
        partials,
        lse,
        chunks,
        pages,
        lengths,
        trunk_lengths,
        **constants,
        PARTIALS=PARTIALS,
        PAGE=PAGE,
        BLOCK=lanes,
        STEP=step,
        num_warps=warps,
        num_stages=stages,
        **launch_options(query),
    )
    return merge_partials(query, partials, lse, counts, sinks, gates)


def merge_partials(
    query: Tensor,
    partials: Tensor,
    lse: Tensor,
    counts: Tensor,
    sinks: Tensor | None,
    gates: Tensor | None,
) -> Tensor:
    """Combine the first `counts` of each row's partial results, [rows, heads, partials, dim]."""
    rows, heads, most, dim = partials.shape
    out, width = torch.empty_like(query), max(16, triton.next_power_of_2(dim))
    paged_kernels.merge[triton.cdiv(heads, MERGED_HEADS), rows](
        partials,
        lse,
        sinks,
        gates,
        out,
        counts,
        heads,
        dim,
        width,
        most,
        MERGED_HEADS,
        num_warps=MERGED_HEADS * triton.cdiv(width, NARROW_HEAD),
        **launch_options(query),
    )
    return out


_attend.register_fake(lambda query, *_: torch.empty_like(query))
