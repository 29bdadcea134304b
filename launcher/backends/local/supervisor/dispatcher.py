"""The `queued` phase: posts the job's ticket, and gets each waiting run its GPUs."""

import random
from collections import deque
from collections.abc import Callable
from functools import partial

from launcher.backends.local.admission import Admission
from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.loop import BackgroundTask, Timer, log_failure
from launcher.backends.local.supervisor.next_run import LiveCompute, first_ready, is_alike, rank
from launcher.backends.local.supervisor.queue_presence import QueuePresence
from launcher.backends.local.supervisor.start_try import Deferred, StartTry, Waiting, defer, try_to_start, withdraw
from launcher.backends.local.supervisor.wait_limit import wait_limit
from launcher.errors import Exit, LaunchError, TransientError, logger
from launcher.placement.estimates import MAX_OBSERVATIONS, Observation, Timing
from launcher.plan import Plan
from launcher.runs.record import ATTEMPT_PHASES, Phase, Record
from launcher.scheduling.allocator import Allocation
from launcher.scheduling.model import Ticket
from launcher.units import format_duration

_POLL_S = 1.0
_POLL_WITH_WATCHER_S, _POLL_FURTHER_BACK_S = 60.0, 180.0
"""The watcher may judge otherwise than we do, if it is of another version or sees other cards."""
_BRIEF_POLL_S, _POLL_OWN_RUNS_S = 0.25, 5.0
_ERRORS_IN_A_ROW = 10
"""Once things have worked, a passing error of the engine or the disk must not end a long wait."""
_FOR_A_MEASUREMENT = Deferred("one of its runs to show how much GPU memory they need", is_brief=True)
_OTHER_NAMES_DO_NOT_COUNT = (
    "`memory: auto` takes whole GPUs, because it learns only from runs of the same `name`, and this file's earlier "
    "runs had others. Keep one name for all trials, and pass what differs as arguments or in `env`"
)


