"""Worker processes for the user's code: starting one, talking to it, and killing it."""

import asyncio
import os
import pickle
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import cloudpickle

from rollwise.errors import RollwiseError
from rollwise.utils import user_code
from rollwise.utils.snapshot import Snapshot
from rollwise.utils.tasks import is_done_within
from rollwise.utils.watchdog import Watchdog, kill_group, kill_tree

T = TypeVar("T")
START_SECONDS = 600  # importing the user's file may load a model
_LENGTH_BYTES = 8


def pack(code: Any, what: str, remedy: str) -> bytes:
    """Pickle the user's code for `Worker.start`. Lambdas, closures and notebooks' cells work."""
    try:
        return cloudpickle.dumps(code)
    except Exception as error:
        raise RollwiseError(
            f"{what} cannot be sent to a worker process ({error}); {remedy}"
        ) from None


class Channel:
    """This process's end of a socket to a worker, which carries pickled messages."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        """Take over one end of a socket pair."""
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, message: Any) -> None:
        """Send a message, without waiting."""
        self._writer.write(_frame(cloudpickle.dumps(message)))

    async def receive(self) -> Any:
        """Return the next message. Raise EOFError if the worker's end has closed."""
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            return pickle.loads(await self._reader.readexactly(length))
        except ConnectionError:
            raise EOFError from None

    def close(self) -> None:
        """Close the socket, and drop what has not been sent."""
        self._writer.transport.abort()


class Worker:
    """The handle of a worker process, which dies with this process.

    The two talk over a socket. With pipes, asyncio would see the worker exit only once every child
    that it has forked had closed them.
    """

    def __init__(self, process: asyncio.subprocess.Process, channel: Channel) -> None:
        self._process, self._channel = process, channel
        self._ended = asyncio.ensure_future(process.wait())
        self._watchdog = Watchdog([process.pid])

    @classmethod
    async def start(
        cls,
        serve: Callable[..., None],
        code: bytes,
        snapshot: Snapshot,
        what: str,
        descriptors: Sequence[int] = (),
        variables: Mapping[str, str] | None = None,
    ) -> tuple[Self, Any]:
        """Start a process that runs `serve(*descriptors)`, and return it with its first message.

        It loads `code`, which errors call `what`, with the user's files as `snapshot` has them.
        """
        program = f"from {serve.__module__} import {serve.__name__} as f; f(*{list(descriptors)})"
        paths = os.pathsep.join(path or "." for path in sys.path)
        ours, theirs = socket.socketpair()
        with theirs:
            channel = await Channel.open(ours)
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", program),
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**os.environ, **(variables or {}), "PYTHONPATH": paths},
                start_new_session=True,  # so that whatever the user's code starts dies with it
            )
        worker = cls(process, channel)
        try:
            reply = await worker.ask((code, snapshot, what), START_SECONDS)
            if isinstance(reply, RollwiseError):
                raise reply
        except BaseException as error:
            await worker.kill()
            if isinstance(error, TimeoutError | EOFError):
                raise RollwiseError(f"{what}'s process died or hung as it started") from None
            raise
        return worker, reply

    @property
    def is_alive(self) -> bool:
        """Return whether the process is still running."""
        return self._process.returncode is None

    async def ask(self, message: Any, seconds: float) -> Any:
        """Return the reply. Raise TimeoutError if it is late, and EOFError if the process died."""
        self._channel.send(message)
        reading = asyncio.ensure_future(self._channel.receive())
        try:
            if not await is_done_within(reading, seconds, unless=self._ended):
                raise TimeoutError if self.is_alive else EOFError
            return reading.result()
        finally:
            reading.cancel()

    async def kill(self) -> None:
        """End the process and whatever it has started."""
        if self.is_alive:
            kill_tree(self._process.pid)
        else:
            kill_group(self._process.pid)
        self._watchdog.cancel()
        self._channel.close()
        await self._process.wait()


class Connection:
    """A worker's end of the socket."""

    def __init__(self, descriptor: int) -> None:
        self.socket, self._pid = socket.socket(fileno=descriptor), os.getpid()
        self.socket.set_inheritable(False)
        self.socket.setblocking(True)  # whatever default timeout the user's code has set

    @classmethod
    def from_stdin(cls) -> Self:
        """Take the socket that `Worker.start` gave, and send the user's prints to stderr."""
        connection = cls(os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        return connection

    def load(self, build: Callable[[Any], T]) -> tuple[T, Snapshot]:
        """Return `build(code)` for the code that was sent, and the user's files that it read.

        If that fails, send the error and exit.
        """
        code, snapshot, what = self.receive()
        snapshot.install()
        try:
            with user_code.blamed(f"loading {what} in a worker"):
                built = build(pickle.loads(code))
                snapshot.add_later_imports()
        except RollwiseError as error:
            self.send(error)
            sys.exit(1)
        return built, snapshot

    def send(self, message: Any) -> None:
        """Send a message to the training process."""
        if os.getpid() != self._pid:  # a child that the user's code forked has returned or exited
            os._exit(0)
        self.socket.sendall(_frame(pickle.dumps(message)))

    def receive(self) -> Any:
        """Wait for the next message. Return None once the other end has closed."""
        length = int.from_bytes(self._read(_LENGTH_BYTES))
        return pickle.loads(self._read(length)) if length else None

    def _read(self, count: int) -> bytearray:
        received = bytearray()
        while len(received) < count and (part := self.socket.recv(count - len(received))):
            received += part
        return received


def _frame(body: bytes) -> bytes:
    return len(body).to_bytes(_LENGTH_BYTES) + body
