"""The `queued` phase: posts the job's ticket, and gets each waiting run its GPUs."""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from msgspec import Struct

from launcher.backends.local.admission import Admission, ticket_for
from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.loop import BackgroundTask, Timer, log_failure
from launcher.backends.local.supervisor.queue_presence import QueuePresence
from launcher.backends.local.supervisor.wait_limit import WaitLimit, wait_limit
from launcher.errors import Exit, LaunchError, TransientError, logger
from launcher.placement import Demand, Placement
from launcher.runs.record import ATTEMPT_PHASES, Phase, Record
from launcher.runtime.request import request_for
from launcher.scheduling.allocator import Allocation, busy_error
from launcher.scheduling.policy import Ticket
from launcher.scheduling.watcher import Watcher

_POLL_S = 1.0
_POLL_WITH_WATCHER_S, _POLL_FURTHER_BACK_S = 60.0, 180.0
"""The watcher may judge otherwise than we do, if it is of another version or sees other cards."""
_ERRORS_IN_A_ROW = 10
"""Once things have worked, a passing error of the engine or the disk must not end a long wait."""


class _Try(Struct):
    """One try to start the next run: what its thread needs to know, and two flags that it shares with the loop."""

    admission: Admission
    root: Record
    run: Record
    queued: int
    under_way: int
    peaks_mib: list[int]
    """Of this job's runs that have succeeded, where the share is learnt. 0 if none was seen."""
    next_in_line_since: float | None
    may_start: bool
    expired: WaitLimit | None
    is_abandoned: bool = False
    is_creating: bool = False


class _Waiting(Struct, frozen=True):
    ticket: Ticket
    reason: str | None
    """None during a pause."""
    cards: list[str]
    is_posted: bool
    is_watched: bool


