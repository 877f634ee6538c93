"""Running each episode's user code in a process of its own, which the fork server makes."""

import asyncio
import contextlib
import resource
import signal
import socket
from collections import deque
from typing import Self

import psutil

from rollwise.config import EpisodeConfig
from rollwise.errors import EpisodeError
from rollwise.rollout import fork_server
from rollwise.rollout.episode_code import Description
from rollwise.rollout.instances import Request, Response
from rollwise.utils.snapshot import Snapshot
from rollwise.utils.tasks import is_done_within
from rollwise.utils.watchdog import kill_tree
from rollwise.utils.workers import START_SECONDS, Channel, Worker, pack

MOST_PROCESSES = 1024
BYTES_PER_PROCESS = 64 * 2**20  # a plain tool's takes 3 MB; this leaves room for an agent's
MOST_DESCRIPTORS = 65536
RETRY_SECONDS = 0.005
_WHAT = "the episode's code"
# OpenMP's threads do not survive a fork, and hundreds of episodes share the cores anyway.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class Processes:
    """The handle of the fork server. One that dies is replaced. Create it with `start`."""

    description: Description

    def __init__(self, config: EpisodeConfig) -> None:
        remedy = "set episode.workers = 0 to run it in this process"
        self._code, self._snapshot = pack(config, _WHAT, remedy), Snapshot()
        by_memory = psutil.virtual_memory().available // BYTES_PER_PROCESS
        # An episode has a socket to its process, and an agent has others to the endpoint.
        by_descriptors = _raise_descriptor_limit() // 4
        self.most_episodes = config.workers or min(MOST_PROCESSES, by_memory, by_descriptors)
        self._spares: deque[EpisodeProcess] = deque()
        self._preparing, self._sending = asyncio.Lock(), asyncio.Lock()

    @classmethod
    async def start(cls, config: EpisodeConfig) -> Self:
        """Start the server, which loads and checks the user's code."""
        processes = cls(config)
        await processes._start_server()
        return processes

    async def open(self) -> "EpisodeProcess":
        """Return the process of a new episode."""
        if self._spares and self._server.is_alive:
            return self._spares.popleft()
        return await self._fork()

    async def prepare(self, episodes: int) -> None:
        """Have processes ready for so many more episodes, which then need not wait for a fork."""
        async with self._preparing:
            while len(self._spares) < episodes and self._server.is_alive:
                self._spares.append(await self._fork())

    async def close(self) -> None:
        """Kill the server, and every process that it or an episode has started."""
        await self._server.kill()
        self._control.close()
        while self._spares:
            self._spares.pop().end()

    async def _fork(self) -> "EpisodeProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                await self._hand_over(theirs)
            except BaseException:
                ours.close()
                raise
        return EpisodeProcess(ours, self._server)

    async def _start_server(self) -> None:
        """Start a server, with the user's files as the first one read them."""
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        try:
            with theirs:
                self._server, (self.description, self._snapshot) = await Worker.start(
                    fork_server.serve,
                    self._code,
                    self._snapshot,
                    _WHAT,
                    descriptors=[theirs.fileno()],
                    variables=_ONE_THREAD,
                )
        except BaseException:
            self._control.close()
            raise

    async def _hand_over(self, end: socket.socket) -> None:
        """Send the server the socket of a new episode, for which it forks."""
        async with self._sending:
            while True:
                if not self._server.is_alive:
                    await self.close()
                    await self._start_server()
                try:
                    socket.send_fds(self._control, [b"."], [end.fileno()])
                    return
                except BlockingIOError:  # hundreds are waiting already
                    await asyncio.sleep(RETRY_SECONDS)
                except ConnectionError:  # the server has only just died
                    await self._server.kill()


class EpisodeProcess:
    """The handle of one episode's process."""

    _channel: Channel  # once it is ready

    def __init__(self, end: socket.socket, server: Worker) -> None:
        self.is_alive = True
        self._server = server
        self._process: psutil.Process | None = None
        self._reading: asyncio.Future[Response] | None = None
        self._close = end.close
        # In the background, since the engine may compute between any two turns of the event loop.
        self._connecting = asyncio.ensure_future(self._connect(end))

    async def wait_until_ready(self) -> None:
        """Wait for the process to be forked, which is not the episode's own time."""
        if not self._connecting.done():
            await is_done_within(self._connecting, START_SECONDS)
        if not self._process:
            self.is_alive = False
            raise EpisodeError("the episode's process could not be started")

    def send(self, request: Request) -> asyncio.Future[Response]:
        """Start on a request, and return the future of its response."""
        self._channel.send(request)
        self._reading = asyncio.ensure_future(self._response())
        return self._reading

    def interrupt(self) -> None:
        """Stop the call under way as Ctrl-C would."""
        if self._process:
            with contextlib.suppress(psutil.Error):
                self._process.send_signal(signal.SIGINT)

    def abandon(self) -> None:
        """Give up on a request that will not end, by killing the process."""
        self.end()

    def end(self) -> None:
        """Kill the process, and all that it has started."""
        self.is_alive = False
        if self._process and self._process.is_running():
            if fork_server.ADOPTS_ORPHANS and self._server.is_alive:
                with contextlib.suppress(psutil.Error):
                    self._process.kill()  # the server kills the rest, for many episodes at once
            else:
                kill_tree(self._process.pid)
        if self._reading:
            self._reading.cancel()
        self._connecting.cancel()
        self._connecting.add_done_callback(lambda _: self._close())

    async def _connect(self, end: socket.socket) -> None:
        self._channel = await Channel.open(end)
        self._close = self._channel.close
        with contextlib.suppress(EOFError, psutil.NoSuchProcess):
            self._process = psutil.Process(await self._channel.receive())

    async def _response(self) -> Response:
        try:
            return await self._channel.receive()
        except EOFError:
            self.is_alive = False
            return Response(EpisodeError("the episode's process died"), 0.0)


def _raise_descriptor_limit() -> int:
    """Raise the limit on open files, which is often only 1,024, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MOST_DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] if soft >= 0 else MOST_DESCRIPTORS
