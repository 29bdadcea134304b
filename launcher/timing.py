"""The clock, and what the user is told while something is slow to answer."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

NOTICE_AFTER_S = 1.5

notices = logging.getLogger("launcher.notices")
"""Messages that the user should see at once. The command line prints them, and a supervisor passes them on."""


class Clock:
    """The system's time. Tests replace it with one that they move."""

    def time(self) -> float:
        """Return the Unix time."""
        return time.time()

    def monotonic(self) -> float:
        """Return a time that never jumps."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        """Block the calling thread."""
        time.sleep(seconds)


@contextmanager
def notice_if_slow(what: str, after_s: float = NOTICE_AFTER_S) -> Iterator[threading.Timer]:
    """Tell the user `waiting for {what}` if the block has not ended by then, or cancelled the timer."""
    timer = threading.Timer(after_s, notices.warning, ["waiting for %s", what])
    timer.daemon = True
    timer.start()
    try:
        yield timer
    finally:
        timer.cancel()
