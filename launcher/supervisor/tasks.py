"""The few things that a supervisor needs on top of asyncio."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from launcher.errors import LaunchError, logger
from launcher.threads import ThreadPool

T = TypeVar("T")

_tasks: set[asyncio.Task[Any]] = set()
"""asyncio keeps only weak references."""


class Wakeup(asyncio.Event):
    """Lets a coroutine sleep until there is work. Calls of `set` while it works count as one."""

    async def sleep(self, seconds: float | None = None) -> None:
        """Return once `set` has been called since the last sleep, or after that time."""
        timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, self.set)
        await self.wait()
        self.clear()
        if timer:
            timer.cancel()


class Threads(ThreadPoolExecutor):
    """The loop's executor. No call waits for another, since some last as long as a container."""

    def __init__(self) -> None:
        super().__init__()
        self._pool = ThreadPool()

    def submit(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Make the call in a thread of its own. If the system has no thread left, raise, and never make it."""
        future = Future[T]()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        self._pool.start(work)
        return future


def run(loop: asyncio.AbstractEventLoop, main: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end, or raise the first exception of any task.

    Nothing is cancelled then: the containers may be healthy, and are left as they are for a successor.
    """
    task, crash = loop.create_task(main), loop.create_future()

    def on_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not crash.done():
            crash.set_result(context.get("exception") or RuntimeError(context["message"]))

    loop.set_exception_handler(on_error)
    loop.run_until_complete(asyncio.wait([task, crash], return_when=asyncio.FIRST_COMPLETED))
    if crash.done():
        raise crash.result()
    return task.result()


def start_task(coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Run a coroutine beside the caller. An exception in it ends the supervisor."""

    def on_done(task: asyncio.Task[None]) -> None:
        _tasks.discard(task)
        if not task.cancelled():
            task.result()

    task = asyncio.create_task(coroutine)
    task.add_done_callback(on_done)
    _tasks.add(task)
    return task


@contextmanager
def beside(*coroutines: Coroutine[Any, Any, None]) -> Iterator[None]:
    """Run coroutines for as long as the block lasts."""
    tasks = [start_task(each) for each in coroutines]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()


@contextmanager
def log_errors(doing: str) -> Iterator[None]:
    """Log any error in the block, and go on after the block."""
    try:
        yield
    except Exception as error:
        log_failure(doing, error)


def log_failure(doing: str, error: Exception) -> None:
    """Log an error that the supervisor outlives, with its traceback if we did not expect it."""
    is_expected = isinstance(error, LaunchError | OSError)
    logger.warning("cannot %s: %s", doing, error, exc_info=None if is_expected else error, stacklevel=2)
