"""The engine over a set of vLLM replicas: balancing, weight syncs, sleep and restarts."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from typing import Protocol

from rollwise.engines import samples_to_extend
from rollwise.engines.affinity import Affinity
from rollwise.engines.vllm.client import ServerError
from rollwise.engines.vllm.completions import CompletionRequest
from rollwise.engines.vllm.replica import Replica
from rollwise.engines.vllm.servers import Servers
from rollwise.errors import RankLostError, RollwiseError
from rollwise.records import Sample, SamplingParams
from rollwise.utils.tasks import gather

GROUPS_PER_COPY = 128
LAST_WORDS_SECONDS = 2  # for a dying server to log why


class WeightTransport(Protocol):
    """Carries the learner's weights to vLLM's workers."""

    description: str
    checks_content: bool  # whether vLLM's workers vouch for what they loaded

    async def connect(self, replicas: Sequence[Replica]) -> None:
        """Prepare to send: at the start, and again whenever a replica has been replaced."""

    async def send(self, version: int) -> None:
        """Load the learner's weights into every worker of the paused servers."""

    async def release_memory(self) -> None:
        """Give back the device memory that a sync has left in torch's cache."""


class VllmEngine:
    """vLLM's replicas as one engine. A replica that is lost is restarted and synced again."""

    def __init__(
        self,
        servers: Servers,
        transport: WeightTransport,
        eos_ids: Collection[int],
        routes_shape: tuple[int, int] | None = None,
        *,
        verify: Callable[["VllmEngine"], Awaitable[None]] | None = None,
        sleep_level: int | None = None,
    ) -> None:
        """`routes_shape` is (layers, k) if samples are to record their experts.

        `verify` is called after each sync. `sleep_level` is given if the servers have sleep mode.
        """
        self.replicas, self.transport = list(servers.replicas), transport
        self.sleeps, self._sleep_level = sleep_level is not None, sleep_level
        self._servers, self._verify = servers, verify
        self._eos_ids, self._routes_shape = eos_ids, routes_shape
        # A restart syncs at any time, so whoever changes the learner's weights must hold this.
        self.weights_lock = asyncio.Lock()
        self._latest = 0  # the version of the last sync that was asked for
        # Further groups wait here, not in a server's queue, for whichever replica frees up first.
        self._groups_in_flight = asyncio.Semaphore(
            GROUPS_PER_COPY * sum(replica.copies for replica in self.replicas)
        )
        self._samples_in_flight = [0] * len(self.replicas)
        self._affinity = Affinity(len(self.replicas))
        self._version: int | None = None  # None while not every worker is known to hold it
        self._connected = False  # whether the transport is ready for these replicas
        self._mid_send = False  # whether vLLM's workers may be waiting in a collective
        self._recovering = asyncio.Lock()  # so that a lost replica is replaced only once
        self._syncing = asyncio.Lock()  # new requests wait for it

    async def generate(
        self, prompt: Sequence[int], samples: Sequence[Sample], sampling: SamplingParams
    ) -> None:
        """See `Engine.generate`."""
        samples = samples_to_extend(samples, sampling)
        parts = _split_into_requests(samples, sampling)
        requests = [
            CompletionRequest.for_samples(prompt, part, sampling, self._eos_ids, self._routes_shape)
            for part in parts
        ]
        async with self._replica_for(prompt, samples) as number:
            await gather(
                self._extend(number, request, part)
                for request, part in zip(requests, parts, strict=True)
            )

    async def score(self, tokens: Sequence[int]) -> list[tuple[str, list[float]]]:
        """Return each copy of the model's log-probabilities of `tokens[1:]`, with its server."""
        scores = await gather(replica.score(tokens) for replica in self.replicas)
        named = []
        for replica, of_copies in zip(self.replicas, scores, strict=True):
            named += [(replica.client.name, logprobs) for logprobs in of_copies]
        return named

    async def sleep(self) -> None:
        """Give up device memory until the next sync."""
        self._version = None

        async def put_to_sleep(replica: Replica) -> None:
            assert self._sleep_level
            try:
                await replica.sleep(self._sleep_level)
            except ServerError as error:
                if not (error.is_loss and self._servers.can_restart):
                    raise
                await replica.client.end_server()  # the sync will replace it

        await gather(map(put_to_sleep, self.replicas))

    async def sync(self, version: int, verify: bool = True) -> None:
        """See `Engine.sync`. It also wakes the servers."""
        self._latest = version
        async with self._recovering:
            await self._sync(verify)

    async def _sync(self, verify: bool = True) -> None:
        """Sync the latest version, and restart the replicas that are lost on the way."""
        async with self.weights_lock, self._syncing:
            while True:
                try:
                    return await self._update(self._latest, verify)
                except RankLostError:
                    raise
                except RollwiseError as error:
                    lost, cause = await self._find_lost(error)
                    if not lost:
                        raise
                # Workers that were waiting for a dead one in a collective never come back.
                await self._servers.restart(self.replicas if self._mid_send else lost, cause)

    async def _update(self, version: int, verify: bool) -> None:
        """Pause the servers, send the weights, drop the prefix cache, and resume."""
        self._version, self._mid_send = None, False
        # A new server holds the weights that it loaded by itself, so it joins only now.
        connected = self._connected and self.replicas == self._servers.replicas
        self.replicas = list(self._servers.replicas)
        self._connected = False
        # The KV cache wakes last, so that the update has its memory to work in.
        asleep = [replica for replica in self.replicas if replica.asleep]
        await gather(replica.wake("weights") for replica in asleep)
        await gather(replica.pause() for replica in self.replicas)
        self._mid_send = True
        if not connected:
            await self.transport.connect(self.replicas)
        await self.transport.send(version)
        self._connected, self._mid_send = True, False
        await gather(replica.clear_cache() for replica in self.replicas)
        self._affinity.clear()
        if asleep:
            await self.transport.release_memory()
        await gather(replica.wake("kv_cache") for replica in asleep)
        await gather(replica.resume() for replica in self.replicas)
        if verify and self._verify:
            await self._verify(self)
        self._version = version

    async def _find_lost(self, error: RollwiseError) -> tuple[list[Replica], RollwiseError]:
        """Return the launched servers that are lost, and the best explanation of `error`."""
        launched = [replica for replica in self.replicas if replica.client.process]
        if not launched:
            return [], error
        await asyncio.sleep(LAST_WORDS_SECONDS)
        faults = await gather(replica.client.fault() for replica in launched)
        lost = [replica for replica, fault in zip(launched, faults, strict=True) if fault]
        if not lost and isinstance(error, ServerError) and error.is_loss:
            lost = launched  # one hangs, and still says that it is healthy
        first_fault = next((fault for fault in faults if fault), None)
        return lost, first_fault or error

    async def _extend(
        self, number: int, request: CompletionRequest, samples: Sequence[Sample]
    ) -> None:
        """Extend the samples on this replica, or on its replacement if it is lost."""
        while True:
            # A request that outlives a sync goes on under the new weights. Not every vLLM says
            # from which token on, so all its tokens count as of the version that it began with.
            async with self._syncing:
                replica, version = self.replicas[number], self._version
            if version is None:
                raise RollwiseError("vLLM was asked to generate without a completed weight sync")
            try:
                completions = await replica.complete(request)
                break
            except ServerError as error:
                if not error.is_loss:
                    raise
                await self._recover(replica, error)
        for sample, completion in zip(samples, completions, strict=True):
            sample.extend(completion.token_ids, completion.logprobs, version)
            sample.finish = completion.finish
            sample.counts["prefill_tokens"] += completion.prefill_tokens
            if completion.routes is not None:
                sample.add_routes(completion.routes[sample.routed_tokens :])

    async def _recover(self, replica: Replica, error: ServerError) -> None:
        async with self._recovering:
            if replica in self._servers.replicas:  # or another request has seen to it
                await self._servers.restart([replica], error)
                await self._sync()

    @contextlib.asynccontextmanager
    async def _replica_for(
        self, prompt: Sequence[int], samples: Sequence[Sample]
    ) -> AsyncIterator[int]:
        """Yield the number of the replica that served the episode's last turn.

        Any other request gets the replica with the fewest samples for each copy of the model.
        """
        in_flight = self._samples_in_flight
        async with self._groups_in_flight:
            number = self._affinity.follow(prompt, samples)
            if number is None:
                loads = [in_flight[i] / replica.copies for i, replica in enumerate(self.replicas)]
                number = loads.index(min(loads))
            in_flight[number] += len(samples)
            try:
                yield number
            finally:
                in_flight[number] -= len(samples)
            self._affinity.remember(prompt, samples, number)


def _split_into_requests(
    samples: Sequence[Sample], sampling: SamplingParams
) -> list[Sequence[Sample]]:
    """Samples share a request, with n > 1, only if they are new, random and seeded in a row."""
    if not samples:
        return []
    are_new = not any(sample.token_ids for sample in samples)
    are_in_a_row = all(sample.seed == samples[0].seed + i for i, sample in enumerate(samples))
    if are_new and are_in_a_row and sampling.temperature:
        return [samples]
    return [[sample] for sample in samples]
