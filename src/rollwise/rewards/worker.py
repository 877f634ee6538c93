"""A process that runs the reward function, and the handle that talks to it and can kill it."""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from typing import Any, BinaryIO, Self

import cloudpickle

from rollwise.errors import RollwiseError
from rollwise.rewards.function import RewardFunction, RewardSpec, Signature

START_SECONDS = 600  # importing a reward file may load a model
_LENGTH_BYTES = 8


class Worker:
    signature: Signature

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    @classmethod
    async def start(cls, spec: RewardSpec) -> Self:
        try:
            pickled = cloudpickle.dumps(spec)
        except Exception as error:
            raise RollwiseError(
                f"the reward cannot be sent to a worker process ({error}); "
                "set grading.workers = 0 to call it in this process"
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
            reply = await asyncio.wait_for(worker.ask(pickled), START_SECONDS)
            if isinstance(reply, RollwiseError):
                raise reply
        except BaseException as error:
            await worker.kill()
            if isinstance(error, TimeoutError | EOFError):
                raise RollwiseError("the reward's process died or hung as it started") from None
            raise
        worker.signature = reply
        return worker

    async def ask(self, message: Any) -> Any:
        """Send a message and wait for the reply. Raises EOFError if the process has died."""
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(_frame(message))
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
        function = RewardFunction(pickle.loads(_receive(requests)))
    except RollwiseError as error:
        return reply(error)
    reply(function.signature)
    with asyncio.Runner() as runner:
        while call := _receive(requests):
            reply(runner.run(function.score(*call)))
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
