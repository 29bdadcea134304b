"""One waiter watches the engine and the GPUs for all, and wakes those that have something to do."""

import math
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import closing

from launcher.errors import LaunchError, logger, suppress_and_log
from launcher.placement import Reservation
from launcher.runs.record import root_of
from launcher.runtime.docker.events import LedgerEvents
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.decision import Decision
from launcher.scheduling.policy import schedule

_POLL_S = 0.5
"""The engine tells us when a job ends. Nothing does when an outside process ends, or a waiter dies."""
_POLL_S_PER_TICKET, _LONGEST_POLL_S = 0.01, 3.0
"""A round costs more with every ticket, so a long queue is polled less often."""
_START_TAKES_S, _CORRECT_WITHIN_S = 0.3, 3.0
_TAKEOVER_S = 3.0
"""Time for a job's viewer to give it a new supervisor."""
_SLOWEST_SUSPENSION_S = 150.0
"""The driver moves about 2 GiB a second."""


class WakeOrder:
    """Wakes those that start first. One that only corrects its ticket would compete for the lock and the CPU."""

    def __init__(self, now: float) -> None:
        self._last_start = now  # The last watcher has mostly left because its own job starts.
        self._postponed_since = math.inf

    def due(self, decisions: Collection[Decision], now: float) -> list[str]:
        """Return the ids of the jobs to wake now."""
        due = [each for each in decisions if each.placements]
        if due:
            self._last_start, self._postponed_since = now, min(self._postponed_since, now)
        if now >= min(self._last_start + _START_TAKES_S, self._postponed_since + _CORRECT_WITHIN_S):
            due, self._postponed_since = [each for each in decisions if each.needs_wakeup], math.inf
        return list(dict.fromkeys(root_of(each.ticket.id) for each in due))


class Watcher:
    """While it is enabled, a thread waits to become the host's watcher. The kernel hands that role on with a lock."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._enabled = threading.Event()
        self._changed = threading.Event()
        self._thread: threading.Thread | None = None
        self._victim_since: dict[str, float] = {}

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
        order, quota = WakeOrder(time.monotonic()), self._allocator.settings().gpus_per_user
        with closing(self._allocator.runtime.ledger_events()) as exits:
            listener = threading.Thread(target=self._listen, args=[exits], daemon=True)
            listener.start()
            while self._enabled.is_set() and listener.is_alive():
                self._changed.clear()
                tickets = queue_dir.tickets()
                decisions = schedule(tickets, self._allocator.reconcile()).values()
                # Under a new quota, some jobs may never fit.
                before, quota = quota, self._allocator.settings().gpus_per_user
                everybody = {root_of(ticket.id) for ticket in tickets} if quota != before else ()
                for job_id in everybody or order.due(decisions, time.monotonic()):
                    queue_dir.wake(job_id)
                self._wake_victims([victim for each in decisions for victim in each.victims])
                queue_dir.watcher_heartbeat()
                self._changed.wait(min(max(_POLL_S, len(tickets) * _POLL_S_PER_TICKET), _LONGEST_POLL_S))

    def _wake_victims(self, victims: Sequence[Reservation]) -> None:
        """Have their supervisors make room. Where that is gone or frozen, stop a preemptible job from here."""
        now = time.monotonic()
        self._victim_since = {each.container: self._victim_since.get(each.container, now) for each in victims}
        for victim in victims:
            has_supervisor = self._allocator.queue_dir.wake(root_of(victim.id))
            allowed_s = _SLOWEST_SUSPENSION_S + (victim.give_way_s or 0) if has_supervisor else _TAKEOVER_S
            if victim.is_preemptible and now > self._victim_since.get(victim.container, now) + allowed_s:
                self._victim_since[victim.container] = math.inf
                threading.Thread(target=self._stop, args=[victim.container], daemon=True).start()

    def _stop(self, container: str) -> None:
        logger.info("stopping the preemptible container %s, whose supervisor does not", container)
        with suppress_and_log("stop a preemptible container", LaunchError):
            self._allocator.runtime.container(container).stop()
        self._victim_since.pop(container, None)

    def _listen(self, exits: LedgerEvents) -> None:
        with suppress_and_log("follow the engine's events", LaunchError):
            for _ in exits:
                self._changed.set()
