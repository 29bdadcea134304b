"""The way of a job through its supervisor: prepare it, give each run its attempts, move its files back, clean up."""

import asyncio
from asyncio import to_thread
from collections.abc import Callable

from launcher.backends.local.admission import Admission
from launcher.runs import events as ev
from launcher.runs.record import ATTEMPT_PHASES, WAITING_PHASES, Phase, Record
from launcher.scheduling import fail_fast, trials
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.watcher import Watcher
from launcher.supervisor import cleanup, recovery
from launcher.supervisor.attempt import Attempt, AttemptLostError
from launcher.supervisor.preemption import Preemption
from launcher.supervisor.preparation import Preparation
from launcher.supervisor.queueing import Queue, TicketKeeper
from launcher.supervisor.records import Records
from launcher.supervisor.requests import Requests
from launcher.supervisor.sampler import Sampler
from launcher.supervisor.search import Search
from launcher.supervisor.suspension import Suspender
from launcher.supervisor.tasks import log_errors, start_task
from launcher.supervisor.terminal import Session
from launcher.supervisor.workspace import Workspace
from launcher.values import replace

_RESULTS_TIMEOUT_S, _QUEUE_PLACE_TIMEOUT_S = 45.0, 5.0
_PAUSE_AFTER_REBOOT_S = 5.0
"""For the other users' waiting jobs to get back their places in the queue."""
_RETRY_REMOVAL_AFTER_S = 5.0
_CHECK_FOLDER_EVERY_S, _CHECK_WHILE_WAITING_EVERY_S = 5.0, 12.0
_DELETED = (
    "the job's folder was deleted while it was active; its log is restored, "
    "but its output is gone, and a container that ran then can write no more there"
)


