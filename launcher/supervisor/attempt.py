"""One attempt at a run: a container, and a thread that follows it to its end."""

import math
import threading
import time
from collections.abc import Callable

from launcher.engine.container import Container, Ending, copy_output
from launcher.errors import LaunchError
from launcher.placement import Demand, Placement
from launcher.runs.log import Excerpt, LogWriter
from launcher.supervisor.usage import Usage


class Attempt:
    def __init__(
        self, container: Container, demand: Demand, placement: Placement, usage: Usage, log: LogWriter
    ) -> None:
        self.container = container
        self.demand = demand
        self.placement = placement
        self.usage = usage
        self.log = log
        self.excerpt = Excerpt()
        self.started_at: float | None = None
        self.last_traffic = time.time()
        self.overgrown = False
        """It was stopped for outgrowing its share."""
        self.cancel_asked_at = 0.0
        """Of a request on the board, which may be older than our knowledge of it and yet too late."""
        self.done = threading.Event()
        self.ending: Ending | None = None
        self.error: LaunchError | None = None
        """Why the container did not start."""
        self.locks_memory = False
        self._grace_sent: int | None = None

    def start(self, terminal: int | None, on_change: Callable[[], None]) -> None:
        def run() -> None:
            stream = None
            try:
                stream = self.container.start(terminal is not None)
            except LaunchError as error:
                if error.kind != "engine_down":  # If it is, the start may have gone through all the same.
                    self.error = error
                    return
            self.started_at = self.last_traffic = time.time()
            on_change()
            if stream is None:
                self.container.replay(0, self._take)
            elif terminal is None:
                copy_output(stream, self._take)
            else:
                from launcher.supervisor.terminal import join

                join(terminal, stream, self.container, self._note_traffic)
            self.ending = self.container.wait(self._take)

        self._in_thread(run, on_change)

    def resume(self, started_at: float, logged_until: float, on_change: Callable[[], None]) -> None:
        """Follow a container that another supervisor started."""

        def run() -> None:
            self.container.replay(logged_until, self._take)
            self.ending = self.container.wait(self._take)

        self.started_at = started_at
        self._in_thread(run, on_change)

    def stop(self, grace: float) -> None:
        """Call it until the attempt is done: it has no effect before the start, nor twice with one grace."""
        seconds = math.ceil(grace)
        if self.started_at and (self._grace_sent is None or seconds < self._grace_sent):
            self._grace_sent = seconds

            def send() -> None:
                if not self.container.stop(seconds):
                    self._grace_sent = None

            threading.Thread(target=send, daemon=True).start()

    def _take(self, stream: int, data: bytes) -> None:
        self.log.write(stream, data)
        self.excerpt.add(data)

    def _note_traffic(self) -> None:
        self.last_traffic = time.time()

    def _in_thread(self, run: Callable[[], None], on_change: Callable[[], None]) -> None:
        def to_the_end() -> None:
            try:
                run()
            finally:
                self.done.set()
                on_change()

        threading.Thread(target=to_the_end, daemon=True).start()
