"""Sharing reward calls among workers, each call under a deadline."""

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from rollwise.config import GradingConfig, RewardPart
from rollwise.rewards.conventions import Call
from rollwise.rewards.function import Signature, Verdict
from rollwise.rewards.worker import Worker
from rollwise.tasks import gather

GRACE_SECONDS = 1  # an async call ends itself at its deadline, unless it blocks


@dataclass(frozen=True)
class _Job:
    name: str
    call: Call
    verdict: asyncio.Future[Verdict]


class Pool:
    signatures: Mapping[str, Signature]

    def __init__(self, parts: Mapping[str, RewardPart], config: GradingConfig, size: int) -> None:
        self._parts, self._config = parts, config
        self._workers: list[Worker | None] = [None] * size
        self._servers: dict[int, asyncio.Task[None]] = {}
        self._waiting: deque[_Job] = deque()

    async def start(self) -> None:
        first, *_ = await gather(map(self._worker, range(len(self._workers))))
        self.signatures = first.signatures

    async def close(self) -> None:
        for server in self._servers.values():
            server.cancel()
        await asyncio.gather(*self._servers.values(), return_exceptions=True)
        await gather(worker.kill() for worker in self._workers if worker)

    async def score(self, name: str, call: Call) -> Verdict:
        job = _Job(name, call, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        for place in range(len(self._workers)):
            if place not in self._servers or self._servers[place].done():
                self._servers[place] = asyncio.create_task(self._serve(place))
                break
        return await job.verdict

    async def _serve(self, place: int) -> None:
        while jobs := self._next_jobs():
            try:
                verdicts = await self._run(place, jobs)
            except Exception as error:  # a worker could not be started again
                for job in jobs:
                    if not job.verdict.done():
                        job.verdict.set_exception(error)
                continue
            for job, verdict in zip(jobs, verdicts, strict=True):
                if not job.verdict.done():
                    job.verdict.set_result(verdict)

    def _next_jobs(self) -> list[_Job]:
        """One call, or several that are async."""
        if not self._waiting:
            return []
        jobs = [self._waiting.popleft()]
        if self.signatures[jobs[0].name].is_async:
            fair = min(self._config.concurrency - 1, len(self._waiting) // len(self._workers))
            alike = [job for job in self._waiting if job.name == jobs[0].name][:fair]
            taken = set(map(id, alike))
            self._waiting = deque(job for job in self._waiting if id(job) not in taken)
            jobs += alike
        return jobs

    async def _run(self, place: int, jobs: list[_Job]) -> list[Verdict]:
        worker, seconds = await self._worker(place), self._config.timeout
        grace = GRACE_SECONDS * self.signatures[jobs[0].name].is_async
        try:
            return await worker.ask(
                [(job.name, job.call, seconds) for job in jobs], seconds + grace
            )
        except TimeoutError:
            failure = Verdict.late(jobs[0].call, seconds)
        except EOFError:
            failure = Verdict.failed(jobs[0].call, "its process died")
        await worker.kill()
        self._workers[place] = None
        if len(jobs) == 1:
            return [failure]
        return [(await self._run(place, [job]))[0] for job in jobs]  # to find the one to blame

    async def _worker(self, place: int) -> Worker:
        worker = self._workers[place] = self._workers[place] or await Worker.start(self._parts)
        return worker
