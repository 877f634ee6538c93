"""Decoding with CUDA graphs: one per batch size, replayed in bursts without the host.

With a prefix cache, prefills are short and frequent, so they have graphs too, by number of tokens.
"""

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from rollwise.algorithms.distribution import TopKTopP
from rollwise.device.accelerator import Accelerator
from rollwise.engines.embedded.batch import ADVANCING, Batch, describe
from rollwise.engines.embedded.cache import Slots
from rollwise.engines.embedded.decoder import EXTENSION_TOKENS, Decoder, Draw
from rollwise.engines.embedded.extension_attention import PagedTileLayout, plan_tiles
from rollwise.engines.embedded.extensions import token_inputs
from rollwise.engines.embedded.fusable import can_fuse
from rollwise.engines.embedded.fused import FusedLayers
from rollwise.engines.embedded.paged_attention import SplitKvLayout, plan_chunks
from rollwise.engines.embedded.prefix_scheduler import MAX_SHARING
from rollwise.engines.embedded.requests import Extension, Request, Row
from rollwise.engines.embedded.routes import RouteCache
from rollwise.engines.embedded.sampler import Sampler
from rollwise.engines.embedded.states import StateCache
from rollwise.model.attention import Layout
from rollwise.model.support import AttentionLayer

SMALLEST_BATCH = 8
MAX_GRAPH_SETS = 4  # one for each pair of top-k and top-p; the least recently used is dropped
PREFILL_SIZES = (32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, EXTENSION_TOKENS)
EPISODE_BURST = 4  # each turn of an episode waits for about two bursts, to join and to leave
Outputs = TypeVar("Outputs", bound=tuple[Tensor, ...])


@dataclass(frozen=True)
class _Bucket(Generic[Outputs]):
    """A decode step or a prefill of one size, and the tensors from which it reads its inputs."""

    inputs: list[Tensor]  # at fixed addresses
    step: Callable[[], Outputs]

    def fill(self, arrays: Sequence[np.ndarray], accelerator: Accelerator) -> None:
        """Copy the arrays to the starts of the inputs."""
        for target, array in zip(self.inputs, arrays, strict=True):
            target[: len(array)] = accelerator.upload(array)


