"""Simulated time and threads. Each thread is a greenlet, so a seed fixes how they interleave."""

import asyncio
import heapq
import itertools
from concurrent.futures import Future

from greenlet import GreenletExit, getcurrent, greenlet

from launcher.supervisor import tasks

START = 1_000_000.0


class Process:
    """Owns threads. Once it is dead, none of them runs again."""

    def __init__(self):
        self.is_alive = True


class Scheduler:
    """Runs threads in the order of their times. It is also the product's `Clock`."""

    def __init__(self):
        self.now = START
        self._main = getcurrent()
        self._due = []
        self._order = itertools.count()
        self._threads = []

    def time(self):
        return self.now

    monotonic = time

    def spawn(self, work, process=None, delay=0.0):
        thread = greenlet(work, self._main)
        thread.process, thread.turn, thread.must_not_block = process or Process(), 0, False
        self._threads.append(thread)
        self._resume(thread, delay)

    def sleep(self, seconds):
        assert not getcurrent().must_not_block, "a coroutine has blocked"
        self.wait([], seconds)

    def wait(self, waiters, timeout=None):
        """Blocks until `wake(waiters)` or the timeout."""
        thread = getcurrent()
        if not thread.process.is_alive:  # A killed process runs no `finally` blocks.
            raise GreenletExit
        waiters.append((thread, thread.turn))
        if timeout is not None:
            self._resume(thread, timeout)
        self._main.switch()

    def wake(self, waiters):
        for thread, turn in waiters:
            if thread.turn == turn:
                self._resume(thread, 0)
        waiters.clear()

    def run(self, seconds, until=lambda: False):
        """Moves the clock on by that much, or until the condition holds."""
        end = self.now + seconds
        while self._due and self._due[0][0] <= end:
            if until():
                return
            self.now, _, thread, turn = heapq.heappop(self._due)
            if thread.process.is_alive and thread.turn == turn:
                thread.turn += 1
                thread.switch()
        self.now = self.now if until() else end

    def close(self):
        for thread in self._threads:
            thread.process.is_alive = False
        for thread in self._threads:
            thread.throw()

    def _resume(self, thread, delay):
        heapq.heappush(self._due, (self.now + max(delay, 1e-6), next(self._order), thread, thread.turn))


class SimulatedLoop(asyncio.BaseEventLoop):
    """asyncio's own loop, on simulated time and threads. A coroutine that blocks fails the test."""

    def __init__(self, scheduler, process):
        super().__init__()
        self._scheduler, self._process, self._waiters = scheduler, process, []
        self._selector = self
        self._clock_resolution = 1e-6

    def time(self):
        return self._scheduler.now

    def run_in_executor(self, executor, call, *arguments):
        result = Future()
        result.set_running_or_notify_cancel()

        def work():
            try:
                result.set_result(call(*arguments))
            except Exception as error:
                result.set_exception(error)

        self._scheduler.spawn(work, self._process)
        return asyncio.wrap_future(result, loop=self)

    def run_forever(self):
        """All loops share one real thread, so each is the running one only while it has its turn."""
        asyncio._set_running_loop(self)
        getcurrent().must_not_block = True
        try:
            while not self._stopping:
                self._run_once()
        finally:
            asyncio._set_running_loop(None)

    def select(self, timeout):
        if timeout != 0:
            asyncio._set_running_loop(None)
            self._scheduler.wait(self._waiters, timeout)
            asyncio._set_running_loop(self)

    def discard(self):
        """Drops what was under way when the process ended."""
        for task in asyncio.all_tasks(self):
            task._log_destroy_pending = False
            tasks._tasks.discard(task)
            task.get_coro().close()
        self.set_exception_handler(lambda *_: None)
        self.close()

    def _write_to_self(self):
        self._scheduler.wake(self._waiters)

    def _process_events(self, events):
        pass
