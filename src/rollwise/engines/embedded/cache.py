"""The paged KV cache, and the attention layouts that write and read it in plain torch.

A slot is the place of one token in the cache: page * PAGE + the offset within the page.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollwise.device import internals
from rollwise.device.accelerator import Accelerator
from rollwise.engines.embedded.batch import Batch
from rollwise.engines.embedded.pages import PAGE
from rollwise.engines.embedded.states import step_states
from rollwise.model.attention import Layout, Scoring
from rollwise.model.support import AttentionLayer


class Slots(NamedTuple):
    """Where some tokens are cached. Without a window pool, only `full` counts."""

    full: Tensor
    window: Tensor


def in_window_pool(module: Any) -> bool:
    """Return whether an attention module has its keys and values in the window pool."""
    return getattr(module, "uses_window_pool", False)


def page_bytes(layers: Sequence[AttentionLayer], dtype: torch.dtype) -> int:
    """Return the size of one page of keys and values, over all layers."""
    keys = sum(layer.kv_heads * layer.key_dim for layer in layers if not layer.keys_from)
    return 2 * PAGE * keys * dtype.itemsize


def attach_cache(
    model: Any,
    layers: Sequence[AttentionLayer],
    pages: int,
    window_pages: int,
    accelerator: Accelerator,
) -> None:
    """Give each attention module `paged_keys` and `paged_values`, [slots, kv_heads, head_dim].

    Each module has its own tensors, since indexing one shared cache by layer number would make
    torch compile each layer separately. One that reads another's keys has `writes_cache` off.
    Layers with a sliding window have `window_pages`, unless that is 0.
    """
    for layer in layers:
        module = model.get_submodule(layer.name)
        module.writes_cache = layer.keys_from is None
        module.uses_window_pool = bool(window_pages and layer.scoring.window)
        count = window_pages if module.uses_window_pool else pages
        for buffer in ("paged_keys", "paged_values"):
            if layer.keys_from:
                cache = getattr(model.get_submodule(layer.keys_from), buffer)
            else:
                # It is left uninitialised, so that a CPU commits only the pages that get used.
                size = ((count + 1) * PAGE, layer.kv_heads, layer.key_dim)
                cache = torch.empty(size, dtype=accelerator.dtype, device=accelerator.device)
                cache[:PAGE] = 0
            # As a registered buffer its size, which differs from run to run, would be compiled in.
            setattr(module, buffer, accelerator.varying(cache))


def cache_tensors(model: Any, of_window_pool: bool) -> list[Tensor]:
    """Return the keys and the values of the layers in one of the two pools."""
    in_pool = (module for module in model.modules() if in_window_pool(module) == of_window_pool)
    writers = [module for module in in_pool if getattr(module, "writes_cache", False)]
    return [cache for module in writers for cache in (module.paged_keys, module.paged_values)]


def copy_page(caches: Sequence[Tensor], source: int, target: int) -> None:
    """Copy one page to another, in tensors that have an entry for each slot."""
    if caches and source != target:  # evicting the source may have made it the target
        targets = [cache.narrow(0, target * PAGE, PAGE) for cache in caches]
        internals.copy_all(targets, [cache.narrow(0, source * PAGE, PAGE) for cache in caches])


def slots_of(pages: list[int], length: int) -> np.ndarray:
    """Return the slots of the first `length` tokens of a page table, [length]."""
    return (np.array(pages, np.int64)[:, None] * PAGE + np.arange(PAGE)).ravel()[:length]


def slots_in(pages: Tensor, tables: Tensor, offsets: Tensor) -> Tensor:
    """Return the slot of the token at each offset, for the page tables that start at `tables`."""
    return pages[tables + offsets // PAGE] * PAGE + offsets % PAGE


class Caching:
    """An attention layout that writes keys and values to the cache, then delegates to another."""

    def __init__(self, slots: Slots, layout: Layout) -> None:
        self._slots, self._layout = slots, layout

    def attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: Scoring,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Store each token's key and value in its slot, and return the attention output."""
        if module.writes_cache:
            slots = self._slots.window if in_window_pool(module) else self._slots.full
            module.paged_keys[slots] = key.to(module.paged_keys.dtype)
            module.paged_values[slots] = value.to(module.paged_values.dtype)
        return self._layout.attend(module, query, key, value, scoring, sinks)

    def gated_delta(
        self, module: Any, mixed_qkv: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """Return a Gated DeltaNet layer's output. The other layout keeps the states."""
        return self._layout.gated_delta(module, mixed_qkv, log_decay, beta)


class GatherLayout:
    """Attention for one decode step, by gathering keys and values into padded batches.

    The trunks form one batch, in which each is read once for all its rows. The rows' own tokens
    form another. One softmax spans both.
    """

    def __init__(self, batch: Batch[Tensor]) -> None:
        self._batch = batch
        _, trunks, counts = batch.trunk_tables.unique_consecutive(
            return_inverse=True, return_counts=True
        )
        first_rows = counts.cumsum(0) - counts
        self._rows_per_trunk = int(counts.max())
        rows = torch.arange(len(trunks), device=trunks.device)
        # The index of each row once every trunk is padded to the same number of rows.
        self._padded_rows = trunks * self._rows_per_trunk + rows - first_rows[trunks]

        @functools.cache
        def padded_slots(of_window_pool: bool) -> tuple[Tensor, Tensor]:
            pages = batch.window_pages if of_window_pool else batch.pages
            of_trunks = (batch.trunk_tables[first_rows], batch.trunk_lengths[first_rows])
            return _padded_slots(pages, *of_trunks), _padded_slots(
                pages, batch.tables, batch.lengths
            )

        self._slots = padded_slots

        forks = batch.trunk_lengths[:, None]
        self._last = forks + (batch.lengths[:, None] - 1).clamp(min=0)
        shared, own = (torch.arange(s.shape[1], device=forks.device) for s in padded_slots(False))
        # Padding gets a position after the query's, so the causal mask hides it.
        self._positions = torch.cat([shared.where(shared < forks, self._last + 1), forks + own], 1)

    def attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: Scoring,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Return the attention of `query`, [rows, heads, head_dim], over each row's cache."""
        # Grouped-query attention: [rows, kv_heads, queries per KV head, head_dim].
        grouped = query.float().unflatten(1, (key.shape[1], -1))
        trunk, own = (_by_head(each, key.shape[1]) for each in self._slots(in_window_pool(module)))
        scores = [
            self._with_trunks(grouped, _gather(module.paged_keys, trunk).mT),
            grouped @ _gather(module.paged_keys, own).mT,
        ]
        visible = scoring.visible(self._last, self._positions)[:, None, None]
        sinks = None if sinks is None else sinks.view(grouped.shape[1:3])
        weights = scoring.weights(torch.cat(scores, -1), visible, sinks)
        of_trunk, of_own = weights.split([trunk.shape[-1], own.shape[-1]], -1)
        output = self._with_trunks(of_trunk, _gather(module.paged_values, trunk))
        output += of_own @ _gather(module.paged_values, own)
        return output.flatten(1, 2).to(query.dtype)

    def gated_delta(
        self, module: Any, mixed_qkv: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """Advance each row's state by one token, and return a Gated DeltaNet layer's output."""
        return step_states(module, mixed_qkv, log_decay, beta, self._batch)

    def _with_trunks(self, rows: Tensor, trunks: Tensor) -> Tensor:
        """Multiply each row, [rows, kv_heads, group, m], by its trunk, [trunks, kv_heads, m, n]."""
        padded = rows.new_zeros(len(trunks) * self._rows_per_trunk, *rows.shape[1:])
        padded = padded.index_copy_(0, self._padded_rows, rows).unflatten(0, (len(trunks), -1))
        results = torch.einsum("trhsm,thmn->trhsn", padded, trunks)
        return results.flatten(0, 1).index_select(0, self._padded_rows)


def _padded_slots(pages: Tensor, tables: Tensor, lengths: Tensor) -> Tensor:
    """Return the slots of each page table, [tables, longest length].

    Padding points to a scratch slot. An unwritten slot could hold a NaN, which no mask removes.
    """
    offsets = torch.arange(max(1, int(lengths.max())), device=pages.device)
    inside = offsets < lengths[:, None]
    return slots_in(pages, tables[:, None] * inside, offsets * inside)


def _by_head(slots: Tensor, heads: int) -> Tensor:
    """Return the index of each head of each slot in a flattened cache, [batch, kv_heads, slots]."""
    return slots[:, None] * heads + torch.arange(heads, device=slots.device)[:, None]


def _gather(cache: Tensor, index: Tensor) -> Tensor:
    """Return the cache's entries at `index` in float32, [batch, kv_heads, slots, head_dim]."""
    return cache.flatten(0, 1).index_select(0, index.ravel()).unflatten(0, index.shape).float()
