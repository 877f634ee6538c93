"""Helpers for asyncio: running coroutines together, and containing failures of user code."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
LAST_LOOK_SECONDS = 0.1
_in_user_code = contextvars.ContextVar("in_user_code", default=False)


async def gather(work: Iterable[Awaitable[T]]) -> list[T]:
    """Return all the results, in order. On the first failure, cancel the rest and raise it."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def uninterrupted(work: Awaitable[T], on_cancel: Callable[[], None] = lambda: None) -> T:
    """Finish `work` even if the caller is cancelled meanwhile.

    Each cancellation calls `on_cancel`, and takes effect at the caller's next `await`.
    """
    task = asyncio.ensure_future(work)
    caller = asyncio.current_task()
    cancelled = False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            cancelled = True
            on_cancel()
    result = task.result()
    if cancelled and caller:
        caller.uncancel()
        caller.cancel()
    return result


async def is_done_within(
    work: asyncio.Future[Any], seconds: float | None, unless: asyncio.Future[Any] | None = None
) -> bool:
    """Wait for what another process or thread is doing, but no longer than `unless` takes."""
    either = [work, unless] if unless else [work]
    await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    # Our own event loop may have been blocked while the result came, so look once more.
    if not work.done():
        await asyncio.wait([work], timeout=LAST_LOOK_SECONDS)
    return work.done()


async def awaited(result: Any) -> Any:
    """Return `result`, after awaiting it if it is awaitable."""
    return await result if inspect.isawaitable(result) else result


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Like `asyncio.to_thread`, but a call that never returns does not hold up the exit.

    What a future cannot carry, such as `SystemExit` or `StopIteration`, becomes a `RuntimeError`.
    """
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def call() -> None:
        try:
            result.set_result(function(*args))
        except (StopIteration, concurrent.futures.CancelledError) as error:
            result.set_exception(_as_failure(error))
        except Exception as error:
            result.set_exception(error)
        except BaseException as error:
            result.set_exception(_as_failure(error))

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(result)


async def contained(work: Awaitable[T]) -> T:
    """Await user code, so that `sys.exit` or a stray cancellation in it fails only this call."""
    loop = asyncio.get_running_loop()
    if loop.get_task_factory() is None:
        loop.set_task_factory(_create_task)
    before = _in_user_code.set(True)
    try:
        return await _without_exit(work)
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise _as_failure(error) from error
    finally:
        _in_user_code.reset(before)


def _create_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    """Create a task. If user code starts it, catch SystemExit, which would stop the whole loop."""
    if not _in_user_code.get():
        return asyncio.Task(work, loop=loop, **options)
    task = asyncio.Task(_without_exit(work), loop=loop, **options)
    task.add_done_callback(lambda _: work.close())  # it may be cancelled before it starts
    return task


async def _without_exit(work: Awaitable[T]) -> T:
    try:
        return await work
    except SystemExit as error:
        raise _as_failure(error) from error


def _as_failure(error: BaseException) -> RuntimeError:
    failure = RuntimeError(f"the call raised {error!r}")
    failure.__cause__ = error
    return failure
