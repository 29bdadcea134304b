"""Simulated time and threads. Each thread is a greenlet, so a seed fixes how they interleave."""

import heapq
import itertools
from collections import deque

from greenlet import GreenletExit, getcurrent, greenlet

from launcher.backends.local.supervisor.loop import EventLoop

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
        assert not getcurrent().must_not_block, "a callback on the event loop has blocked"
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


class SimulatedLoop(EventLoop):
    """The product's loop on simulated threads. A callback that blocks fails the test."""

    def __init__(self, scheduler, process):
        super().__init__(scheduler)
        self._process = process
        self._posted = deque()
        self._waiters = []

    def post(self, callback):
        self._posted.append(callback)
        self.clock.wake(self._waiters)

    def run_until(self, is_done):
        getcurrent().must_not_block = True
        super().run_until(is_done)
        getcurrent().must_not_block = False

    def _start_thread(self, run):
        self.clock.spawn(run, self._process)

    def _next_event(self, timeout):
        if not self._posted:
            self.clock.wait(self._waiters, timeout)
        return self._posted.popleft() if self._posted else None
