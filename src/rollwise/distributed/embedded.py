"""The embedded engines of all ranks, as one data-parallel engine."""

from collections.abc import Sequence

from rollwise.distributed.group import WorkerGroup
from rollwise.distributed.worker import Worker
from rollwise.engines.affinity import Affinity
from rollwise.records import Sample, SamplingParams


class DataParallelEngine:
    """Sends each group to the rank that has the fewest samples in flight.

    An episode's later turns go to the rank that has its history in its prefix cache.
    """

    def __init__(self, workers: WorkerGroup) -> None:
        self._workers, self._in_flight = workers, [0] * workers.size
        self._affinity = Affinity(workers.size)

    async def generate(
        self, prompt: Sequence[int], samples: Sequence[Sample], sampling: SamplingParams
    ) -> None:
        """See `Engine.generate`."""
        rank = self._affinity.follow(prompt, samples)
        if rank is None:
            rank = self._in_flight.index(min(self._in_flight))
        self._in_flight[rank] += len(samples)
        try:
            extended = await self._workers.one(rank, Worker.generate, prompt, samples, sampling)
        finally:
            self._in_flight[rank] -= len(samples)
        for sample, copy in zip(samples, extended, strict=True):  # Ray has extended copies
            vars(sample).update(vars(copy))
        self._affinity.remember(prompt, samples, rank)

    async def sync(self, version: int) -> None:
        """See `Engine.sync`."""
        self._affinity.clear()
        await self._workers.all(Worker.sync_embedded_engine, version)
