"""Generation on the fast path: continuous batching over a paged KV cache."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import torch

from rollwise.algorithms.distribution import TopKTopP
from rollwise.config import RolloutConfig
from rollwise.device.accelerator import Accelerator
from rollwise.engines.embedded.cache import attach_cache
from rollwise.engines.embedded.decoder import IDLE, Decoder
from rollwise.engines.embedded.endings import Endings
from rollwise.engines.embedded.prefix_scheduler import PrefixScheduler
from rollwise.engines.embedded.probe import DecodeProbe
from rollwise.engines.embedded.projections import Projections
from rollwise.engines.embedded.requests import Request, Row
from rollwise.engines.embedded.routes import RouteCache
from rollwise.engines.embedded.sampler import Sampler
from rollwise.engines.embedded.scheduler import Scheduler
from rollwise.engines.embedded.sizing import cache_size
from rollwise.engines.embedded.states import StateCache
from rollwise.engines.embedded.windows import WindowPool
from rollwise.model.attention import use_our_attention
from rollwise.model.layers import install_runners
from rollwise.model.routing import Routers
from rollwise.model.support import AttentionLayer, DeltaLayer


class _Burst(NamedTuple):
    """Decode steps that were launched, and whose tokens the host has not read yet."""

    rows: list[tuple[Request, Row]]
    draws: Callable[[], Awaitable[list[torch.Tensor]]]  # tokens and log-probs, [rows, steps]


class PagedGenerator:
    """Alternates between the scheduler and the decoder, and records the tokens in the samples."""

    def __init__(
        self,
        model: Any,
        attention_layers: Sequence[AttentionLayer],
        delta_layers: Sequence[DeltaLayer],
        sampler: Sampler,
        endings: Endings,
        accelerator: Accelerator,
        rollout: RolloutConfig,
        *,
        longest_prompt: int,
        memory: float | None,
        replays_routes: bool,
        caches_prefixes: bool,
    ) -> None:
        self._endings = endings
        self._accelerator = accelerator
        self._cached_version = 0  # of the weights that computed the KV cache
        self._is_stale = False  # whether the KV cache must be dropped before the next burst
        self._unread: deque[_Burst] = deque()
        probe = DecodeProbe(model)
        use_our_attention(model)
        self.projections = Projections(model, accelerator)
        install_runners(model, accelerator)
        pages, rows, window_pages, window = cache_size(
            model,
            attention_layers,
            delta_layers,
            accelerator,
            rollout,
            longest_prompt,
            memory,
            caches_prefixes,
        )
        attach_cache(model, attention_layers, pages, window_pages, accelerator)

        def new_scheduler() -> Scheduler:
            windows = WindowPool(window_pages, window) if window_pages else None
            if caches_prefixes:
                return PrefixScheduler(pages, rows, windows, has_states=bool(delta_layers))
            return Scheduler(pages, rows, windows)

        self.scheduler = new_scheduler()
        slots = len(self.scheduler.free_states)
        self.states = StateCache(model, delta_layers, slots, accelerator) if delta_layers else None
        self._routes = None
        if replays_routes:
            self._routes = RouteCache(Routers(model), pages, accelerator.device)
        self._decoder: Decoder
        if accelerator.has_kernels:
            from rollwise.engines.embedded.graphs import GraphDecoder  # it imports Triton

            self._decoder = GraphDecoder(
                model,
                sampler,
                endings.eos_ids,
                accelerator,
                self._routes,
                self.states,
                layers=attention_layers,
                pages=pages,
                max_rows=rows,
                top_k_top_p=TopKTopP(rollout.top_k, rollout.top_p),
                caches_prefixes=caches_prefixes,
            )
        else:
            self._decoder = Decoder(
                model, sampler, endings.eos_ids, accelerator, self._routes, self.states
            )
        probe.check(self._decoder, new_scheduler)

    def rows_per_request(self, prompt_length: int, max_tokens: int) -> int:
        """Return the most samples that one request may hold, which is below 1 if none fits."""
        return self.scheduler.rows_per_request(prompt_length, max_tokens)

    def add(self, request: Request) -> None:
        """Queue a request."""
        self.scheduler.waiting.append(request)

    def drop_cache(self) -> None:
        """Forget what has been computed so far. Running rows go on from the tokens they have."""
        self._is_stale = True

    async def advance(self, version: int) -> list[Request]:
        """Launch a burst, read an earlier one, and return the requests that have ended."""
        if cancelled := self.scheduler.retire():
            return cancelled
        if not self._unread or self._can_run_ahead():
            self._unread.append(self._start(version))
            if len(self._unread) <= self._decoder.bursts_ahead:
                return []
        await self._read(self._unread.popleft(), self._cached_version)
        return self.scheduler.retire()

    def _can_run_ahead(self) -> bool:
        """Return whether another burst can start while one is unread.

        It cannot if a request would be preempted, since that needs all its tokens on the host.
        """
        scheduler = self.scheduler
        goes_on = any(r.remaining(row) for r in scheduler.running for row in r.rows)
        return goes_on and not self._is_stale and scheduler.has_room(self._decoder.burst)

    def _start(self, version: int) -> _Burst:
        scheduler, decoder = self.scheduler, self._decoder
        if self._is_stale:
            self._cached_version, self._is_stale = version, False
            scheduler.forget()
        admitted = scheduler.schedule(decoder.burst)
        decoder.prefill(admitted)
        for request in admitted:
            request.count_prefill()
        rows = [(request, row) for request in scheduler.running for row in request.rows]
        steps = min(decoder.burst, max(request.remaining(row) for request, row in rows))
        draws = zip(*decoder.decode(scheduler.running, steps), strict=True)
        for _, row in rows:
            row.unread += steps
        return _Burst(rows, self._accelerator.download([torch.stack(each, 1) for each in draws]))

    async def _read(self, burst: _Burst, version: int) -> None:
        tokens, logprobs = (column.tolist() for column in await burst.draws())
        for (request, row), ids, values in zip(burst.rows, tokens, logprobs, strict=False):
            row.unread -= len(ids)
            if row.pages:  # a row without pages was retired after the burst began
                count = len(ids) - ids.count(IDLE)
                request.record(row, ids[:count], values[:count], version, self._endings)
        if self._routes:
            rows = [(request, row) for request, row in burst.rows if row.pages]
            if rows:
                self._routes.copy_to_samples(rows)
