"""The process that imports the user's code once, and forks a process for each episode.

A fork takes a few milliseconds and shares the server's memory, and each episode starts from the
same state. The server also kills whatever an episode leaves behind.
"""

import asyncio
import contextlib
import ctypes
import gc
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil

from rollwise.errors import RollwiseError
from rollwise.rollout.episode_code import EpisodeCode
from rollwise.rollout.inheritance import Inheritance
from rollwise.rollout.instances import Instances
from rollwise.utils.tasks import contained
from rollwise.utils.watchdog import kill_group, kill_tree
from rollwise.utils.workers import Connection

SWEEP_SECONDS = 0.1  # between looks for processes that have ended
ADOPTS_ORPHANS = sys.platform == "linux"
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None)


def serve(control_descriptor: int) -> None:
    """Be the server: fork a process for each socket that arrives on the control socket."""
    connection, control = Connection.from_stdin(), socket.socket(fileno=control_descriptor)
    control.set_inheritable(False)
    _adopt_orphans()
    inheritance = Inheritance()
    code, snapshot = connection.load(EpisodeCode)
    try:
        inheritance.check()
    except RollwiseError as error:
        return connection.send(error)
    # What the user's import started, such as a search server, is for all episodes.
    children = _Children(kept={child.pid for child in psutil.Process().children()})
    connection.send((code.describe(), snapshot))
    connection.socket.close()
    gc.freeze()  # or each episode's collector would write to, and so copy, all the shared pages

    waiting = select.poll()
    waiting.register(control, select.POLLIN)
    while True:
        if waiting.poll(SWEEP_SECONDS * 1000):
            _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if not descriptors:
                return kill_tree(os.getpid())
            if children.fork():
                control.close()
                _be_episode(code, inheritance, descriptors[0])
            os.close(descriptors[0])
        children.sweep()


class _Children:
    """The server's children: episodes, what the import started, and orphans of ended episodes."""

    def __init__(self, kept: set[int]) -> None:
        self._kept = kept
        self._swept = time.monotonic()

    def fork(self) -> bool:
        """Fork an episode's process, and return whether this is it."""
        try:
            pid = os.fork()
        except OSError as error:  # the training process sees the socket close
            print(f"An episode's process could not be started: {error}")
            return False
        self._kept.add(pid)
        return pid == 0

    def sweep(self) -> None:
        """Reap the processes that have ended, and kill what they left."""
        if time.monotonic() - self._swept < SWEEP_SECONDS:
            return
        ended = list(_reap())
        for pid in self._kept.intersection(ended):
            kill_group(pid)
        self._kept.difference_update(ended)
        if ended:  # a killed orphan ends too, so the next sweep finds what it started meanwhile
            for child in psutil.Process().children():
                if child.pid not in self._kept:
                    with contextlib.suppress(psutil.Error):  # it may be another user's, by sudo
                        child.kill()
        self._swept = time.monotonic()


def _reap() -> Iterator[int]:
    with contextlib.suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            yield pid


def _adopt_orphans() -> None:
    """Become the parent of any descendant whose parent ends, even one in a session of its own."""
    if ADOPTS_ORPHANS:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _be_episode(code: EpisodeCode, inheritance: Inheritance, descriptor: int) -> NoReturn:
    """Answer one episode's requests, on the main thread, until the socket closes."""
    try:
        os.setpgid(0, 0)
        _adopt_orphans()  # so that the server gets them only once this episode is over
        with contextlib.suppress(OSError):  # if memory runs out, Linux kills this before the run
            Path("/proc/self/oom_score_adj").write_text("1000")
        inheritance.separate()
        connection, loop = Connection(descriptor), _Loop()
        instances = Instances(code, loop.wait)
        signal.signal(signal.SIGINT, _ignore)
        connection.send(os.getpid())
        while request := connection.receive():
            signal.signal(signal.SIGINT, loop.interrupt)
            response = instances.respond(request)
            signal.signal(signal.SIGINT, _ignore)
            if request.method == "close":
                gc.collect()  # so that a temporary folder is removed, for example
            inheritance.flush()
            connection.send(response)
            loop.run_until_readable(connection.socket)
        kill_tree(os.getpid())
    finally:
        os._exit(1)


def _ignore(*_: object) -> None:
    """Do nothing. Unlike SIG_IGN, a handler is not passed on to the programs that a tool runs."""


class _Loop:
    """An episode's event loop, which starts with its first async function.

    Plain functions run outside it, so they may call `asyncio.run`. Between requests it goes on
    running, for the tasks that keep a connection alive. One task awaits all the calls, since a
    client that `reset` enters and `close` leaves, as MCP's is, must do both in the same task.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._calls: asyncio.Queue[tuple[Awaitable[Any], asyncio.Future[Any]]] = asyncio.Queue()
        self._result: asyncio.Future[Any] | None = None  # of the latest call

    def wait(self, work: Awaitable[Any]) -> Any:
        """Await `work`, and return its result."""
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._task = self._loop.create_task(self._serve())
        self._result = self._loop.create_future()
        self._calls.put_nowait((work, self._result))
        return self._loop.run_until_complete(self._result)

    def interrupt(self, *_: object) -> None:
        """Stop the call under way, so that its `finally` blocks run."""
        if not (self._loop and self._loop.is_running()) or asyncio.current_task(self._loop):
            raise KeyboardInterrupt  # it is a plain function, or an async one that never yields
        self._loop.call_soon_threadsafe(self._cancel)

    def run_until_readable(self, end: socket.socket) -> None:
        """Run the loop, if there is one, until the next request arrives."""
        if self._loop:
            self._loop.add_reader(end, self._loop.stop)
            self._loop.run_forever()
            self._loop.remove_reader(end)

    def _cancel(self) -> None:
        if self._result and not self._result.done():
            self._task.cancel()

    async def _serve(self) -> None:
        while True:
            work, result = await self._calls.get()
            try:
                result.set_result(await contained(work))
            except (asyncio.CancelledError, KeyboardInterrupt):
                self._task.uncancel()
                result.set_exception(InterruptedError("the episode is over"))
            except BaseException as error:
                result.set_exception(error)