class Supervisor:
    """Takes one job or sweep to its end. A new job comes with its admission, and an old one with what was found."""

    def __init__(
        self,
        record: Record,
        origin: Admission | recovery.TakeoverState,
        workspace: Workspace,
        allocator: Allocator,
        watcher: Watcher,
        boot_id: str | None,
        session: Session | None = None,
    ) -> None:
        self._origin = origin
        self._workspace = workspace
        self._allocator = allocator
        self._boot_id = boot_id
        self._session = session
        self._attempts: dict[str, Attempt] = {}
        self._suspenders: dict[str, Suspender] = {}
        self._is_leaving = False
        self.records = records = Records(record, workspace, allocator.clock)
        self._preparation = Preparation(records, workspace, allocator)
        self._tickets = TicketKeeper(record.id, allocator, watcher)
        self._sampler = Sampler(allocator)
        self._search = Search(records, workspace)
        self._queue = Queue(
            records, workspace, allocator, self._tickets, self._sampler, self._search, session is not None
        )
        self._preemption = Preemption(records, allocator, self._tickets, self._attempts, self._suspenders)
        self.requests = Requests(
            records, workspace, allocator, self._tickets, self._queue, self._preparation, self._suspenders
        )

    async def run(self, on_settled: Callable[[], None]) -> bool:
        """Supervise the job until it has ended, and clean up. Return False if a successor has more to do.

        `on_settled` is called once the records are true and the job has its place, unless it has ended by then.
        """
        records, origin = self.records, self._origin
        records.start()
        if isinstance(origin, recovery.TakeoverState):
            await self._take_over(origin)
        self._search.update()
        start_task(self._start_runs(origin if isinstance(origin, Admission) else None))
        for part in (self._tickets, self._queue, self._sampler, self._preemption, self._search, self.requests):
            start_task(part.run())
        start_task(self._keep_checking_folder())
        if isinstance(origin, recovery.TakeoverState):
            await self._until_settled()
        if records.root.active:
            on_settled()

        await records.until(lambda: not records.root.active or self._is_leaving)
        if self._is_leaving:
            await records.flush()
            return False

        await cleanup.return_files(records, self._workspace, self._allocator)
        await self._preparation.close()
        has_created = await self._queue.close()
        await self._check_folder()
        may_have_containers = has_created or bool(records.root.job.prepare) or not isinstance(origin, Admission)
        return await cleanup.clean_up(records, self._workspace, self._allocator, may_have_containers)

    def leave(self) -> None:
        """Have `run` return soon, and leave the job as it is for a successor."""
        self._is_leaving = self.records.root.active
        self.records.check_conditions()

    async def _start_runs(self, admission: Admission | None) -> None:
        """Prepare the job once, and then reserve GPUs for one queued run after another."""
        records, is_new = self.records, admission is not None
        while True:
            await records.until(lambda: records.count(Phase.PREPARING, Phase.QUEUED))
            try:
                admission = await self._preparation.prepare(admission)
                break
            except Exception as error:  # A run that is still under way may need another attempt.
                records.fail_waiting_runs(error)
                admission = None
        self._queue.open(admission, is_new)
        while True:
            reserved = await self._queue.reserve()
            if reserved.is_for(records[reserved.run.id]):
                self._begin(Attempt.new(reserved, records, self._workspace, self._allocator, self._boot_id))
                self._search.update()
            else:
                start_task(self._remove(reserved.allocation.container))

    def _begin(self, attempt: Attempt) -> None:
        self._attempts[attempt.run_id] = attempt
        self._suspenders[attempt.run_id] = Suspender(attempt.run_id, self.records, self._allocator, self._tickets)
        self._preemption.note_start(attempt.run_id)
        start_task(self._run_attempt(attempt))

    async def _run_attempt(self, attempt: Attempt) -> None:
        """Start the container that a run has reserved, follow it, judge its end, and remove it."""
        records, run_id, suspender = self.records, attempt.run_id, self._suspenders[attempt.run_id]
        event: ev.Event
        await self._search.save_draws(run_id)
        try:
            if not_started := await attempt.start(self._session):
                event = not_started
            else:
                suspender.take_over()
                ended = await attempt.follow(self._sampler, self._session)
                event = await attempt.judge(ended)
        except AttemptLostError as error:
            event = await attempt.give_up(str(error))
        if not records[run_id].stopping and not (isinstance(event, ev.Exited) and event.ended_by is ev.EndedBy.PROGRAM):
            await self.requests.check()  # Another user's cancel may have stopped the container while we were frozen.
        del self._attempts[run_id], self._suspenders[run_id]
        suspender.end()
        records.apply(run_id, event)
        self._search.update()
        self._skip_rest_if_hopeless(records[run_id])
        if false_starts := records[run_id].false_starts:
            self._queue.pause(2.0 ** (false_starts - 1) - 1)
        await self._remove(attempt.container_id)

    def _skip_rest_if_hopeless(self, ended: Record) -> None:
        records, job = self.records, self.records.root.job
        if ended.state == "failed":
            error = fail_fast.reason_to_skip(job, records.runs, records.now())
        else:
            error = trials.reason_to_skip(job, records.runs) if job.is_search else None
        rest = [run for run in records.runs if run.phase in WAITING_PHASES and not run.attempts] if error else []
        if error and rest:
            records.warn(records.id, [f"the other runs are skipped: {error.message}\n  {error.hint}"])
            for run in rest:
                records.apply(run.id, ev.Failed(error))

    async def _remove(self, container: str) -> None:
        """Remove a container once the records are saved: until then, it is all that holds the exit code."""
        while self.records.root.active:  # Otherwise the final clean-up does it.
            if await self.records.save() and self.records.root.active:
                with log_errors("remove a container"):
                    await to_thread(self._allocator.runtime.remove, container)
                    return
            await asyncio.sleep(_RETRY_REMOVAL_AFTER_S)

    async def _take_over(self, found: recovery.TakeoverState) -> None:
        """Take over a job from a dead supervisor: adopt its containers, then queue its waiting runs again."""
        records, root = self.records, self.records.root
        await self._check_folder()
        records.instead_of_queueing = recovery.instead_of_queueing(root, found.hold)
        if root.recovery:
            records.update(
                root.id, recovery=replace(root.recovery, hold_reason=found.hold.reason if found.hold else None)
            )
        left = await to_thread(recovery.find_leftovers, records.runs, found.containers, self._workspace)
        requests = await to_thread(self.requests.read)
        await to_thread(self._allocator.queue_dir.withdraw, root.id)

        for run_id, metrics in left.metrics.items():
            records.update(run_id, metrics=metrics)
        for container in left.to_remove:
            start_task(self._remove(container))
        for each in left.to_adopt.values():
            logged_until = left.logged_until[each.id]
            self._begin(Attempt.adopted(each, logged_until, records, self._workspace, self._allocator, self._boot_id))
        self.requests.cancel([*requests.values(), *recovery.implied_cancels(root, found, records.now())])
        for run in records.runs:
            if run.active and run.id not in left.to_adopt:
                records.apply(run.id, recovery.event_without_container(run))
        if root.is_from_earlier_boot(self._boot_id):
            self._queue.pause(_PAUSE_AFTER_REBOOT_S)

    async def _until_settled(self) -> None:
        """Wait until the containers that had exited are judged, and the waiting runs are in the queue or started."""
        records = self.records

        def is_judged() -> bool:
            return not any(attempt.had_exited for attempt in self._attempts.values())

        def is_queued() -> bool:
            return (
                not records.count(Phase.PREPARING, Phase.QUEUED)
                or self._queue.has_tried
                or bool(self._preparation.waiting_for)
            )

        await records.until(lambda: is_judged() or self._is_leaving, _RESULTS_TIMEOUT_S)
        await records.until(lambda: is_queued() or self._is_leaving, _QUEUE_PLACE_TIMEOUT_S)
        await records.flush()

    async def _keep_checking_folder(self) -> None:
        while True:
            self.requests.wake()  # A command in another PID namespace can send no signal.
            is_waiting = not self.records.count(*ATTEMPT_PHASES)  # A hundred jobs may be.
            await asyncio.sleep(_CHECK_WHILE_WAITING_EVERY_S if is_waiting else _CHECK_FOLDER_EVERY_S)
            await self._check_folder()

    async def _check_folder(self) -> None:
        """Renew the heartbeat, and repair what somebody has deleted or replaced."""
        with log_errors("check the job's folder"):
            found = await to_thread(self._workspace.check, self.records.open_logs())
            if found.was_deleted:
                self.records.warn(self.records.id, [_DELETED])
            if found.history_is_behind:
                self.records.save_again()
