"""A timeout that counts from the last sign of progress, and not from the start of a call."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")
LOOKS = 10  # how often the activity is read within one timeout


class StallTimer:
    """Times the calls to one process. They may take any time while that process makes progress.

    Progress is the end of any of its calls, or a change in what `read_activity` returns.
    """

    def __init__(self, seconds: float, read_activity: Callable[[], Awaitable[object]]) -> None:
        self._seconds, self._read_activity = seconds, read_activity
        self._last_progress = time.monotonic()
        self._calls = 0
        self._watcher: asyncio.Task[None] | None = None  # runs while there are calls

    async def wait(self, call: Awaitable[T]) -> T:
        """Return the result of `call`, or raise TimeoutError once the process has stalled."""
        task, began = asyncio.ensure_future(call), time.monotonic()
        self._calls += 1
        self._watcher = self._watcher or asyncio.create_task(self._watch())
        try:
            while not task.done():
                left = max(began, self._last_progress) + self._seconds - time.monotonic()
                if left <= 0:
                    raise TimeoutError
                await asyncio.wait([task], timeout=left)
            self._last_progress = time.monotonic()
            return task.result()
        finally:
            task.cancel()
            self._calls -= 1
            if self._watcher and not self._calls:
                self._watcher.cancel()
                self._watcher = None

    async def _watch(self) -> None:
        readings: list[object] = []
        while True:
            await asyncio.sleep(self._seconds / LOOKS)
            # A failed reading is no progress. The calls themselves report what has gone wrong.
            with contextlib.suppress(Exception):
                readings = [*readings[-1:], await self._read_activity()]
                if readings[0] != readings[-1]:
                    self._last_progress = time.monotonic()
