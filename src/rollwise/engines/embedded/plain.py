"""Generation on the plain path: batches across prompts, on the model's own code and cache."""

import asyncio
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from rollwise.device.accelerator import Accelerator
from rollwise.engines.embedded.endings import Endings
from rollwise.engines.embedded.plain_batch import Entry, PlainBatch
from rollwise.engines.embedded.requests import Request
from rollwise.engines.embedded.sampler import Sampler
from rollwise.errors import RollwiseError
from rollwise.model.cached_batch import CachedBatch
from rollwise.model.padding_probe import PaddingSupport
from rollwise.model.routing import Routers

MAX_ROWS = 1024
DEFAULT_SHARE = 0.5  # of the memory that is free when a batch starts
CACHE_COPIES = 2  # the model copies its cache as it grows, and as rows leave
BYTES_PER_LOGIT = 16  # with the sampler's copies
BYTES_PER_HIDDEN_UNIT = 128  # a rough figure for one layer's activations
PAUSE_SECONDS = 0.001  # after a burst on a device; other tasks need several turns of the loop


class PlainGenerator:
    """Chooses which rows decode together, and runs one such batch at a time.

    Rows cannot join a model's own cache. So waiting rows are let in by starting a new batch, with
    the running ones computed again, once that at least doubles the batch.
    """

    def __init__(
        self,
        model: Any,
        padding: PaddingSupport,
        sampler: Sampler,
        endings: Endings,
        accelerator: Accelerator,
        *,
        memory: float | None,
        replays_routes: bool,
    ) -> None:
        """Measure the model's cache. Each batch is sized later, by its own rows' lengths."""
        self._model, self._padding, self._accelerator = model, padding, accelerator
        self._memory = memory
        self._cache_bytes_per_row, self._cache_bytes_per_token = _measure_cache(model, padding)
        self._new_batch = functools.partial(
            PlainBatch,
            model=model,
            padding=padding,
            sampler=sampler,
            endings=endings,
            accelerator=accelerator,
            routers=Routers(model) if replays_routes else None,
        )
        self._requests: list[Request] = []  # the oldest first
        self._batch: PlainBatch | None = None
        self._room = 0.0  # bytes for the batch
        self._most_room = math.inf  # lowered after running out of memory

    def rows_per_request(self, prompt_length: int, max_tokens: int) -> int:
        """Return the most samples that one request may hold. They need not share a batch."""
        return MAX_ROWS

    def add(self, request: Request) -> None:
        """Queue a request."""
        self._requests.append(request)

    def drop_cache(self) -> None:
        """Forget what the old weights computed. Running rows go on from the tokens they have."""
        self._batch = None

    async def advance(self, version: int) -> list[Request]:
        """Do one short piece of work, and return the requests that have ended."""
        if entries := [each for r in self._requests for each in _open_entries(r)]:
            self._work(entries, version)
        ended = {request for request in self._requests if not _open_entries(request)}
        in_order = [request for request in self._requests if request in ended]
        self._requests = [request for request in self._requests if request not in ended]
        if not self._requests:
            self._batch = None  # the learner needs the memory
        await asyncio.sleep(0 if self._accelerator.is_cpu else PAUSE_SECONDS)
        return in_order

    def _work(self, entries: list[Entry], version: int) -> None:
        # A batch is put back only if all goes well, since a failure leaves its cache half written.
        batch, self._batch = self._batch, None
        chosen = batch.entries if batch else entries
        try:
            if not batch or not batch.shed_rows() or self._can_double(batch, entries):
                batch = None  # its memory is free for the next
                self._room = min(self._free_room(), self._most_room)
                chosen = self._choose(entries)
                batch = self._new_batch(chosen)
            batch.advance(version)
            self._batch = batch
        except torch.OutOfMemoryError:
            if len(chosen) == 1:
                raise RollwiseError(
                    "out of device memory while generating a single response; lower "
                    "rollout.max_tokens or data.max_prompt_tokens"
                ) from None
            self._most_room = min(self._room, len(chosen) * self._row_bytes(*_extent(chosen))) / 2

    def _can_double(self, batch: PlainBatch, entries: list[Entry]) -> bool:
        doubled = 2 * len(batch.running)
        return len(entries) >= doubled and len(self._choose(entries)) >= doubled

    def _choose(self, entries: list[Entry]) -> list[Entry]:
        """Return the oldest row, and as many of those that can share its batch as fit in memory."""
        oldest, *others = entries
        stage = self._padding.rotary.count
        if self._padding.decoding.pads:
            others = [each for each in others if stage(each.length) == stage(oldest.length)]
        else:
            others = [each for each in others if each.length == oldest.length]
        chosen, width, steps = [oldest], oldest.length, oldest.remaining
        for each in others[: MAX_ROWS - 1]:
            width, steps = max(width, each.length), max(steps, each.remaining)
            if (len(chosen) + 1) * self._row_bytes(width, steps) > self._room:
                break
            chosen.append(each)
        return chosen

    def _row_bytes(self, width: int, steps: int) -> float:
        """Estimate the most memory that a row takes, if it starts at `width` and makes `steps`."""
        decoding = self._padding.decoding
        vocabulary, hidden = self._model.get_input_embeddings().weight.shape
        cache = self._cache_bytes_per_row + self._cache_bytes_per_token * (width + steps)
        at_once = width if decoding.caches else width + steps
        activations = 0 if decoding.chunks_prefill else at_once * hidden * BYTES_PER_HIDDEN_UNIT
        return CACHE_COPIES * cache + vocabulary * BYTES_PER_LOGIT + activations

    def _free_room(self) -> float:
        free = self._accelerator.free_memory()
        if not self._memory:
            return free * DEFAULT_SHARE
        weights = sum(parameter.nbytes for parameter in self._model.parameters())
        return min(free, self._memory * self._accelerator.device_memory() - weights)


def _open_entries(request: Request) -> list[Entry]:
    entries = (Entry(request, row) for row in request.rows)
    return [each for each in entries if each.is_open]


def _extent(entries: Sequence[Entry]) -> tuple[int, int]:
    """Return the width of a batch, and the most steps that it can make."""
    return max(each.length for each in entries), max(each.remaining for each in entries)


def _measure_cache(model: Any, padding: PaddingSupport) -> tuple[float, float]:
    """Return the bytes that the model's cache takes for each row, and for each of its tokens."""
    short, long = 2, 4
    sizes = []
    for length in (short, long):
        batch = CachedBatch(model, padding.decoding, [[0] * length])
        batch.read(length)
        sizes.append(batch.cache_bytes)
    per_token = (sizes[1] - sizes[0]) / (long - short)
    return sizes[0] - short * per_token, per_token
