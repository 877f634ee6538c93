"""A process that runs reward functions, and the handle that talks to it and can kill it."""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any, BinaryIO, Self

import cloudpickle

from rollwise import user_code
from rollwise.config import RewardPart
from rollwise.errors import RollwiseError
from rollwise.rewards.function import RewardFunction, Signature
from rollwise.tasks import gather

START_SECONDS = 600  # importing a reward file may load a model
LAST_LOOK_SECONDS = 0.1
_LENGTH_BYTES = 8


class Worker:
    signatures: dict[str, Signature]

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    @classmethod
    async def start(cls, parts: Mapping[str, RewardPart]) -> Self:
        try:
            pickled = cloudpickle.dumps(parts)
        except Exception as error:
            raise RollwiseError(
                f"the reward cannot be sent to a worker process ({error}); "
                "set its in_process, or grading.workers = 0, to call it in this process"
            ) from None
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", f"from {__name__} import serve; serve({os.getpid()})"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
            start_new_session=True,  # so that whatever the reward starts dies with it
        )
        worker = cls(process)
        try:
            reply = await worker.ask(pickled, START_SECONDS)
            if isinstance(reply, RollwiseError):
                raise reply
        except BaseException as error:
            await worker.kill()
            if isinstance(error, TimeoutError | EOFError):
                raise RollwiseError("the reward's process died or hung as it started") from None
            raise
        worker.signatures = reply
        return worker

    async def ask(self, message: Any, seconds: float) -> Any:
        """Raises TimeoutError if it is late, and EOFError if the process has died."""
        assert self._process.stdin
        self._process.stdin.write(_frame(message))
        reading = asyncio.ensure_future(self._read())
        try:
            # Time in which the event loop was blocked is not the worker's: look once more.
            if not (await asyncio.wait([reading], timeout=seconds))[0]:
                await asyncio.wait([reading], timeout=LAST_LOOK_SECONDS)
            if not reading.done():
                raise TimeoutError
            return reading.result()
        finally:
            reading.cancel()

    async def _read(self) -> Any:
        assert self._process.stdout
        length = int.from_bytes(await self._process.stdout.readexactly(_LENGTH_BYTES))
        return pickle.loads(await self._process.stdout.readexactly(length))

    async def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        await self._process.wait()


def serve(parent: int) -> None:
    # The reward's own prints and reads must not touch the pipes.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()

    def reply(message: Any) -> None:
        replies.write(_frame(message))
        replies.flush()

    try:
        with user_code.blamed("loading the reward in a worker"):
            parts = pickle.loads(_receive(requests))
            functions = {name: RewardFunction(part) for name, part in parts.items()}
    except RollwiseError as error:
        return reply(error)
    reply({name: function.signature for name, function in functions.items()})
    loop = asyncio.new_event_loop()
    while calls := _receive(requests):
        scores = (functions[name].score(call, seconds) for name, call, seconds in calls)
        reply(loop.run_until_complete(gather(scores)))
    return None


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def _frame(message: Any) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(_LENGTH_BYTES) + body


def _receive(pipe: BinaryIO) -> Any:
    length = int.from_bytes(pipe.read(_LENGTH_BYTES))
    return pickle.loads(pipe.read(length)) if length else None
