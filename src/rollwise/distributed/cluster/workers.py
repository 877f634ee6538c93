"""Workers as Ray actors."""

import asyncio
import logging
import logging.handlers
import os
import queue
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
import torch

from rollwise.config import Config
from rollwise.device import accelerator
from rollwise.distributed import rendezvous
from rollwise.distributed.group import Arguments, WorkerGroup
from rollwise.distributed.inspection import DeviceReport
from rollwise.distributed.worker import Worker, WorkerSpec
from rollwise.engines.vllm.standalone.rollwise_worker import allocations, join_store
from rollwise.errors import RankLostError, RollwiseError
from rollwise.learner.mesh import Mesh
from rollwise.utils.log import log
from rollwise.utils.stalls import StallTimer

GRACE_SECONDS = 5  # for the other ranks to end a call that one has failed
Messages = list[tuple[int, str]]  # log records, as their level and their text


class WorkerActor:
    """The process of one rank. It joins the others first, and later becomes a `Worker`."""

    def __init__(self) -> None:
        # Ray shows nothing that an actor prints, so what it logs is sent back with its results.
        self._records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        handler = logging.handlers.QueueHandler(self._records)
        for name in ("", "transformers"):  # whose records do not reach the root logger
            logging.getLogger(name).addHandler(handler)
        log.setLevel(logging.INFO)
        logging.captureWarnings(True)

    async def open_store(self, meeting: Path | str) -> dict[str, Any]:
        """Open the store at which the ranks meet, and return the directions to it."""
        self._store, directions = rendezvous.open_store(meeting)
        return directions

    async def take_device(self, config: Config, home: Path) -> tuple[torch.dtype, DeviceReport]:
        """Take a device, and return the compute precision and a report on the device."""
        os.chdir(home)  # paths in the config start from there
        self._config, self._device, self._mesh = config, accelerator.for_run(config), Mesh()
        return self._device.dtype, DeviceReport.of(self._device)

    async def join(self, directions: dict[str, Any], rank: int, shard_size: int) -> None:
        """Form the mesh with the other ranks."""
        if (size := self._config.trainer.ranks) > 1:
            store, timeout = join_store(directions), self._config.cluster.timeout
            self._mesh = Mesh.join(store, rank, size, shard_size, self._device, timeout)

    async def activity(self) -> tuple[int, int]:
        """Return counts that grow for as long as this rank trains or generates."""
        return self._worker.micro_batches, allocations(self._device.device)

    async def load(self, spec: WorkerSpec) -> tuple[None, Messages]:
        """Construct the worker."""
        self._worker = Worker(self._config, self._device, self._mesh, spec)
        return None, self._new_messages()

    async def call(self, name: str, arguments: Arguments) -> tuple[Any, Messages]:
        """Call the worker's method of this name."""
        args, kwargs = arguments
        return await getattr(self._worker, name)(*args, **kwargs), self._new_messages()

    async def abandon(self, call: int) -> None:
        """See `Worker.abandon`."""
        self._worker.abandon(call)

    def _new_messages(self) -> Messages:
        records = [self._records.get() for _ in range(self._records.qsize())]
        shown = (r for r in records if r.name == log.name or r.levelno >= logging.WARNING)
        return [(record.levelno, record.getMessage().rstrip()) for record in shown]


class RayWorkerGroup(WorkerGroup):
    """Ranks in Ray actors. One that dies, fails or hangs raises `RankLostError`."""

    def __init__(self, actors: Sequence[Any], timeout: float) -> None:
        self._actors, self._timeout, self.size = actors, timeout, len(actors)
        self._out_of_step = False
        self._shown: set[str] = set()
        self._timers = [StallTimer(timeout, actor.activity.remote) for actor in actors]

    async def take_devices(
        self, config: Config, home: Path
    ) -> tuple[torch.dtype, list[DeviceReport]]:
        """Have every actor take its device. Returns the compute precision, and their reports."""
        calls = [actor.take_device.remote(config, home) for actor in self._actors]
        dtypes, reports = zip(*await self.collect(calls), strict=True)
        return dtypes[0], list(reports)

    async def form_mesh(self, meeting: Path | str, shard_size: int) -> None:
        """Have the actors join each other. `meeting` is a private folder, or rank 0's host."""
        (directions,) = await self.collect([self._actors[0].open_store.remote(meeting)])
        ranks = enumerate(self._actors)
        await self.collect([actor.join.remote(directions, n, shard_size) for n, actor in ranks])

    async def load(self, spec: WorkerSpec) -> WorkerGroup:
        """Have every actor construct its worker, and return this group."""
        replies = await self.collect([actor.load.remote(spec) for actor in self._checked()])
        for reply in replies:
            self._unwrap(reply)
        return self

    def abandon(self, call: int) -> None:
        """Tell every actor, and wait for none."""
        for actor in self._actors:
            actor.abandon.remote(call)

    async def collect(self, calls: Sequence[Any]) -> list[Any]:
        """Return the results of one Ray call to each rank."""
        tasks = [asyncio.ensure_future(self._result(call, i)) for i, call in enumerate(calls)]
        try:
            _, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            if pending:
                _, pending = await asyncio.wait(pending, timeout=GRACE_SECONDS)
            errors = [error for task in tasks if task.done() and (error := task.exception())]
            if not errors:
                return [task.result() for task in tasks]
            self._out_of_step |= bool(pending)
            raise min(errors, key=_indirectness)
        finally:
            for task in tasks:
                task.cancel()

    async def _call_all(self, name: str, arguments: Sequence[Arguments]) -> list[Any]:
        pairs = zip(self._checked(), arguments, strict=True)
        replies = await self.collect([actor.call.remote(name, own) for actor, own in pairs])
        return [self._unwrap(reply) for reply in replies]

    async def _call_one(self, rank: int, name: str, arguments: Arguments) -> Any:
        call = self._checked()[rank].call.remote(name, arguments)
        try:
            return self._unwrap(await self._result(call, rank))
        except asyncio.CancelledError:
            ray.cancel(call)
            raise

    def _unwrap(self, reply: tuple[Any, Messages]) -> Any:
        """Log what the worker has logged. All ranks say the same, so each text is shown once."""
        result, messages = reply
        for level, text in messages:
            if text not in self._shown:
                self._shown.add(text)
                log.log(level, text)
        return result

    async def _result(self, call: Any, rank: int) -> Any:
        try:
            return await self._timers[rank].wait(call)
        except ray.exceptions.RayTaskError as failure:
            cause = failure.cause
            if isinstance(cause, RollwiseError):
                self._out_of_step |= isinstance(cause, RankLostError)
                raise cause from None
            account = "".join(traceback.format_exception_only(cause)).strip()
            lost = RankLostError(f"rank {rank} failed: {account}")
            lost.__cause__ = failure
        except ray.exceptions.RayError:
            lost = RankLostError(f"rank {rank} died")
        except TimeoutError:
            lost = RankLostError(
                f"rank {rank} made no progress for cluster.timeout ({self._timeout:g} s)"
            )
        self._out_of_step = True
        raise lost

    def _checked(self) -> Sequence[Any]:
        if self._out_of_step:
            raise RankLostError("the ranks are out of step")
        return self._actors


def _indirectness(error: BaseException) -> int:
    """When one rank fails, the others lose their connections to it. That is only an effect."""
    return isinstance(error, RankLostError) + (error.__cause__ is not None)
