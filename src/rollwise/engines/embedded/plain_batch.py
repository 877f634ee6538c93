"""One batch of the plain path, from its prefill until its last row has left."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rollwise.device.accelerator import Accelerator
from rollwise.engines.embedded.endings import Endings
from rollwise.engines.embedded.requests import Request, Row
from rollwise.engines.embedded.sampler import Sampler
from rollwise.model.cached_batch import CachedBatch
from rollwise.model.padding_probe import PaddingSupport
from rollwise.model.routing import Routers

DEVICE_BURST, CPU_BURST = 4, 1  # decode steps before the host reads their tokens
MIN_CHUNK = 8  # columns of prefill
# All but cuDNN, which builds a plan for every new shape, and so for every decode step.
_ATTENTION_BACKENDS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]


class Entry(NamedTuple):
    """A row, with the request that it belongs to."""

    request: Request
    row: Row

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the response so far."""
        return len(self.request.prompt) + len(self.row.sample.token_ids)

    @property
    def remaining(self) -> int:
        """The number of tokens that it may still sample."""
        return self.request.remaining(self.row)

    @property
    def is_open(self) -> bool:
        """Whether it has neither ended nor been cancelled."""
        return not self.row.sample.finish and not self.request.done.done()


class PlainBatch:
    """Rows that decode together on the model's own cache. Rows leave it, and none can join.

    All are in one rotary stage. A row that outgrows the stage leaves, to go on in a later batch.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        model: Any,
        padding: PaddingSupport,
        sampler: Sampler,
        endings: Endings,
        accelerator: Accelerator,
        routers: Routers | None,
    ) -> None:
        self._model, self._padding, self._sampler = model, padding, sampler
        self._endings, self._accelerator, self._routers = endings, accelerator, routers
        self.entries = list(entries)  # one for each row of the cache, even if it has ended
        self._stage_end = int(padding.rotary.end(entries[0].length))
        # The most tokens that each row may still sample in this batch.
        self._steps_left = np.array(
            [min(each.remaining, self._stage_end + 1 - each.length) for each in entries]
        )
        sequences = [(*request.prompt, *row.sample.token_ids) for request, row in entries]
        self._copies: list[int] | None = None  # for each row, which distinct sequence it starts as
        if padding.decoding.selects_rows:  # then a prompt is computed once for its group
            distinct: dict[tuple[int, ...], int] = {}
            self._copies = [distinct.setdefault(ids, len(distinct)) for ids in sequences]
            sequences = list(distinct)
        computed = set()
        for (_, row), index in zip(entries, self._copies or range(len(entries)), strict=True):
            if index not in computed:
                computed.add(index)
                row.sample.counts["prefill_tokens"] += len(sequences[index]) - 1
        self._cached = CachedBatch(model, padding.decoding, sequences)
        # Some models have masks of a fixed size, which padding must not outgrow.
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        if self._cached.width <= context:
            self._steps_left = self._steps_left.clip(max=context + 1 - self._cached.width)
        self._routes: list[Tensor] = []  # of the latest columns: [rows, columns, layers, k]

    @property
    def running(self) -> list[int]:
        """The indices of the entries that go on in this batch."""
        return [i for i, each in enumerate(self.entries) if each.is_open and self._steps_left[i]]

    def shed_rows(self) -> bool:
        """Drop the rows that do not go on, if the cache allows it. Return whether to continue.

        Otherwise they idle, until they are the majority or one of them reaches its limit.
        """
        running = self.running
        if not running or len(running) == len(self.entries):
            return bool(running)
        if not self._padding.decoding.selects_rows:
            return 2 * len(running) >= len(self.entries) and bool(self._steps_left.all())
        if self._copies is None:
            self._cached.select(running)
        else:  # the prefill is not over
            self._copies = [self._copies[i] for i in running]
        self.entries = [self.entries[i] for i in running]
        self._steps_left = self._steps_left[running]
        return True

    def advance(self, version: int) -> None:
        """Compute one chunk of the prefill, or decode a burst and record it in the samples."""
        chunk = max(MIN_CHUNK, self._accelerator.efficient_tokens // self._cached.rows)
        pinned = self._padding.rotary.pinned(self._model, [self._stage_end])
        with pinned, sdpa_kernel(_ATTENTION_BACKENDS):
            if self._padding.decoding.chunks_prefill and self._cached.unread > chunk:
                self._read(chunk)
            else:
                burst = CPU_BURST if self._accelerator.is_cpu else DEVICE_BURST
                self._record(*self._decode(min(burst, self._steps_left.min())), version)

    def _decode(self, steps: int) -> tuple[Tensor, Tensor]:
        """Sample `steps` tokens for each row. Return them and their log-probs, [rows, steps]."""
        upload = self._accelerator.upload
        samples = [row.sample for _, row in self.entries]
        seeds = upload(np.array([sample.seed for sample in samples], np.int64))
        offsets = upload(np.array([len(sample.token_ids) for sample in samples]))
        requests = [request for request, _ in self.entries]
        temperatures = upload(np.array([r.sampling.temperature for r in requests], np.float32))
        cuts = [request.top_k_top_p for request in requests]
        rows_by_cut = {cut: upload(np.flatnonzero([c == cut for c in cuts])) for cut in set(cuts)}

        tokens = seeds.new_empty(len(samples), steps)
        logprobs = temperatures.new_empty(len(samples), steps)
        for step in range(steps):
            logits = self._next_logits()
            for cut, rows in rows_by_cut.items():
                tokens[rows, step], logprobs[rows, step] = self._sampler(
                    logits[rows], cut, temperatures[rows], seeds[rows], offsets[rows] + step
                )
            self._cached.append(tokens[:, step])
        return tokens, logprobs

    def _next_logits(self) -> Tensor:
        """Return the logits of each row's next token. The first call ends the prefill."""
        logits = self._read(self._cached.unread)
        if self._copies is not None:
            self._cached.select(self._copies)
            logits = logits[self._copies]
            self._routes = [routes[self._copies] for routes in self._routes]
            self._copies = None
        return logits

    def _read(self, columns: int) -> Tensor:
        """Run the model over the next columns, and note their experts if routes are replayed."""
        if self._routers:
            size = (self._cached.rows, columns, *self._routers.shape)
            routes = torch.zeros(size, dtype=torch.int16, device=self._accelerator.device)
            self._routers.listener = functools.partial(_note_experts, routes)
            if not self._padding.decoding.caches:  # this pass covers the earlier columns again
                self._routes.clear()
            self._routes.append(routes)
        return self._cached.read(columns)

    def _record(self, tokens: Tensor, logprobs: Tensor, version: int) -> None:
        ids, values = tokens.tolist(), logprobs.tolist()
        routes = torch.cat(self._routes, 1).cpu().numpy() if self._routes else None
        steps = tokens.shape[1]
        for index in self.running:
            entry = self.entries[index]
            read = entry.length + steps - 1  # the tokens of this row that the model has seen
            entry.request.record(entry.row, ids[index], values[index], version, self._endings)
            if routes is not None:
                sample, first = entry.row.sample, read - routes.shape[1]
                new = routes[index, sample.routed_tokens - first : entry.length - 1 - first]
                sample.add_routes(new.copy())
        self._routes = []
        self._steps_left -= steps


def _note_experts(routes: Tensor, layer: int, experts: Tensor) -> None:
    routes[:, :, layer] = experts.unflatten(0, routes.shape[:2])
