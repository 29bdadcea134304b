"""The runs that have not started: their ticket, their wait, and their start when the turn comes."""

import random
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from launcher.engine.container import Container
from launcher.engine.request import request_for
from launcher.errors import LaunchError, folder_error
from launcher.host import as_devices
from launcher.placement import Demand, Placement
from launcher.plan import code
from launcher.runs import outcome
from launcher.runs.record import names_of
from launcher.scheduling.allocator import Allocation
from launcher.scheduling.policy import Ticket
from launcher.scheduling.queue_dir import HEARTBEAT
from launcher.scheduling.watcher import Watch
from launcher.supervisor.admission import Admission, busy_error
from launcher.supervisor.attempt import Attempt
from launcher.supervisor.inbox import Inbox
from launcher.supervisor.journal import Journal
from launcher.supervisor.running import Running
from launcher.supervisor.usage import Usage
from launcher.units import format_duration

_ALONE_INTERVAL = 1.0
_UNRUNG_INTERVAL = 60.0
"""The watcher may judge otherwise than we do, if it is of another version or sees other cards."""
_LATER_PATIENCE = 3600.0
_ERRORS_IN_A_ROW = 10
"""Once things have worked, a passing error of the engine or the disk must not end a long wait."""


class Waiting:
    def __init__(
        self, admission: Admission, revision: code.Revision, journal: Journal, running: Running, inbox: Inbox
    ) -> None:
        self.runs: dict[str, Demand | None] = dict.fromkeys(journal.run_ids)
        """In order. A retry brings its own demand."""
        self._admission = admission
        self._desk = admission.desk
        self._revision = revision
        self._journal = journal
        self._running = running
        self._inbox = inbox
        self._watch = Watch(admission.desk)
        self._patience = admission.submission.wait
        self._since = time.monotonic()
        self._next_try = 0.0
        self._posted: Ticket | None = None
        self._earmarked_at: float | None = None
        self._announced = False
        self._tolerance = 0

    def retry(self, run_id: str, demand: Demand) -> None:
        self.runs = {run_id: demand, **self.runs}

    def tend(self, prompted: bool) -> float:
        """Start what may start. Returns the seconds until it wants to be called again."""
        board, now = self._desk.board, time.monotonic()
        if self._running.attempts:
            self._since = now
        overdue = self._patience is not None and now >= self._since + self._patience
        if not board.heartbeat() or self._inbox.has_lost_bell:
            self._inbox.hang_bell(board.hang_bell(self._journal.id))
            prompted = True
        if prompted or overdue or now >= self._next_try or (self._posted and not board.is_watched()):
            self._next_try = self._try(overdue) + time.monotonic()
        if not self.runs:
            self._withdraw()
            return _UNRUNG_INTERVAL
        due = self._next_try
        if self._patience is not None and not self._running.attempts:
            due = min(due, self._since + self._patience)
        return min(due - time.monotonic(), HEARTBEAT)

    def _try(self, overdue: bool) -> float:
        """Returns the seconds until the next try. One start at a time, so that the loop tends all else between."""
        try:
            started = bool(self.runs) and self._start_next(overdue)
        except LaunchError as error:
            if error.kind != "engine_down":
                self._tolerance -= 1
            if overdue or self._tolerance < 0:
                self._fail_all(error)
            return _ALONE_INTERVAL
        self._tolerance = _ERRORS_IN_A_ROW
        if started:
            return 0
        is_rung = self._posted and self._inbox.bell and (self._admission.sees_gpus or self._desk.board.is_watched())
        return (_UNRUNG_INTERVAL if is_rung else _ALONE_INTERVAL) * random.uniform(0.75, 1)

    def _start_next(self, overdue: bool) -> bool:
        if self._journal.root.job.gpus.memory_mib == "auto":
            self._journal.try_to_save()  # What the last run has taught.
        run_id = next(iter(self.runs))
        demand = self.runs[run_id] or self._admission.first_demand()
        if not (count := min(len(self.runs), self._slots(demand))):
            self._withdraw()
            return False
        ticket = replace(self._admission.ticket(self._journal.root, demand, count), earmarked_at=self._earmarked_at)
        self._posted = None
        result = self._desk.reserve(ticket, partial(self._create, run_id))
        if isinstance(result, Allocation):
            del self.runs[run_id]
            self._earmarked_at = None
            self._start(run_id, demand, result)
            return True
        if overdue:
            waited = f"within {format_duration(self._patience)}" if self._patience else "now"
            raise busy_error(result, self._desk.snapshot(), waited)
        self._earmarked_at = (self._earmarked_at or time.time()) if result.earmarks else None
        self._post(replace(ticket, earmarked_at=self._earmarked_at), result.reason)
        return False

    def _slots(self, demand: Demand) -> int:
        """How many more runs may be under way."""
        job = self._journal.root.job
        limit = job.parallel or (len(self._journal.run_ids) if demand.count or demand.cpus else self._desk.engine.cpus)
        measuring = job.gpus.memory_mib == "auto" and demand.count and demand.share_mib is None
        if measuring and not any(run.state == "succeeded" for run in self._journal.runs):
            limit = 1
        return max(limit - len(self._running.attempts), 0)

    def _post(self, ticket: Ticket, reason: str) -> None:
        self._posted = ticket if self._desk.board.post(ticket) else None
        # Who cannot see the GPUs cannot watch for others, and may have nobody to do it for them.
        self._watch.want(self._posted is not None and self._admission.sees_gpus)
        self._journal.put(replace(self._journal.root, waiting_for=f"{ticket.demand}: {reason}"))
        if not self._announced and not self._running.attempts:
            self._announced = True
            with suppress(LaunchError):
                cards = self._desk.snapshot().describe(ticket.demand.pool)
                self._journal.log.say("\n".join([f"waiting for {ticket.demand}: {reason}", *cards]))

    def _withdraw(self) -> None:
        self._desk.board.withdraw(self._journal.id)
        self._posted = None
        self._watch.want(False)

    def _create(self, run_id: str, placement: Placement) -> str:
        run, engine = self._journal[run_id], self._desk.engine
        plan = self._admission.plan(run)
        try:
            plan.create_folders()
        except OSError as error:
            raise folder_error(error) from None
        terminal = self._admission.submission.terminal is not None
        return request_for(engine, plan, placement, run.attempts + 1, terminal).create(engine)

    def _start(self, run_id: str, demand: Demand, grant: Allocation) -> None:
        journal, placement = self._journal, grant.placement
        usage = Usage(grant.container, placement.gpus, grant.host, self._desk.settings.idle_threshold)
        attempt = Attempt(
            Container(self._desk.engine, grant.container), demand, placement, usage, journal.log_of(run_id)
        )
        attempt.locks_memory = self._desk.engine.may_lock_memory
        journal.warn(run_id, self._admission.card_warnings(placement.gpus))
        attempt.log.say(f"starting {journal[run_id].name} ({run_id}): {as_devices(usage.gpus)}")
        attempt.start(self._admission.submission.terminal, self._inbox.wake)
        self._running.attempts[run_id] = attempt

        run = journal[run_id]
        journal.put(
            replace(
                run,
                state="running",
                attempts=run.attempts + 1,
                started_at=time.time(),
                waiting_for=None,
                gpus=names_of(usage.gpus),
                gpu_memory_mib=placement.share_mib,
                peak_gpu_memory_mib=None,
            )
        )
        journal.put(replace(journal.root, state="running", waiting_for=None))
        self._note_revision(run_id)
        self._announced = journal.is_sweep
        # --wait is about the first start. Work that has begun is not given up so lightly.
        self._patience = None if self._patience is None else max(self._patience, _LATER_PATIENCE)

    def _note_revision(self, run_id: str) -> None:
        run = self._journal[run_id]
        at_once = not self._announced and time.time() < run.submitted_at + 0.5
        if run.job.snapshot or at_once:
            return
        if (now := code.revision(run.job.code)).differs_from(self._revision):
            self._journal.put(outcome.at_revision(run, now))
            self._journal.warn(run_id, [code.CHANGED])

    def _fail_all(self, error: LaunchError) -> None:
        for run_id in self.runs:
            self._journal.put(outcome.refused(self._journal[run_id], error))
        self.runs.clear()