class Dispatcher:
    """Starts a job's queued runs, one at a time and in order.

    `on_error` is called when the runs that wait cannot be started at all.
    """

    def __init__(
        self,
        context: Context,
        presence: QueuePresence,
        interactive: bool,
        live_compute: Callable[[], LiveCompute],
        on_allocated: Callable[[str, Allocation, Plan, list[str]], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._context = context
        self._interactive = interactive
        self._live_compute = live_compute
        self._on_allocated = on_allocated
        self._presence = presence
        self._on_error = on_error
        self._order: deque[str] = deque()
        """Ids of queued runs, and of some that have left that phase since."""
        self._is_sorted = True
        self._admission: Admission | None = None
        self._current: StartTry | None = None
        self._counts = (0, 0, 0)
        self._start_after = 0.0
        self._last_ticket: Ticket | None = None
        self._may_have_ticket = True  # An earlier supervisor may have left one.
        self._timings: list[Timing] | None = None
        self._own_timings: deque[Timing] = deque(maxlen=MAX_OBSERVATIONS)
        self._has_announced = False
        self._errors_left = 0
        self._limit_timer = Timer()
        self.has_tried = False
        self._has_created = False
        self._has_explained_deferral = False
        self._earlier: list[Observation] = []
        loop = context.loop
        self._trying = BackgroundTask(loop, "start a run", self._begin_try, self._on_tried, self._on_try_failed)

    @property
    def is_creating(self) -> bool:
        """Whether a container may be about to appear."""
        return self._current is not None and self._current.is_creating

    @property
    def has_created(self) -> bool:
        """Whether it may ever have created a container."""
        return self._has_created or self.is_creating

    def open(self, admission: Admission, is_new: bool) -> None:
        """Allow runs to start. For a new job, the first error is final."""
        self._admission = admission
        self._errors_left = 0 if is_new else _ERRORS_IN_A_ROW
        self._trying.request()

    def add(self, run_id: str) -> None:
        """Put a queued run in line."""
        self._order.append(run_id)
        self.note_update()

    def try_again(self) -> None:
        """See whether a run can start now."""
        self._trying.request()

    def note_update(self) -> None:
        """Take in that queued runs ask for something else, or have another priority."""
        self._is_sorted = False
        self._trying.request()

    def note_success(self, run: Record) -> None:
        """Learn how long the job's runs take."""
        seconds = (run.finished_at or 0) - (run.started_at or 0) - run.suspended_seconds
        self._own_timings.appendleft(Timing(run.parameters, run.job.args, seconds))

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

    def _begin_try(self) -> Callable[[], Allocation | Waiting | Deferred] | None:
        recorder, clock = self._context.recorder, self._context.loop.clock
        if not self._is_sorted:
            self._order, self._is_sorted = deque(sorted(set(self._order), key=lambda each: rank(recorder[each]))), True
        while self._order and recorder[self._order[0]].phase is not Phase.QUEUED:
            self._order.popleft()
        if not self._order or not self._admission:
            return partial(withdraw, self._context, recorder.id) if self._may_have_ticket else None
        first = recorder[self._order[0]]
        admission = self._admission.after_update(first)
        runs = recorder.runs if admission.shares_cards else []
        queued = (recorder[run_id] for run_id in self._order if recorder[run_id].phase is Phase.QUEUED)
        alike = [run for run in queued if is_alike(run, first)]
        run = first_ready(alike, runs, self._earlier, clock.time()) if admission.learns_share else first
        limit = wait_limit(recorder)
        expired = limit if limit and limit.ends_at <= clock.time() else None
        self._current = StartTry(
            admission,
            recorder.root,
            run or first,
            runs,
            queued=recorder.count(Phase.QUEUED),
            alike=len(alike),
            under_way=recorder.count(*ATTEMPT_PHASES),
            live=self._live_compute(),
            last_ticket=self._last_ticket,
            timings=self._timings,
            own_timings=list(self._own_timings),
            may_start=expired is not None or clock.monotonic() >= self._start_after,
            expired=expired,
            earlier=self._earlier,
        )
        self._may_have_ticket = True
        if run is None:
            return partial(defer, self._context, self._current, _FOR_A_MEASUREMENT)
        return partial(try_to_start, self._context, self._current, self._interactive)

    def _end_try(self) -> StartTry | None:
        try_, self._current = self._current, None
        if try_:
            self.has_tried, self._earlier, self._timings = True, try_.earlier, try_.timings
            self._has_created |= try_.is_creating
        return try_

    def _on_tried(self, result: Allocation | Waiting | Deferred) -> None:
        recorder = self._context.recorder
        if try_ := self._end_try():
            self._errors_left = _ERRORS_IN_A_ROW
            if try_.other_names_ran:
                recorder.warn(recorder.id, [_OTHER_NAMES_DO_NOT_COUNT])
        if isinstance(result, Deferred):
            self._on_deferred(result)
            return
        assert try_
        if isinstance(result, Waiting):
            self._on_waiting(result, try_.admission)
            if result.awaits_victims:
                self._trying.request_later(_POLL_S)
            elif try_.avoids_own_runs:
                self._trying.request_later(_POLL_S if try_.live.is_unknown else _POLL_OWN_RUNS_S)
            return
        if try_.queued == 1:  # Otherwise a sweep keeps its ticket from one start to the next.
            self._may_have_ticket = False
            self._presence.set_not_waiting(recorder.id)
        self._trying.request()
        if recorder[try_.run.id].job != try_.run.job:  # It was updated meanwhile.
            remove = partial(self._context.allocator.runtime.remove, result.container)
            self._context.loop.run_in_thread(remove, lambda _: None, partial(log_failure, "remove a container"))
            return
        if recorder.root.active and not recorder.root.hold_reason:
            recorder.update(recorder.id, waiting_for=None)
        self._last_ticket, self._has_announced = None, recorder.is_sweep
        assert try_.plan
        warnings = [*try_.admission.card_warnings(result.placement.gpus), *try_.warnings]
        if try_.timeout != try_.run.job.timeout:
            warnings.append(f"its time limit is the site's max_timeout, now {format_duration(try_.timeout or 0)}")
        recorder.update(try_.run.id, ports=try_.ports, job=try_.plan.job)
        self._on_allocated(try_.run.id, result, try_.plan, warnings)

    def _on_deferred(self, deferred: Deferred) -> None:
        recorder = self._context.recorder
        self._may_have_ticket, self._last_ticket = deferred.has_ticket, None
        self._presence.set_not_waiting(recorder.id)
        if deferred.waiting_for:
            self._trying.request_later(_BRIEF_POLL_S if deferred.is_brief else _POLL_OWN_RUNS_S)
        if deferred.waiting_for and not deferred.is_brief and not self._has_explained_deferral:
            self._has_explained_deferral = True
            recorder.say(recorder.id, f"the other runs wait for {deferred.waiting_for}")
        if recorder.is_sweep and not recorder.root.hold_reason and recorder.count(Phase.QUEUED, *ATTEMPT_PHASES):
            recorder.update(recorder.id, waiting_for=deferred.waiting_for)

    def _on_waiting(self, waiting: Waiting, admission: Admission) -> None:
        recorder = self._context.recorder
        self._last_ticket = waiting.ticket
        self._presence.set_waiting(recorder.id, can_watch=waiting.is_posted and admission.sees_gpus)
        will_be_woken = waiting.is_posted and waiting.is_watched and self._presence.is_listening
        unless_woken = _POLL_WITH_WATCHER_S if waiting.ticket.next_in_line_since else _POLL_FURTHER_BACK_S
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
        try_, self.has_tried = self._end_try(), True
        self._trying.request_later(_POLL_S)
        log_failure("start a run", error)
        if try_ is None or try_.is_abandoned:
            return
        if not isinstance(error, TransientError):
            self._errors_left -= 1
        is_users_mistake = isinstance(error, LaunchError) and (
            error.exit_code == Exit.JOB_FILE or error.kind == "never_fits"
        )
        if try_.expired or is_users_mistake or self._errors_left < 0:
            self._on_error(error)
        elif self._context.recorder.count(Phase.QUEUED):
            self._context.recorder.update(try_.root.id, waiting_for=f"the host: {error}")
