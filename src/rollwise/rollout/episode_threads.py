"""Running each episode's user code on a thread of the training process: `episode.workers = 0`."""

import asyncio
import concurrent.futures
import copy
import queue
import sys
import threading
from collections.abc import Awaitable
from typing import Any

from rollwise.config import EpisodeConfig
from rollwise.rollout.episode_code import EpisodeCode
from rollwise.rollout.instances import Instances, Request, Response
from rollwise.utils.tasks import contained


class Threads:
    """Gives each episode a thread. Their async functions share one event loop.

    That loop has a thread of its own, so generation cannot hold it up.
    """

    def __init__(self, config: EpisodeConfig) -> None:
        self._code = EpisodeCode(config)
        self.description = self._code.describe()
        self.most_episodes = sys.maxsize
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        threading.Thread(target=self._run_loop, name="rollwise-episodes", daemon=True).start()

    async def open(self) -> "EpisodeThread":
        """Start the thread of one episode."""
        return EpisodeThread(self._code, self._loop)

    async def prepare(self, episodes: int) -> None:
        """Do nothing, since a thread starts at once."""

    async def close(self) -> None:
        """Stop the event loop, and cancel what is still running on it."""
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run_loop(self) -> None:
        with self._runner:
            self._loop.run_forever()


class EpisodeThread:
    """The one thread on which an episode's plain functions run, as SQLite needs."""

    is_alive = True

    def __init__(self, code: EpisodeCode, loop: asyncio.AbstractEventLoop) -> None:
        self._instances, self._loop = Instances(code, self._wait), loop
        self._task: asyncio.Task[Any] | None = None  # of the latest async function
        self._start()

    async def wait_until_ready(self) -> None:
        """Return at once, since a thread starts at once."""

    def send(self, request: Request) -> asyncio.Future[Response]:
        """Start on a request, and return the future of its response."""
        response: concurrent.futures.Future[Response] = concurrent.futures.Future()
        response.set_running_or_notify_cancel()
        self._requests.put((copy.deepcopy(request), response))  # the code may change its row
        return asyncio.wrap_future(response)

    def interrupt(self) -> None:
        """Cancel the async function that is running. Nothing can stop a plain one."""
        if self._task:
            self._loop.call_soon_threadsafe(self._task.cancel)

    def abandon(self) -> None:
        """Give up on a request that will not end. Later ones get a new thread."""
        self._requests.put(None)
        self._start()

    def end(self) -> None:
        """Let the thread exit."""
        self._requests.put(None)

    def _start(self) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # A daemon, so that a call that never returns does not hold up the exit.
        threading.Thread(target=self._serve, args=[self._requests], daemon=True).start()

    def _serve(self, requests: queue.SimpleQueue[Any]) -> None:
        for request, response in iter(requests.get, None):
            response.set_result(self._instances.respond(request))

    def _wait(self, work: Awaitable[Any]) -> Any:
        async def run() -> Any:
            self._task = asyncio.current_task()
            return await contained(work)

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()