class GraphDecoder(Decoder):
    """A decoder that replays captured steps, and runs one burst ahead of the host.

    Top-k and top-p are part of a graph, so each pair of them has its own set of graphs.
    """

    burst, bursts_ahead = 16, 1

    def __init__(
        self,
        model: Any,
        sampler: Sampler,
        eos_ids: Collection[int],
        accelerator: Accelerator,
        routes: RouteCache | None,
        states: StateCache | None = None,
        *,
        layers: Sequence[AttentionLayer],
        pages: int,
        max_rows: int,
        top_k_top_p: TopKTopP,
        caches_prefixes: bool = False,
    ) -> None:
        """Compile and capture every batch size for `top_k_top_p`, so that no step has to."""
        super().__init__(model, sampler, eos_ids, accelerator, routes, states)
        self._layers = layers
        self._sizes = _batch_sizes(max_rows)
        self.fused = None
        if can_fuse(model, layers):
            with torch.no_grad():
                self.fused = FusedLayers(model, layers, accelerator, routes)
        self._pool = torch.cuda.graph_pool_handle()
        listed = pages * MAX_SHARING if caches_prefixes else pages
        # All graphs read their page tables from these: one for each pool.
        self._page_lists = [self._to_device(np.zeros(listed + 1, np.int64)) for _ in Slots._fields]
        self._graph_sets: dict[TopKTopP, dict[int, _Bucket[Draw]]] = {}  # least recently used first
        self._last = self._graph_set(top_k_top_p)[SMALLEST_BATCH]
        self._row_indices: dict[Row, int] = {}
        self._prefills: dict[int, _Bucket[tuple[()]]] = {}
        if caches_prefixes:
            self.burst = min(self.burst, EPISODE_BURST)
            # The launches of Gated DeltaNet's kernels depend on the sequences, so no graph fits.
            self._capture_prefills(() if states else PREFILL_SIZES)

    @torch.no_grad()
    def decode(self, requests: Sequence[Request], steps: int) -> list[Draw]:
        """Launch `steps` decode steps in the smallest graph that holds the requests' rows."""
        rows = [row for request in requests for row in request.rows]
        upload = self._accelerator.upload
        size = min(size for size in self._sizes if size >= len(rows))
        bucket = self._graph_set(requests[0].top_k_top_p)[size]
        # Rows of the unread burst come first. Only the device knows their state, so it is carried
        # over from that burst's inputs, and overwrites what the host has estimated.
        unread = upload(np.array([self._row_indices[row] for row in rows if row.unread], np.int64))
        carried = [field[unread] for field in self._last.inputs[:ADVANCING]]
        bucket.fill(self._inputs(requests, size, steps), self._accelerator)
        for target, value in zip(bucket.inputs[:ADVANCING], carried, strict=True):
            target[: len(value)] = value
        self._last = bucket
        self._row_indices = {row: index for index, row in enumerate(rows)}
        return [bucket.step() for _ in range(steps)]

    @torch.no_grad()
    def next_hidden_states(self, requests: Sequence[Request]) -> Tensor:
        """Run the kernels of one decode step outside a graph, and return the hidden states."""
        rows = sum(len(request.rows) for request in requests)
        batch, *plan = self._new_inputs(requests, max(rows, SMALLEST_BATCH))
        return self._forward(batch, SplitKvLayout(batch, *plan))[0][:rows]

    def stop_fusing(self) -> bool:
        """Decode in the model's own code from now on, and return whether that is a change."""
        if not self.fused:
            return False
        self.fused = None
        top_k_top_p = next(reversed(self._graph_sets))
        self._graph_sets.clear()
        self._pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph
        self._last = self._graph_set(top_k_top_p)[SMALLEST_BATCH]
        self._capture_prefills(list(self._prefills))
        return True

    def _extend(self, extensions: Sequence[Extension]) -> None:
        """Replay the smallest prefill graph that holds the extensions' tokens, if there is one."""
        if not self._prefills:
            super()._extend(extensions)
            return
        tokens = sum(len(each.tokens) for each in extensions)
        size = min(size for size in self._prefills if size >= tokens)
        arrays = [*token_inputs(extensions, size), *plan_tiles(extensions, size)]
        self._prefills[size].fill(arrays, self._accelerator)
        self._prefills[size].step()

    def _extension_layout(self, extensions: Sequence[Extension], size: int) -> Layout:
        tiles, counts, *tables = map(self._to_device, plan_tiles(extensions, size))
        return PagedTileLayout(tiles, counts, *self._list_pages(tables))

    def _list_pages(self, tables: Sequence[Tensor]) -> list[Tensor]:
        """Copy each pool's page tables to the start of its list, and return the lists."""
        for page_list, pages in zip(self._page_lists, tables, strict=True):
            page_list[: len(pages)] = pages
        return self._page_lists

    @torch.no_grad()
    def _capture_prefills(self, sizes: Sequence[int]) -> None:
        """Capture a prefill of each size on padding, which writes only to the scratch page."""
        for size in sorted(sizes, reverse=True):
            tokens, positions, *slots = map(self._to_device, token_inputs([], size))
            tiles, counts = map(self._to_device, plan_tiles([], size)[:2])
            layout = PagedTileLayout(tiles, counts, *self._page_lists)
            step = functools.partial(self._prefill_step, tokens, positions, Slots(*slots), layout)
            inputs = [tokens, positions, *slots, tiles, counts, *self._page_lists]
            self._prefills[size] = _Bucket(inputs, self._captured(step))

    def _prefill_step(
        self, tokens: Tensor, positions: Tensor, slots: Slots, layout: Layout
    ) -> tuple[()]:
        self._expect(slots.full)
        self._last_states(tokens, positions, slots, layout)
        return ()

    def _graph_set(self, top_k_top_p: TopKTopP) -> dict[int, _Bucket[Draw]]:
        """Return the graphs for these settings by batch size, capturing them on first use.

        The scheduler changes the settings only between batches, when no burst is unread. All sets
        share one memory pool, which is safe since each replay's outputs are copied at once.
        """
        buckets = self._graph_sets.pop(top_k_top_p, None)
        if buckets is None:
            if len(self._graph_sets) == MAX_GRAPH_SETS:
                del self._graph_sets[next(iter(self._graph_sets))]
            # Smaller graphs reuse the memory of the largest, so that one comes first.
            buckets = {size: self._bucket(size, top_k_top_p) for size in reversed(self._sizes)}
        self._graph_sets[top_k_top_p] = buckets
        return buckets

    @torch.no_grad()
    def _bucket(self, size: int, top_k_top_p: TopKTopP) -> _Bucket[Draw]:
        """Capture a step on a batch of idle rows, which write only to the scratch page."""
        batch, chunks, counts = self._new_inputs([], size)
        layout = SplitKvLayout(batch, chunks, counts)
        step = functools.partial(self._step, batch, layout, top_k_top_p)
        return _Bucket([*batch, chunks, counts], self._captured(step))

    def _new_inputs(
        self, requests: Sequence[Request], size: int
    ) -> tuple[Batch[Tensor], Tensor, Tensor]:
        """Return the batch and the attention plan for one step, on the device."""
        inputs = map(self._to_device, self._inputs(requests, size, 1))
        *row_fields, pages, window_pages, chunks, counts = inputs
        return Batch._make([*row_fields, *self._list_pages([pages, window_pages])]), chunks, counts

    def _last_states(self, tokens: Tensor, positions: Tensor, slots: Slots, layout: Any) -> Tensor:
        run = self.fused.hidden_states if self.fused else super()._last_states
        return run(tokens, positions, slots, layout)

    def _inputs(self, requests: Sequence[Request], size: int, steps: int) -> list[np.ndarray]:
        batch = describe(requests, size)
        return [*batch, *plan_chunks(requests, batch, steps, self._layers)]

    def _captured(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """Return a function that replays `step` as a CUDA graph, or `step` if it cannot be one."""
        step()  # the first call compiles
        if _waits_for_host(step):  # as some implementations of experts do
            return step
        graph = torch.cuda.CUDAGraph()
        # A capture in the middle of a run must not fail over what other threads do with CUDA.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            outputs = step()

        def replay() -> Outputs:
            graph.replay()
            return cast(Outputs, tuple(output.clone() for output in outputs))

        return replay


def _waits_for_host(step: Callable[[], object]) -> bool:
    """Run `step`, and return whether it synchronised with the host, which a graph cannot do."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _batch_sizes(max_rows: int) -> list[int]:
    """Return the batch sizes to capture, in ascending order. The last one holds `max_rows`."""
    sizes = [SMALLEST_BATCH, 16, 32, 48, 64, 96]
    for doublings in range(8):
        sizes += [size * 2**doublings for size in (128, 160, 192, 224)]
    return [size for size in sizes if size < max_rows] + [max(SMALLEST_BATCH, max_rows)]
