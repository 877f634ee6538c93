"""The Python entry points. They import torch only when called, so that `--help` is instant."""

import asyncio
import concurrent.futures
from collections.abc import Coroutine
from typing import Any, TypeVar

from rollwise.config import Config
from rollwise.records import Result

T = TypeVar("T")


def train(config: Config) -> Result:
    """Run, or resume, the training that `config` describes."""
    from rollwise import loop

    return complete(loop.run(config))


def complete(work: Coroutine[Any, Any, T]) -> T:
    if asyncio._get_running_loop() is None:
        return asyncio.run(work)
    # A notebook's thread already runs an event loop, so ours gets a thread of its own.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop = runner.get_loop()
        task = loop.create_task(work)
        try:
            return thread.submit(loop.run_until_complete, task).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
        finally:
            thread.submit(runner.close)
