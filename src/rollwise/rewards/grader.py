"""Scoring groups with the reward, under a deadline, while generation goes on."""

import asyncio
import copy
import os
from collections.abc import Sequence
from typing import Self

from rollwise.config import GradingConfig
from rollwise.data.rows import Row
from rollwise.errors import RollwiseError
from rollwise.records import Group, Prompt, Sample
from rollwise.rewards.function import RewardFunction, RewardSpec, Signature, Verdict
from rollwise.rewards.worker import Worker
from rollwise.tasks import gather


class Grader:
    def __init__(self, spec: RewardSpec, config: GradingConfig, rows: Sequence[Row]) -> None:
        self._spec, self._timeout, self._rows = spec, config.timeout, rows
        self._columns = sorted({name for row in rows for name in row.columns})
        default = min(8, max(1, (os.cpu_count() or 1) // 2))
        self._size = default if config.workers is None else config.workers
        self._local = None if self._size else RewardFunction(spec)
        self._workers: set[Worker] = set()
        # None is a free place whose worker has yet to be started.
        self._idle: asyncio.Queue[Worker | None] = asyncio.Queue()

    async def __aenter__(self) -> Self:
        try:
            workers = await gather(self._start_worker() for _ in range(self._size))
            self._signature = (self._local or workers[0]).signature
            _check_columns(self._signature, self._rows)
        except BaseException:
            await self.__aexit__()
            raise
        for worker in workers:
            self._idle.put_nowait(worker)
        return self

    async def __aexit__(self, *_: object) -> None:
        await gather(worker.kill() for worker in self._workers)

    async def score(self, group: Group) -> list[str]:
        """Set each sample's reward, or leave it None. Returns an error for each that failed."""
        calls = [group.samples] if self._signature.batched else [[s] for s in group.samples]
        verdicts = await gather(self._call(group.prompt, samples) for samples in calls)
        errors = []
        for samples, verdict in zip(calls, verdicts, strict=True):
            errors += [verdict.error] * len(samples) if verdict.error else []
            for sample, score in zip(samples, verdict.scores, strict=True):
                sample.reward = score
        return errors

    async def _call(self, prompt: Prompt, samples: list[Sample]) -> Verdict:
        if self._local:
            return await self._local.score(copy.deepcopy(prompt), samples, self._columns)
        worker = await self._idle.get()
        healthy = None
        try:
            worker = worker or await self._start_worker()
            async with asyncio.timeout(self._timeout):
                verdict = await worker.ask((prompt, samples, self._columns))
            healthy = worker
        except TimeoutError:
            late = f"it was still running after grading.timeout ({self._timeout:g} s)"
            verdict = Verdict([None] * len(samples), late)
        except EOFError:
            verdict = Verdict([None] * len(samples), "its process died")
        finally:
            self._idle.put_nowait(healthy)
            if worker and not healthy:
                await worker.kill()
                self._workers.discard(worker)
        return verdict

    async def _start_worker(self) -> Worker:
        worker = await Worker.start(self._spec)
        self._workers.add(worker)
        return worker


def _check_columns(signature: Signature, rows: Sequence[Row]) -> None:
    for name in sorted(signature.columns):
        lacking = [row for row in rows if not _has(row, name)]
        # TRL gives None for a column that only some rows have.
        if len(lacking) == len(rows) or (lacking and not signature.batched):
            raise RollwiseError(
                f"{lacking[0].where}: the reward needs a value in the column {name!r}; "
                f"the row has {', '.join(lacking[0].columns)}"
            )


def _has(row: Row, column: str) -> bool:
    """Other columns may hold a null on purpose, but nothing can be graded against one."""
    return row.columns.get(column) is not None if column == "answer" else column in row.columns
