"""Suspends one attempt, and lets it go on again. The steps themselves are in `launcher.suspension`."""

import asyncio
from asyncio import to_thread

from launcher.backends.local.admission import ticket_for
from launcher.errors import Exit, LaunchError
from launcher.placement import Demand
from launcher.runs import events as ev
from launcher.runs.record import Phase, Record, StopReason, Suspension
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.tickets import RESUME_SUFFIX, Ticket
from launcher.supervisor.queueing import TicketKeeper
from launcher.supervisor.records import Records
from launcher.supervisor.tasks import Wakeup, log_errors, log_failure, start_task
from launcher.suspension.checks import RefusedError
from launcher.suspension.steps import RESTORE_MARGIN_MIB, BrokenError, SuspensionSteps
from launcher.values import replace

_RETRY_AFTER_S, _POLL_S = 1.0, 5.0
_ENDED = LaunchError(Exit.USAGE, "ended", "it has ended meanwhile")
_SAID = {
    "user": "suspended; `launch resume {id}` lets it go on",
    "idle": "suspended, since it was idle and another job waited; `launch resume {id}` lets it go on",
    "preempted": "suspended to make room for another job; it goes on when its GPU is free again",
}


class _EndedError(Exception):
    """The container has exited."""


class Suspender:
    """Owns the suspension of one attempt. Every step can be repeated, so a successor finishes what was begun."""

    def __init__(self, run_id: str, records: Records, allocator: Allocator, tickets: TicketKeeper) -> None:
        self._run_id = run_id
        self._records = records
        self._allocator = allocator
        self._tickets = tickets
        self._ticket_id = run_id + RESUME_SUFFIX
        self._outcomes: list[asyncio.Future[LaunchError | None]] = []
        self._due = Wakeup()
        self._is_checking = self._has_ended = False
        self._is_inherited = self._run.suspension is not None

    @property
    def _run(self) -> Record:
        return self._records[self._run_id]

    @property
    def _suspension(self) -> Suspension:
        if self._has_ended or self._run.suspension is None:
            raise _EndedError
        return self._run.suspension

    async def suspend(self, reason: str) -> LaunchError | None:
        """Suspend the run. Return None once it is, or else the reason why it is not."""
        if self._has_ended:
            return _ENDED
        outcome = asyncio.Future[LaunchError | None]()
        self._outcomes.append(outcome)
        if suspension := self._run.suspension:
            self._update(replace(suspension, reason=reason, resumes=False) if reason == "user" else suspension)
        elif not self._is_checking:
            self._is_checking = True
            start_task(self._check_and_suspend(reason))
        return await outcome

    def resume(self) -> None:
        """Have the run go on as soon as it gets its cards."""
        if suspension := self._run.suspension:
            self._update(replace(suspension, resumes=True))

    def take_over(self) -> None:
        """Go on with a suspension that another supervisor has begun, or has left standing."""
        if self._is_inherited:
            start_task(self._carry_out(self._steps()))

    def end(self) -> None:
        """Note that the container has exited."""
        self._has_ended = True
        self._report(_ENDED)
        self._due.set()

    async def _check_and_suspend(self, reason: str) -> None:
        steps = self._steps()
        try:
            process = await to_thread(steps.check, self._run)
            if self._has_ended or self._run.phase is not Phase.RUNNING:
                raise RefusedError("it is stopping")
        except Exception as error:
            log_failure("suspend the job", error)
            self._report(error if isinstance(error, LaunchError) else RefusedError(repr(error)))
            return
        finally:
            self._is_checking = False
        self._update(Suspension(reason, self._records.now(), process, resumes=reason == "preempted"))
        if await self._records.save():
            await self._carry_out(steps)
        else:
            self._run_on(RefusedError("its record cannot be saved, so a new supervisor would not know of it"))

    async def _carry_out(self, steps: SuspensionSteps) -> None:
        """Suspend the container, and restore it when that is asked for and it gets its cards."""
        queue_dir = self._allocator.queue_dir
        try:
            while True:
                await self._until_suspended(steps)
                self._on_suspended()
                with self._tickets.waking(self._due):
                    await self._until_restored(steps)
                is_wanted = self._suspension.resumes  # Its owner may have suspended it again meanwhile.
                self._records.say(self._run_id, "resumed")
                if is_wanted:
                    self._run_on(None)
                    return
        except RefusedError as error:
            self._run_on(error)
            return
        except BrokenError as error:
            self._records.warn(self._run_id, [f"{error.message}, so it cannot go on"])
            self._report(error)
            stop = ev.StopRequested(StopReason.CHECKPOINT_FAILED, self._records.now(), force=True)
            self._records.apply(self._run_id, stop)
            while not self._has_ended:
                await self._due.sleep()
        except _EndedError:
            pass
        finally:
            self._tickets.set_not_waiting(self._ticket_id)
        with log_errors("withdraw the suspension of a job that has ended"):
            await to_thread(queue_dir.withdraw, self._ticket_id)
            await to_thread(queue_dir.suspended.withdraw, self._run_id)

    async def _until_suspended(self, steps: SuspensionSteps) -> None:
        while True:
            try:
                await to_thread(steps.suspend, self._suspension)
                return
            except Exception as error:
                self._raise_if_final(error)
            await self._due.sleep(_RETRY_AFTER_S)

    async def _until_restored(self, steps: SuspensionSteps) -> None:
        """Wait in the queue whenever the run is to go on, until it has its cards back."""
        queue_dir, ticket, is_intact = self._allocator.queue_dir, None, True
        while True:
            try:
                if self._suspension.resumes and self._run.phase is Phase.SUSPENDED:
                    self._report(None)
                    ticket, is_intact = self._ticket().with_standing_of(ticket), False
                    if (decision := await to_thread(steps.resume, self._suspension, ticket)) is None:
                        return
                    ticket, is_intact = decision.renewed_ticket(self._records.now()), True
                    self._tickets.set_waiting(ticket.id, can_watch=await to_thread(queue_dir.post, ticket))
                    if self._suspension.resumes:
                        self._records.update(self._run_id, waiting_for=f"its own GPU: {decision.reason}")
                elif ticket:
                    if not is_intact:  # A resume that has failed halfway may have unpaused it.
                        await to_thread(steps.suspend, self._suspension)
                    await to_thread(queue_dir.withdraw, self._ticket_id)
                    self._tickets.set_not_waiting(self._ticket_id)
                    ticket, is_intact = None, True
                    continue
                else:
                    self._report(None)
            except Exception as error:
                self._raise_if_final(error)
                await self._due.sleep(_RETRY_AFTER_S)
            else:
                await self._due.sleep(_POLL_S if ticket else None)

    def _raise_if_final(self, error: Exception) -> None:
        """A step is taken again, unless the container has exited, runs on unharmed, or can never go on."""
        is_complete = self._suspension.is_complete
        log_failure("suspend or resume the job", error)
        if isinstance(error, BrokenError) or (isinstance(error, RefusedError) and not is_complete):
            raise error

    def _on_suspended(self) -> None:
        was_running, reason = self._run.phase is Phase.RUNNING, self._suspension.reason
        self._records.apply(self._run_id, ev.Suspended())
        if was_running and reason == "idle":
            self._records.warn(self._run_id, [_SAID[reason].format(id=self._run_id)])
        elif was_running:
            self._records.say(self._run_id, _SAID[reason].format(id=self._run_id))

    def _ticket(self) -> Ticket:
        """Ask for the run's own cards, with room for all that it held, which may be more than its share."""
        run, process = self._run, self._suspension.process
        share_mib, uuids = run.gpu_memory_mib, tuple(gpu.uuid for gpu in run.gpus)
        if share_mib and process and process.mib > share_mib:
            share_mib = process.mib + RESTORE_MARGIN_MIB
        ticket = ticket_for(run, Demand(uuids, len(uuids), share_mib, order="ids"))
        ran_for = self._records.now() - (run.started_at or 0)
        return replace(ticket, id=self._ticket_id, limit_s=ticket.limit_s and max(ticket.limit_s - ran_for, 0))

    def _steps(self) -> SuspensionSteps:
        return SuspensionSteps(self._allocator, self._run_id, self._run.container or "", self._allocator.clock.sleep)

    def _update(self, suspension: Suspension) -> None:
        self._records.update(self._run_id, suspension=suspension, waiting_for=None)
        self._due.set()

    def _run_on(self, error: LaunchError | None) -> None:
        if not self._has_ended:
            self._records.apply(self._run_id, ev.Resumed())
            self._report(error)

    def _report(self, error: LaunchError | None) -> None:
        outcomes, self._outcomes = self._outcomes, []
        for outcome in outcomes:
            outcome.set_result(error)
