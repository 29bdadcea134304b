"""Makes room for waiting jobs: it suspends or stops the job's runs that the policy names as victims."""

from asyncio import to_thread
from collections.abc import Mapping

from launcher.placement import Reservation
from launcher.placement.reservation import DEADLINE_SLACK_S
from launcher.runs.record import ATTEMPT_PHASES, Phase, StopReason
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.policy import schedule
from launcher.scheduling.postings import Deadline
from launcher.scheduling.tickets import Ticket
from launcher.scheduling.victims import is_suspension_enough
from launcher.supervisor.attempt import Attempt
from launcher.supervisor.queueing import TicketKeeper
from launcher.supervisor.records import Records
from launcher.supervisor.suspension import Suspender
from launcher.supervisor.tasks import Wakeup, log_errors, start_task

_POLL_S = 2.0
"""The watcher wakes us at once, but a host without GPUs has none."""


class Preemption:
    """Applies the policy for itself, whoever has woken it, so that no other user can suspend or stop a run."""

    def __init__(
        self,
        records: Records,
        allocator: Allocator,
        tickets: TicketKeeper,
        attempts: Mapping[str, Attempt],
        suspenders: Mapping[str, Suspender],
    ) -> None:
        self._records = records
        self._allocator = allocator
        self._tickets = tickets
        self._attempts = attempts
        self._suspenders = suspenders
        self._due = Wakeup()

    def note_start(self, run_id: str) -> None:
        """If this run is preemptible, begin to look regularly, and publish its deadline."""
        run = self._records[run_id]
        if run.job.preemptible:
            self._due.set()
            if run.job.timeout and run.container:
                start_task(self._publish_deadline(run_id, run.container))

    async def run(self) -> None:
        """Look for victims among the job's runs, for as long as the supervisor lives."""
        with self._tickets.waking(self._due):
            while True:
                await self._due.sleep(_POLL_S if self._has_preemptible_runs() else None)
                if self._records.count(Phase.RUNNING, Phase.SUSPENDED):
                    with log_errors("see whether to give way"):
                        for victim, waiter, must_end in await to_thread(self._find, self._has_preemptible_runs()):
                            start_task(self._make_room(victim, waiter, must_end))

    async def _publish_deadline(self, run_id: str, container: str) -> None:
        """Let any launcher keep an attempt's time limit, should we die. There is none during a suspension."""
        deadlines, name = self._allocator.queue_dir.deadlines, f"{run_id}-{container[:12]}"

        def current() -> tuple[bool, float | None]:
            run = self._records[run_id]
            return run.container == container and run.phase in ATTEMPT_PHASES, run.ends_by

        slack = self._records[run_id].job.stop_grace + DEADLINE_SLACK_S
        while True:
            is_under_way, ends_by = known = current()
            await to_thread(deadlines.withdraw, name)  # If the next cannot be written, this one must not stay.
            if not is_under_way:
                return
            if ends_by:
                await to_thread(deadlines.post, name, Deadline(container, ends_by + slack))
            await self._records.until(lambda: current() != known)  # noqa: B023

    def _has_preemptible_runs(self) -> bool:
        return any(self._records[run_id].job.preemptible for run_id in self._attempts)

    def _find(self, is_preemptible: bool) -> list[tuple[Reservation, Ticket, bool]]:
        """In a thread: return each victim, the ticket that it makes room for, and whether it must end for that."""
        allocator = self._allocator
        tickets = allocator.queue_dir.tickets() if is_preemptible or allocator.settings().suspend_idle_after else []
        if all(ticket.is_preemptible or not ticket.runs for ticket in tickets):
            return []
        occupancy, found = allocator.snapshot(), []
        for decision in (each for each in schedule(tickets, occupancy).values() if each.victims):
            is_enough = is_suspension_enough(decision, occupancy)
            for victim in decision.victims:
                # A suspended job keeps its cores and RAM.
                keeps_too_much = bool(victim.placement.cores or victim.placement.ram_mib) and not is_enough
                found.append((victim, decision.ticket, keeps_too_much or bool(victim.suspended_on)))
        return found

    async def _make_room(self, victim: Reservation, waiter: Ticket, must_end: bool) -> None:
        attempt = self._attempts.get(victim.id)
        if attempt is None or attempt.container_id != victim.container:
            return
        run, monitor, suspender = self._records[victim.id], attempt.monitor, self._suspenders[victim.id]
        if victim.is_preemptible and must_end:
            self._stop(attempt, waiter)
        elif run.phase is not Phase.RUNNING or run.suspension:
            return
        elif victim.is_preemptible:
            if refusal := await suspender.suspend("preempted"):
                self._stop(attempt, waiter, f"; it cannot be suspended, since {refusal.message}")
        elif monitor.idle.idle_since and (refusal := await suspender.suspend("idle")) and self._is_under_way(attempt):
            said = f"it is idle while another job waits, and cannot be suspended, since {refusal.message}"
            self._records.warn(run.id, [said] if monitor.can_suspend else [])
            monitor.can_suspend = False

    def _stop(self, attempt: Attempt, waiter: Ticket, more: str = "") -> None:
        if self._is_under_way(attempt) and self._records[attempt.run_id].phase in (Phase.RUNNING, Phase.SUSPENDED):
            why = f"stopping, to make room for {waiter.name} ({waiter.user}){more}"
            self._records.stop(attempt.run_id, StopReason.PREEMPTED, why)

    def _is_under_way(self, attempt: Attempt) -> bool:
        return self._attempts.get(attempt.run_id) is attempt
