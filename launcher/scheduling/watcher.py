"""One waiter watches the engine and the GPUs for all, and wakes those that have something to do."""

import threading
import time
from contextlib import closing

from launcher.errors import LaunchError, logger, suppress_and_log
from launcher.runtime.interface import LedgerEvents
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.policy import schedule

_POLL_S = 0.5
"""The engine tells us when a job ends. Nothing does when an outside process ends, or a waiter dies."""
_POLL_S_PER_TICKET, _LONGEST_POLL_S = 0.01, 3.0
"""A round costs more with every ticket, so a long queue is polled less often."""


class Watcher:
    """While it is enabled, a thread waits to become the host's watcher. The kernel hands that role on with a lock."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._enabled = threading.Event()
        self._changed = threading.Event()
        self._thread: threading.Thread | None = None

    def set_enabled(self, enabled: bool) -> None:
        """Start or stop offering to watch. It does not block."""
        if enabled == self._enabled.is_set():
            return
        if enabled:
            self._enabled.set()
        else:
            self._enabled.clear()
        self._changed.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._stand_by, daemon=True)
            self._thread.start()

    def _stand_by(self) -> None:
        while self._enabled.wait():
            try:
                with self._allocator.queue_dir.watching():
                    if self._enabled.is_set():
                        self._watch()
            except Exception as error:
                logger.warning("cannot watch the host: %s", error, exc_info=not isinstance(error, LaunchError))
                time.sleep(_POLL_S)

    def _watch(self) -> None:
        queue_dir = self._allocator.queue_dir
        with closing(self._allocator.runtime.ledger_events()) as exits:
            listener = threading.Thread(target=self._listen, args=[exits], daemon=True)
            listener.start()
            while self._enabled.is_set() and listener.is_alive():
                self._changed.clear()
                tickets = queue_dir.tickets()
                for ticket_id, decision in schedule(tickets, self._allocator.reconcile()).items():
                    if decision.needs_wakeup:
                        queue_dir.wake(ticket_id)
                queue_dir.watcher_heartbeat()
                self._changed.wait(min(max(_POLL_S, len(tickets) * _POLL_S_PER_TICKET), _LONGEST_POLL_S))

    def _listen(self, exits: LedgerEvents) -> None:
        with suppress_and_log("follow the engine's events", LaunchError):
            for _ in exits:
                self._changed.set()
