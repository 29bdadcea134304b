"""Takes one sample of the host for all of a job's running attempts."""

import asyncio
from asyncio import to_thread
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

from launcher.placement import Reservation
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.forecast import wanted_by_waiters
from launcher.scheduling.next_run import LiveCompute
from launcher.supervisor.monitor import Monitor, Sample
from launcher.supervisor.tasks import Wakeup, log_errors, log_failure, start_task

# Memory moves most while a job loads, and short jobs need enough samples.
EARLY_PERIOD_S = 60.0
_EARLY_INTERVAL_S, _LATE_INTERVAL_S, _SETTLED_INTERVAL_S = 0.25, 1.0, 5.0
_LEDGER_FOR_WAITERS_S = 5.0
"""Where a waiting job would go depends on the other cards too, whose changes are not followed."""
_ALL_CARDS_EVERY_S = 30.0
"""Otherwise those matter only after a failure, by their sizes and faults."""
_LIST_AFTER_S = 0.2
"""A job that ends at once costs the engine nothing."""
_RETRY_AFTER_S = 2.0


class Sampler:
    """Samples regularly, and at once when a reservation on the job's cards begins or ends."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._monitors: list[Monitor] = []
        self._due = Wakeup()
        self._ledger = _Ledger(allocator, self._due.set)
        self._often_until = self._all_cards_due_at = 0.0
        self._working_percent: dict[str, int] = {}
        self._has_shown_compute = False

    @contextmanager
    def including(self, monitor: Monitor) -> Iterator[None]:
        """Sample for an attempt while the block lasts, if it has cards."""
        if monitor.usage.uuids:
            self._monitors.append(monitor)
            self._often_until = self._allocator.clock.monotonic() + EARLY_PERIOD_S
            self._due.set()
        if monitor.usage.share_mib:
            self._ledger.watch(monitor.usage.uuids)
        try:
            yield
        finally:
            self._has_shown_compute |= monitor.is_suspended  # The other runs must not wait for that one.
            self._monitors = [each for each in self._monitors if each is not monitor]
            self._ledger.cards.intersection_update(uuid for each in self._monitors for uuid in each.usage.uuids)

    def note_exit(self, monitor: Monitor) -> None:
        """Keep what an attempt has shown of its compute."""
        self._note_compute(monitor)
        self._has_shown_compute |= not monitor.usage.compute.was_obscured

    def live_compute(self) -> LiveCompute:
        """Return what the attempts so far have shown of their compute."""
        for monitor in self._monitors:
            self._note_compute(monitor)
            self._has_shown_compute |= monitor.has_shown_compute
        is_obscured = any(monitor.usage.compute.is_obscured for monitor in self._monitors)
        return LiveCompute(dict(self._working_percent), not self._has_shown_compute, is_obscured)

    async def run(self) -> None:
        """Sample for as long as the supervisor lives."""
        interval = None
        while self._allocator.gpus:
            await self._due.sleep(interval)
            if not self._monitors:
                interval = None
                continue
            try:
                sample = await self._sample()
            except Exception as error:
                log_failure("sample the GPUs", error)
                interval = _LATE_INTERVAL_S
                continue
            for monitor in [each for each in self._monitors if each.usage.container in sample.reports]:
                monitor.on_sample(sample)
            interval = self._interval()
            needed_after = [each.shares.over_limit_since or 0 for each in self._monitors]
            if self._ledger.read_at < max(
                [*needed_after, sample.at - _LEDGER_FOR_WAITERS_S if sample.has_waiters else 0]
            ):
                self._ledger.refresh()

    async def _sample(self) -> Sample:
        monitors = list(self._monitors)
        shrinking = {each.usage.container for each in monitors if each.shares.can_give_back}
        is_overgrown = any(each.shares.is_beyond_share for each in monitors)
        only: set[str] | None = {uuid for each in monitors for uuid in each.usage.uuids}
        if (now := self._allocator.clock.monotonic()) >= self._all_cards_due_at or shrinking:
            only, self._all_cards_due_at = None, now + _ALL_CARDS_EVERY_S
        ledger = self._ledger.reservations, self._ledger.read_at
        return await to_thread(self._read, monitors, only, *ledger, shrinking, is_overgrown)

    def _read(
        self,
        monitors: Sequence[Monitor],
        only: Collection[str] | None,
        reservations: Sequence[Reservation],
        ledger_read_at: float,
        shrinking: set[str],
        is_overgrown: bool,
    ) -> Sample:
        """In a thread: read the host, and for a job that keeps to its share little else."""
        allocator = self._allocator
        assert allocator.gpus
        host, now = allocator.gpus.read(only), allocator.clock.time()
        occupancy = allocator.occupancy_of(host, reservations)
        reports = {each.usage.container: each.read_reports() for each in monitors}
        tickets = allocator.queue_dir.tickets() if shrinking else []
        activities = allocator.queue_dir.activity.read().values() if tickets or is_overgrown else ()
        shrinking = shrinking | {each.container for each in activities if each.can_give_back}
        wanted = wanted_by_waiters(tickets, occupancy, shrinking) if tickets else {}
        culprits = {each.crowded_out_by for each in activities if each.crowded_out_by}
        return Sample(now, host, occupancy, ledger_read_at, reports, wanted, culprits, bool(tickets))

    def _interval(self) -> float:
        if all(each.is_settled for each in self._monitors):
            return _SETTLED_INTERVAL_S
        return _EARLY_INTERVAL_S if self._allocator.clock.monotonic() < self._often_until else _LATE_INTERVAL_S

    def _note_compute(self, monitor: Monitor) -> None:
        if (percent := monitor.usage.compute.working_percent) is not None:
            self._working_percent[monitor.run_id] = percent


class _Ledger:
    """A copy of the ledger that is kept up to date for `cards`. Listing it for every sample would load the engine."""

    def __init__(self, allocator: Allocator, on_change: Callable[[], None]) -> None:
        self.reservations: Sequence[Reservation] = ()
        self.read_at = 0.0
        """When the listing began."""
        self.cards: set[str] = set()
        self._allocator = allocator
        self._on_change = on_change
        self._due = Wakeup()
        self._is_following = False

    def watch(self, cards: Sequence[str]) -> None:
        """Add cards. The copy holds for them once it has been read again."""
        self.cards.update(cards)
        if self._is_following:
            asyncio.get_running_loop().call_later(_LIST_AFTER_S, self.refresh)
        else:
            self._is_following = True
            start_task(self._follow_events())
            start_task(self._keep_listing())

    def refresh(self) -> None:
        """List the ledger again soon."""
        if self.cards:
            self._due.set()

    async def _follow_events(self) -> None:
        refresh = partial(asyncio.get_running_loop().call_soon_threadsafe, self.refresh)

        def follow() -> None:
            with closing(self._allocator.runtime.ledger_events(self.cards)) as events:
                refresh()
                for _ in events:
                    refresh()

        await asyncio.sleep(_LIST_AFTER_S)
        while True:
            with log_errors("follow the ledger"):
                await to_thread(follow)
            self.refresh()
            await asyncio.sleep(_RETRY_AFTER_S)

    async def _keep_listing(self) -> None:
        retry_after = None
        while True:
            await self._due.sleep(retry_after)
            began, retry_after = self._allocator.clock.time(), _RETRY_AFTER_S
            with log_errors("list the ledger"):
                self.reservations = await to_thread(self._allocator.runtime.reservations)
                self.read_at, retry_after = began, None
                self._on_change()
