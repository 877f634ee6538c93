"""The paged KV cache, and the attention layouts that fill and read it with plain torch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwise.accelerator import Accelerator
from rollwise.engines.embedded.batch import Batch
from rollwise.engines.embedded.scheduler import PAGE
from rollwise.model.attention import Layout, Scoring
from rollwise.model.fit import AttentionShape


def page_bytes(shape: AttentionShape, dtype: torch.dtype) -> int:
    return 2 * len(shape.layers) * PAGE * shape.kv_heads * shape.head_dim * dtype.itemsize


def attach_cache(model: Any, shape: AttentionShape, pages: int, accelerator: Accelerator) -> None:
    """Give each attention module `paged_keys` and `paged_values`, [slots, kv_heads, head_dim].

    Indexing one shared cache by layer number would compile each layer separately.
    """
    size = ((pages + 1) * PAGE, shape.kv_heads, shape.head_dim)
    for name in shape.layers:
        for buffer in ("paged_keys", "paged_values"):
            # Left untouched, so that a CPU commits only the pages that get used.
            cache = torch.empty(size, dtype=accelerator.dtype, device=accelerator.device)
            cache[:PAGE] = 0
            model.get_submodule(name).register_buffer(buffer, cache, persistent=False)


def slots_of(pages: list[int], length: int) -> np.ndarray:
    return (np.array(pages, np.int64)[:, None] * PAGE + np.arange(PAGE)).ravel()[:length]


def slots_in(pages: Tensor, tables: Tensor, offsets: Tensor) -> Tensor:
    return pages[tables + offsets // PAGE] * PAGE + offsets % PAGE


class Caching:
    """Writes each token's key and value to its slot, then lets another layout attend."""

    def __init__(self, slots: Tensor, layout: Layout) -> None:
        self._slots, self._layout = slots, layout

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        module.paged_keys[self._slots] = key.to(module.paged_keys.dtype)
        module.paged_values[self._slots] = value.to(module.paged_values.dtype)
        return self._layout.attend(module, query, key, value, scoring)


class GatherLayout:
    """One decode step, by gathering every row's keys and values into a padded batch."""

    def __init__(self, batch: Batch[Tensor]) -> None:
        trunk = batch.trunk_lengths[:, None]
        self._last = trunk + (batch.lengths[:, None] - 1).clamp(min=0)
        self._positions = torch.arange(int(self._last.max()) + 1, device=trunk.device)
        # Padding repeats the last slot: an unwritten one could hold a NaN, which no mask removes.
        places = self._positions.minimum(self._last)
        shared = places < trunk
        tables = torch.where(shared, batch.trunk_tables[:, None], batch.tables[:, None])
        self._slots = slots_in(batch.pages, tables, torch.where(shared, places, places - trunk))

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        keys, values = (
            cache.index_select(0, self._slots.ravel())
            .unflatten(0, self._slots.shape)
            .transpose(1, 2)
            for cache in (module.paged_keys, module.paged_values)
        )
        visible = scoring.visible(self._last, self._positions)[:, None, None]
        # The query heads that share a key head act as that head's tokens.
        grouped = query.unflatten(1, (key.shape[1], -1))
        return scoring.attend(grouped, keys, values, visible).flatten(1, 2)
