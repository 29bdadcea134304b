"""Suspends one attempt, and lets it go on again. The steps themselves are in `launcher.suspension`."""

import asyncio
from asyncio import to_thread
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from launcher.backends.local.admission import ticket_for
from launcher.errors import Exit, LaunchError
from launcher.placement import Demand
from launcher.runs import events as ev
from launcher.runs.record import Phase, Record, StopReason, Suspension
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.tickets import RESUME_SUFFIX, Ticket
from launcher.supervisor.queueing import QueueEntry
from launcher.supervisor.records import Records
from launcher.supervisor.tasks import Wakeup, log_errors, log_failure, spawn
from launcher.suspension.calls import BrokenError, RefusedError
from launcher.suspension.steps import RESTORE_MARGIN_MIB, SuspensionSteps

T = TypeVar("T")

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

    def __init__(self, run_id: str, records: Records, allocator: Allocator, entry: QueueEntry) -> None:
        self._run_id = run_id
        self._records = records
        self._allocator = allocator
        self._entry = entry
        self._ticket_id = run_id + RESUME_SUFFIX
        self._outcomes: list[asyncio.Future[LaunchError | None]] = []
        self._due = Wakeup()
        self._is_checking = self._has_ended = False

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
            spawn(self._check_and_suspend(reason))
        return await outcome

    def resume(self) -> None:
        """Have the run go on as soon as it gets its cards."""
        if suspension := self._run.suspension:
            self._update(replace(suspension, resumes=True))

    def take_over(self) -> None:
        """Go on with a suspension that another supervisor has begun, or has left standing."""
        if self._run.suspension:
            spawn(self._carry_out(self._steps()))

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
                await self._take_step(steps.suspend)
                self._on_suspended()
                with self._entry.waking(self._due):
                    await self._until_restored(steps)
                self._records.say(self._run_id, "resumed")
                if self._suspension.resumes:  # Otherwise its owner has suspended it again meanwhile.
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
            self._entry.set_not_waiting(self._ticket_id)
        with log_errors("withdraw the suspension of a job that has ended"):
            await to_thread(queue_dir.withdraw, self._ticket_id)
            await to_thread(queue_dir.suspended.withdraw, self._run_id)

    async def _until_restored(self, steps: SuspensionSteps) -> None:
        """Wait in the queue whenever the run is to go on, until it has its cards back."""
        queue_dir, ticket = self._allocator.queue_dir, None
        while True:
            self._report(None)
            if self._suspension.resumes and self._run.phase is Phase.SUSPENDED:
                asked = self._ticket().with_standing_of(ticket)
                if (decision := await self._take_step(lambda each: steps.resume(each, asked))) is None:  # noqa: B023
                    return
                ticket = decision.renewed_ticket(self._records.now())
                self._entry.set_waiting(ticket.id, can_watch=await to_thread(queue_dir.post, ticket))
                if self._suspension.resumes:
                    self._records.update(self._run_id, waiting_for=f"its own GPU: {decision.reason}")
            elif ticket:
                ticket = None
                self._entry.set_not_waiting(self._ticket_id)
                await to_thread(queue_dir.withdraw, self._ticket_id)
            await self._due.sleep(_POLL_S if ticket else None)

    async def _take_step(self, step: Callable[[Suspension], T]) -> T:
        """Repeat a step until it works, unless the job runs on unharmed or can never go on."""
        while True:
            suspension = self._suspension
            try:
                result = await to_thread(step, suspension)
            except Exception as error:
                log_failure("suspend or resume the job", error)
                is_complete = self._suspension.is_complete
                if isinstance(error, BrokenError) or (isinstance(error, RefusedError) and not is_complete):
                    raise
                await self._due.sleep(_RETRY_AFTER_S)
            else:
                if self._has_ended:
                    raise _EndedError
                return result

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
