"""Prefill after a cached prefix: grouping it into forward passes, and attention in plain torch."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwise.device.accelerator import Accelerator
from rollwise.engines.embedded.cache import Slots, in_window_pool, slots_of
from rollwise.engines.embedded.pages import SCRATCH_STATE
from rollwise.engines.embedded.requests import Extension
from rollwise.model.attention import Scoring

MAX_PER_PASS = 16


def passes(extensions: Sequence[Extension], max_tokens: int) -> Iterator[list[Extension]]:
    """Group the extensions, in order, into forward passes. Long ones are split.

    An extension may read pages that an earlier one in its pass writes, since each layer writes
    before it reads. But one that first needs a copy, or another's state, begins a new pass.
    """
    current: list[Extension] = []
    room = max_tokens
    for extension in extensions:
        if current and (not room or len(current) == MAX_PER_PASS or _waits_for(extension, current)):
            yield current
            current, room = [], max_tokens
        while len(extension.tokens) > room:
            head, extension = _split(extension, room)
            yield [*current, head]
            current, room = [], max_tokens
        current.append(extension)
        room -= len(extension.tokens)
    if current:
        yield current


def _waits_for(extension: Extension, earlier: Sequence[Extension]) -> bool:
    if extension.page_to_copy or not extension.tokens:
        return True
    written = {slot for each in earlier for slot in (each.state_to, *each.snapshots.values())}
    touched = {extension.state_from, extension.state_to, *extension.snapshots.values()}
    return bool(written & touched - {SCRATCH_STATE})


def _split(extension: Extension, count: int) -> tuple[Extension, Extension]:
    """Return the first `count` tokens of an extension, and the rest."""
    middle = extension.start + count
    head = dataclasses.replace(
        extension,
        tokens=extension.tokens[:count],
        snapshots={n: slot for n, slot in extension.snapshots.items() if n <= middle},
    )
    rest = dataclasses.replace(
        extension,
        tokens=extension.tokens[count:],
        start=middle,
        page_to_copy=None,
        window_page_to_copy=None,
        state_from=extension.state_to,
        snapshots={n: slot for n, slot in extension.snapshots.items() if n > middle},
    )
    return head, rest


def token_inputs(extensions: Sequence[Extension], size: int) -> np.ndarray:
    """Return a pass's token ids, positions, and slots in each pool, [4, size], padded with 0."""
    inputs, row = np.zeros((4, size), np.int64), 0
    for each in extensions:
        slots = [table[each.start :] for table in _slots(each)]
        own = inputs[:, row : row + len(each.tokens)]
        own[:] = np.array([each.tokens, np.arange(each.start, each.end), *slots])
        row += len(each.tokens)
    return inputs


def _slots(extension: Extension) -> list[np.ndarray]:
    """Return the slots of an extension's whole sequence, in each of the two pools."""
    return [slots_of(table, extension.end) for table in extension.tables]


class ExtensionLayout:
    """Attention for a pass of extensions, with one SDPA call over each one's gathered keys."""

    def __init__(self, extensions: Sequence[Extension], accelerator: Accelerator) -> None:
        self._lengths = [len(each.tokens) for each in extensions]
        self._slots = [Slots(*map(accelerator.upload, _slots(each))) for each in extensions]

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
        outputs = []
        for queries, pools in zip(query.split(self._lengths), self._slots, strict=True):
            slots = pools.window if in_window_pool(module) else pools.full
            if scoring.window:
                slots = slots[-(len(queries) + scoring.window - 1) :]
            keys = module.paged_keys.index_select(0, slots).to(query.dtype)
            values = module.paged_values.index_select(0, slots).to(query.dtype)
            outputs.append(scoring.attend_at_end(queries, keys, values, sinks))
        return torch.cat(outputs)

    def gated_delta(
        self, module: Any, mixed_qkv: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """Refuse: `StoringStates` computes these layers."""
        raise NotImplementedError
