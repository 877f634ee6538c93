"""The engine over a set of vLLM replicas: balancing, weight syncs, and sleep."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence

from torch import Tensor

from rollwise.config import Config
from rollwise.engines import require_names
from rollwise.engines.vllm.completions import Ask
from rollwise.engines.vllm.replica import Replica
from rollwise.engines.vllm.transports import Transport, Weights
from rollwise.errors import RollwiseError
from rollwise.records import Sample, unfinished
from rollwise.tasks import gather

GROUPS_PER_COPY = 128
LAST_WORDS_SECONDS = 2


class VllmEngine:
    def __init__(
        self,
        replicas: Sequence[Replica],
        transport: Transport,
        rename: Callable[[Mapping[str, Tensor]], Weights],
        names: Collection[str],
        eos_ids: Collection[int],
        config: Config,
    ) -> None:
        """`rename` turns the weights called `names` into those of the checkpoint."""
        self.replicas, self.transport = replicas, transport
        self._names = names
        self._rename, self._eos_ids, self._rollout = rename, eos_ids, config.rollout
        # Further groups wait here, not in a server's queue, for whichever replica frees up first.
        self._groups_in_flight = asyncio.Semaphore(
            GROUPS_PER_COPY * sum(r.copies for r in replicas)
        )
        self._version: int | None = None  # None while not every worker is known to hold it
        self._asleep, self._syncing = False, asyncio.Lock()

    async def generate(
        self, prompt: Sequence[int], samples: Sequence[Sample], max_tokens: int, temperature: float
    ) -> None:
        samples = unfinished(samples, max_tokens)
        first = samples[0].seed if samples else 0
        # vLLM takes one request for all only if they are new, random and seeded in a row.
        alike = all(s.seed == first + i and not s.token_ids for i, s in enumerate(samples))
        parts = [samples] if alike and temperature and samples else [[s] for s in samples]
        async with self._least_loaded(len(samples)) as replica:
            await gather(self._extend(replica, prompt, p, max_tokens, temperature) for p in parts)

    async def score(self, tokens: Sequence[int]) -> list[tuple[str, list[float]]]:
        """The log-probabilities of `tokens[1:]` from each copy of the model, with its server."""
        scores = await gather(replica.score(tokens) for replica in self.replicas)
        pairs = zip(self.replicas, scores, strict=True)
        return [(replica.client.name, one) for replica, copies in pairs for one in copies]

    async def sleep(self) -> None:
        """Give up device memory until the next `load_weights`."""
        self._asleep, self._version = True, None
        await gather(replica.sleep() for replica in self.replicas)

    async def load_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        # A worker notices a missing parameter, but not a missing part of a fused one.
        require_names(weights, self._names)
        try:
            async with self._syncing:
                await self._update(weights, version)
        except RollwiseError:
            if any(replica.client.process for replica in self.replicas):
                await asyncio.sleep(LAST_WORDS_SECONDS)  # a server's death explains more
                self.check_alive()
            raise

    def check_alive(self) -> None:
        for replica in self.replicas:
            replica.client.check_alive()

    async def _update(self, weights: Mapping[str, Tensor], version: int) -> None:
        self._version = None
        # The KV cache wakes last, so that the update has its memory to work in.
        if self._asleep:
            await gather(replica.wake("weights") for replica in self.replicas)
        await gather(replica.pause() for replica in self.replicas)
        await self.transport.send(self._rename(weights), version)
        await gather(replica.clear_cache() for replica in self.replicas)
        if self._asleep:
            await gather(replica.wake("kv_cache") for replica in self.replicas)
        self._asleep, self._version = False, version
        await gather(replica.resume() for replica in self.replicas)

    async def _extend(
        self,
        replica: Replica,
        prompt: Sequence[int],
        samples: Sequence[Sample],
        max_tokens: int,
        temperature: float,
    ) -> None:
        # A request that outlives a sync goes on under the new weights. Not every vLLM says from
        # which token on, so all of its tokens count as being of the version that it began with.
        async with self._syncing:
            version, made = self._version, samples[0].token_ids
        if version is None:
            raise RollwiseError("vLLM was asked to generate without a completed weight sync")
        # Its random stream starts over with each request, so a continuation needs another seed.
        seed = (samples[0].seed + len(made) * 2**32) % 2**63
        cut = (self._rollout.top_k, self._rollout.top_p)
        remaining = max_tokens - len(made)
        ask = Ask([*prompt, *made], len(samples), seed, remaining, temperature, self._eos_ids, *cut)
        for sample, completion in zip(samples, await replica.complete(ask), strict=True):
            sample.extend(completion.token_ids, completion.logprobs, version)
            sample.finish = completion.finish

    @contextlib.asynccontextmanager
    async def _least_loaded(self, rows: int) -> AsyncIterator[Replica]:
        async with self._groups_in_flight:
            replica = min(self.replicas, key=lambda replica: replica.rows / replica.copies)
            replica.rows += rows
            try:
                yield replica
            finally:
                replica.rows -= rows