class Dispatcher:
    """Starts a job's queued runs, one at a time and in order.

    `on_wake` is called when another process writes to the job's FIFO, and `on_error` when the runs that wait cannot
    be started at all.
    """

    def __init__(
        self,
        context: Context,
        watcher: Watcher,
        interactive: bool,
        on_allocated: Callable[[str, Allocation, list[str]], None],
        on_wake: Callable[[], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._context = context
        self._interactive = interactive
        self._on_allocated = on_allocated
        self._on_wake = on_wake
        self._on_error = on_error
        self._order: deque[str] = deque()
        """Ids of queued runs, and of some that have left that phase since."""
        self._admission: Admission | None = None
        self._current: _Try | None = None
        self._counts = (0, 0, 0)
        self._start_after = 0.0
        self._next_in_line_since: float | None = None
        self._has_announced = False
        self._errors_left = 0
        self._limit_timer = Timer()
        self.has_tried = False
        self.has_waited = False
        self.has_created = False
        loop = context.loop
        self._trying = BackgroundTask(loop, "start a run", self._begin_try, self._on_tried, self._on_try_failed)
        self._presence = QueuePresence(context, watcher, self._on_woken, self._trying.request)

    @property
    def is_creating(self) -> bool:
        """Whether a container may be about to appear."""
        return self._current is not None and self._current.is_creating

    def open(self, admission: Admission, is_new: bool) -> None:
        """Allow runs to start. For a new job, the first error is final."""
        self._admission = admission
        self._errors_left = 0 if is_new else _ERRORS_IN_A_ROW
        self._trying.request()

    def add(self, run_id: str, first: bool) -> None:
        """Put a queued run in line."""
        if first:
            self._order.appendleft(run_id)
        else:
            self._order.append(run_id)
        self._trying.request()

    def pause(self, seconds: float) -> None:
        """Keep the job's place in the queue, but start nothing for that long."""
        self._start_after = max(self._start_after, self._context.loop.clock.monotonic() + seconds)

    def review(self) -> None:
        """Try again, and work out the `--wait` limit anew, if runs have changed phase."""
        recorder = self._context.recorder
        counts = (recorder.count(Phase.QUEUED), recorder.count(Phase.HELD), recorder.count(*ATTEMPT_PHASES))
        if counts != self._counts:
            self._counts = counts
            self._trying.request()
            self._set_limit_timer()
        if self._current and self._context.recorder[self._current.run.id].phase is not Phase.QUEUED:
            self._current.is_abandoned = True

    def _set_limit_timer(self) -> None:
        self._limit_timer.cancel()
        if limit := wait_limit(self._context.recorder):
            seconds = max(limit.ends_at - self._context.loop.clock.time(), 0)
            self._limit_timer = self._context.loop.call_later(seconds, self._on_limit)

    def _on_limit(self) -> None:
        recorder = self._context.recorder
        if not (limit := wait_limit(recorder)) or limit.ends_at > self._context.loop.clock.time():
            self._set_limit_timer()
        elif self._admission and recorder.count(Phase.QUEUED):
            self._trying.request()  # The last try, which also finds out who has the cards.
        else:
            self._on_error(limit.error(recorder.root.waiting_for))

    def _begin_try(self) -> Callable[[], Allocation | _Waiting | None] | None:
        recorder, clock = self._context.recorder, self._context.loop.clock
        while self._order and recorder[self._order[0]].phase is not Phase.QUEUED:
            self._order.popleft()
        if not self._order or not self._admission:
            withdraw = partial(self._context.allocator.queue_dir.withdraw, recorder.id)
            return withdraw if self._presence.may_have_ticket else None
        runs = recorder.runs if self._admission.learns_share else []
        limit = wait_limit(recorder)
        expired = limit if limit and limit.ends_at <= clock.time() else None
        self._current = _Try(
            self._admission,
            recorder.root,
            recorder[self._order[0]],
            queued=recorder.count(Phase.QUEUED),
            under_way=recorder.count(*ATTEMPT_PHASES),
            peaks_mib=[run.peak_gpu_memory_mib or 0 for run in runs if run.state == "succeeded"],
            next_in_line_since=self._next_in_line_since,
            may_start=expired is not None or clock.monotonic() >= self._start_after,
            expired=expired,
        )
        self._presence.may_have_ticket = True
        return partial(self._try, self._current)

    def _try(self, try_: _Try) -> Allocation | _Waiting | None:
        """In a thread: reserve GPUs for the run or post the ticket. Return None if enough runs are under way."""
        allocator, queue_dir = self._context.allocator, self._context.allocator.queue_dir
        demand = try_.run.retry_demand or self._first_demand(try_)
        count = min(try_.queued, self._most_at_once(try_, demand) - try_.under_way)
        if count <= 0:
            queue_dir.withdraw(try_.root.id)
            return None
        ticket = replace(ticket_for(try_.root, demand, count), next_in_line_since=try_.next_in_line_since)
        if not try_.may_start:
            return _Waiting(ticket, None, [], queue_dir.post(ticket), is_watched=False)
        result = allocator.reserve(ticket, partial(self._create, try_))
        if isinstance(result, Allocation):
            return result
        decision, occupancy = result
        if try_.expired:
            raise busy_error(decision, occupancy, try_.expired.waited)
        since = (try_.next_in_line_since or self._context.loop.clock.time()) if decision.next_in_line else None
        ticket = replace(ticket, next_in_line_since=since)
        is_watched = try_.admission.sees_gpus or queue_dir.is_watched()
        return _Waiting(ticket, decision.reason, occupancy.describe(demand.pool), queue_dir.post(ticket), is_watched)

    def _first_demand(self, try_: _Try) -> Demand:
        earlier = self._context.workspace.learnt_peak_mib(try_.root.job) if try_.admission.learns_share else None
        return try_.admission.demand_after(max([earlier or 0, *try_.peaks_mib]))

    def _most_at_once(self, try_: _Try, demand: Demand) -> int:
        if try_.admission.learns_share and demand.share_mib is None and not try_.peaks_mib:
            return 1  # The first run measures for the rest.
        is_limited_by_host = demand.count or demand.cpus
        cores = self._context.allocator.runtime.info.cpus
        return try_.root.job.parallel or (try_.queued + try_.under_way if is_limited_by_host else cores)

    def _create(self, try_: _Try, placement: Placement) -> str:
        # Set before the check, as the loop sets its flag before it reads this: one of the two sees the other.
        try_.is_creating = self.has_created = True
        if try_.is_abandoned:
            raise TransientError(Exit.TERMINATED, "cancelled", f"{try_.run.id} no longer waits")
        runtime, plan = self._context.allocator.runtime, try_.admission.plan(try_.run)
        self._context.workspace.create_folders(plan)
        attempt, now = try_.run.attempts + 1, self._context.loop.clock.time()
        return runtime.create(request_for(plan, placement, runtime.traits(), attempt, now, self._interactive))

    def _on_tried(self, result: Allocation | _Waiting | None) -> None:
        try_, self._current = self._current, None
        # A sweep keeps its ticket from one start to the next.
        if result is None or (isinstance(result, Allocation) and try_ and try_.queued == 1):
            self._presence.set_withdrawn()
        if try_ is None:
            return
        self.has_tried, self._errors_left = True, _ERRORS_IN_A_ROW
        if isinstance(result, _Waiting):
            self._on_waiting(result, try_.admission)
            return
        if self._context.recorder.root.active:
            self._context.recorder.update(try_.root.id, waiting_for=None)
        if result:
            self._next_in_line_since, self._has_announced = None, self._context.recorder.is_sweep
            self._on_allocated(try_.run.id, result, try_.admission.card_warnings(result.placement.gpus))
            self._trying.request()

    def _on_waiting(self, waiting: _Waiting, admission: Admission) -> None:
        recorder = self._context.recorder
        self.has_waited, self._next_in_line_since = True, waiting.ticket.next_in_line_since
        self._presence.set_waiting(can_watch=waiting.is_posted and admission.sees_gpus)
        will_be_woken = waiting.is_posted and waiting.is_watched and self._presence.is_listening
        unless_woken = _POLL_WITH_WATCHER_S if self._next_in_line_since else _POLL_FURTHER_BACK_S
        self._trying.request_later((unless_woken if will_be_woken else _POLL_S) * random.uniform(0.75, 1))
        if waiting.reason is None or not recorder.count(Phase.QUEUED):
            return
        why = f"{waiting.ticket.demand}: {waiting.reason}"
        if why != recorder.root.waiting_for:
            logger.debug("%s", "\n".join([f"the job waits for {why}", *waiting.cards]))
            recorder.update(recorder.id, waiting_for=why)
        if not self._has_announced and not recorder.count(*ATTEMPT_PHASES):
            self._has_announced = True
            recorder.say(recorder.id, "\n".join([f"waiting for {why}", *waiting.cards]))

    def _on_try_failed(self, error: Exception) -> None:
        try_, self._current = self._current, None
        self.has_tried = True
        self._trying.request_later(_POLL_S)
        log_failure("start a run", error)
        if try_ is None or try_.is_abandoned:
            return
        if not isinstance(error, TransientError):
            self._errors_left -= 1
        is_users_mistake = isinstance(error, LaunchError) and error.exit_code == Exit.JOB_FILE
        if try_.expired or is_users_mistake or self._errors_left < 0:
            self._on_error(error)
        elif self._context.recorder.count(Phase.QUEUED):
            self._context.recorder.update(try_.root.id, waiting_for=f"the host: {error}")

    def _on_woken(self) -> None:
        self._on_wake()
        self._trying.request()
