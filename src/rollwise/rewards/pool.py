"""A pool of processes that run reward calls, each call with a timeout."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from rollwise.config import RewardPart
from rollwise.rewards.conventions import Call
from rollwise.rewards.verdicts import Failure, Outcome
from rollwise.rewards.worker import Loaded, serve
from rollwise.utils.snapshot import Snapshot
from rollwise.utils.tasks import gather
from rollwise.utils.workers import Worker, pack

GRACE_SECONDS = 1  # before a worker is killed; an async call times out by itself unless it blocks


@dataclass
class _Job:
    name: str
    call: Call
    seconds: float
    outcome: asyncio.Future[Outcome]
    alone: bool = False  # run it by itself, since it was in a batch whose worker hung or died


class Pool:
    """Workers that each hold all the reward functions. One that hangs or dies is replaced.

    Create it with `start`.
    """

    def __init__(
        self, workers: Sequence[Worker], parts: bytes, loaded: Loaded, concurrency: int
    ) -> None:
        self.signatures = loaded.signatures
        # A replacement worker gets these two, so that it runs the code that the first ones ran.
        self._parts, self._snapshot = parts, loaded.snapshot
        self._concurrency = concurrency
        self._workers: list[Worker | None] = list(workers)
        self._servers: dict[int, asyncio.Task[None]] = {}
        self._waiting: dict[str, deque[_Job]] = {}  # by part

    @classmethod
    async def start(cls, parts: Mapping[str, RewardPart], size: int, concurrency: int) -> Self:
        """Start `size` workers, each of which runs up to `concurrency` async calls at once."""
        remedy = "set its in_process, or grading.workers = 0, to call it in this process"
        packed = pack(parts, "the reward", remedy)
        workers = []

        async def start_worker() -> Loaded:
            worker, loaded = await Worker.start(serve, packed, Snapshot(), "the reward")
            workers.append(worker)
            return loaded

        try:
            reports = await gather(start_worker() for _ in range(size))
        except BaseException:
            await gather(worker.kill() for worker in workers)
            raise
        return cls(workers, packed, reports[0], concurrency)

    async def close(self) -> None:
        """Kill the workers, and abandon the calls in flight."""
        for server in self._servers.values():
            server.cancel()
        await asyncio.gather(*self._servers.values(), return_exceptions=True)
        await gather(worker.kill() for worker in self._workers if worker)

    async def score(self, name: str, call: Call, seconds: float, urgent: bool) -> Outcome:
        """Call the reward function `name`, with a timeout of `seconds` once a worker takes it.

        An `urgent` call goes to the front of the queue.
        """
        job = _Job(name, call, seconds, asyncio.get_running_loop().create_future())
        self._add(job, urgent)
        return await job.outcome

    def _add(self, job: _Job, urgent: bool) -> None:
        queue = self._waiting.setdefault(job.name, deque())
        if urgent:
            queue.appendleft(job)
        else:
            queue.append(job)
        for place in range(len(self._workers)):
            if place not in self._servers or self._servers[place].done():
                self._servers[place] = asyncio.create_task(self._serve(place))
                break

    async def _serve(self, place: int) -> None:
        """Feed queued calls to the worker at index `place`, until the queues are empty."""
        while self._waiting:
            jobs = [job for job in self._next_jobs() if not job.outcome.cancelled()]
            try:
                if jobs:
                    await self._run(place, jobs)
            except Exception as error:  # a worker could not be started again
                for job in jobs:
                    if not job.outcome.done():
                        job.outcome.set_exception(error)

    def _next_jobs(self) -> list[_Job]:
        """Take one call, or several if they are async, from the functions in round-robin order."""
        name = next(iter(self._waiting))
        queue = self._waiting.pop(name)
        jobs = [queue.popleft()]
        if self.signatures[name].is_async and not jobs[0].alone:
            share = min(self._concurrency, 1 + len(queue) // len(self._workers))
            while len(jobs) < share and not queue[0].alone:
                jobs.append(queue.popleft())
        if queue:
            self._waiting[name] = queue
        return jobs

    async def _run(self, place: int, jobs: list[_Job]) -> None:
        worker, seconds = await self._worker(place), max(job.seconds for job in jobs)
        grace = GRACE_SECONDS if self.signatures[jobs[0].name].is_async else 0
        calls = [(job.name, job.call, job.seconds) for job in jobs]
        try:
            outcomes = await worker.ask(calls, seconds + grace)
        except (TimeoutError, EOFError) as error:
            await worker.kill()
            self._workers[place] = None
            if len(jobs) > 1:  # rerun each alone, to find the one that caused it
                for job in reversed(jobs):
                    job.alone = True
                    self._add(job, urgent=True)
                return
            if isinstance(error, TimeoutError):
                outcomes = [Failure.late(seconds)]
                self._put_last(jobs[0].name, jobs[0].call.group)
            else:
                outcomes = [Failure("error", "its process died")]
        for job, outcome in zip(jobs, outcomes, strict=True):
            if not job.outcome.done():
                job.outcome.set_result(outcome)

    def _put_last(self, name: str, group: int) -> None:
        """Let other groups go first, so that one bad prompt does not look like a hung reward."""
        if queue := self._waiting.get(name):
            self._waiting[name] = deque(sorted(queue, key=lambda job: job.call.group == group))

    async def _worker(self, place: int) -> Worker:
        """Return the worker at index `place`, starting a new one if it has died."""
        worker = self._workers[place]
        if worker and not worker.is_alive:  # it died between calls, so no response is the cause
            await worker.kill()
            worker = self._workers[place] = None
        if not worker:
            worker, _ = await Worker.start(serve, self._parts, self._snapshot, "the reward")
            self._workers[place] = worker
        return worker
