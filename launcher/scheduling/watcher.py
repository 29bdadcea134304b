"""One waiter watches the engine and the GPUs for all, and rings those whose turn has come."""

import threading
import time
from contextlib import closing, suppress

from launcher.engine.ledger import Releases
from launcher.errors import LaunchError
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.policy import schedule

_POLL = 0.5
"""The engine tells us when a job ends. Nothing does when an outside process ends, or a waiter dies."""


class Watch:
    """While wanted, a thread stands in line to be the watcher. The kernel hands the role on with the lock."""

    def __init__(self, desk: Allocator) -> None:
        self._desk = desk
        self._wanted = threading.Event()
        self._changed = threading.Event()
        threading.Thread(target=self._stand_by, daemon=True).start()

    def want(self, wanted: bool) -> None:
        if wanted != self._wanted.is_set():
            self._wanted.set() if wanted else self._wanted.clear()
            self._changed.set()

    def _stand_by(self) -> None:
        while self._wanted.wait():
            try:
                with self._desk.board.watching():
                    if self._wanted.is_set():
                        self._watch()
            except LaunchError:
                time.sleep(_POLL)

    def _watch(self) -> None:
        board = self._desk.board
        with closing(Releases(self._desk.engine)) as releases:
            listener = threading.Thread(target=self._listen, args=[releases], daemon=True)
            listener.start()
            while self._wanted.is_set() and listener.is_alive():
                self._changed.clear()
                for ticket_id, turn in schedule(board.tickets(), self._desk.snapshot()).items():
                    if turn.needs_wakeup:
                        board.ring(ticket_id)
                board.pulse()
                self._changed.wait(_POLL)

    def _listen(self, releases: Releases) -> None:
        with suppress(LaunchError):
            for _ in releases:
                self._changed.set()
