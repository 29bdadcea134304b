"""The `queued` phase: keeps the job's place in the host's queue, and gets its waiting runs their GPUs in turn."""

import asyncio
import random
from asyncio import to_thread
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from launcher.backends.local.admission import Admission
from launcher.errors import Exit, LaunchError, TransientError, logger
from launcher.runs.record import ATTEMPT_PHASES, Phase
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.next_run import Deferred, wait_limit
from launcher.scheduling.queue_dir import TICKET_HEARTBEAT_S
from launcher.scheduling.watcher import Watcher
from launcher.supervisor.records import Records
from launcher.supervisor.reserving import Reserved, Reserver, Waiting
from launcher.supervisor.sampler import Sampler
from launcher.supervisor.search import Search
from launcher.supervisor.tasks import Wakeup, log_errors, log_failure
from launcher.supervisor.workspace import Workspace

_POLL_S = 1.0
_POLL_WITH_WATCHER_S, _POLL_FURTHER_BACK_S = 60.0, 180.0
"""The watcher may judge otherwise than we do, if it sees other cards."""
_BRIEF_POLL_S, _POLL_OWN_RUNS_S = 0.25, 5.0
_ERRORS_IN_A_ROW = 10
"""Once things have worked, a passing error of the engine or the disk must not end a long wait."""
_OTHER_NAMES_DO_NOT_COUNT = (
    "`memory: auto` takes whole GPUs, because it learns only from runs of the same `name`, and this file's earlier "
    "runs had others. Keep one name for all trials, and pass what differs as arguments or in `env`"
)


class TicketKeeper:
    """Keeps the job's tickets valid, listens at its FIFO, and offers to watch the host while one of them waits."""

    def __init__(self, job_id: str, allocator: Allocator, watcher: Watcher) -> None:
        self.is_listening = False
        self._job_id = job_id
        self._queue_dir = allocator.queue_dir
        self._watcher = watcher
        self._wakeups: list[Wakeup] = []
        self._waiting: dict[str, bool] = {}
        """By ticket: whether we could watch the host for others."""

    @contextmanager
    def waking(self, wakeup: Wakeup) -> Iterator[None]:
        """While the block lasts, set a wakeup when another process writes to the FIFO, or when nobody would."""
        self._wakeups.append(wakeup)
        try:
            yield
        finally:
            self._wakeups.remove(wakeup)

    def set_waiting(self, ticket_id: str, can_watch: bool) -> None:
        """Note that a ticket waits for the host. A job that cannot see the GPUs cannot watch them for others."""
        self._waiting[ticket_id] = can_watch
        self._watcher.set_enabled(any(self._waiting.values()))

    def set_not_waiting(self, ticket_id: str) -> None:
        """Note that a ticket is gone, or asks for nothing."""
        self._waiting.pop(ticket_id, None)
        self._watcher.set_enabled(any(self._waiting.values()))

    async def run(self) -> None:
        """Renew the tickets for as long as the supervisor lives, and make the FIFO again if it was cleaned away."""
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._wake)

        def renew() -> bool:
            is_intact = self._queue_dir.heartbeat()
            if not is_intact or not self.is_listening:
                self.is_listening = self._queue_dir.listen(self._job_id, wake)
            return is_intact and (not self._waiting or self._queue_dir.is_watched())

        while True:
            with log_errors("renew the tickets"):
                if not await to_thread(renew):
                    self._wake()
            await asyncio.sleep(TICKET_HEARTBEAT_S)

    def _wake(self) -> None:
        for wakeup in self._wakeups:
            wakeup.set()


class Queue:
    """Tries to reserve GPUs for the job's next run whenever that may work, and says what the job waits for."""

    def __init__(
        self,
        records: Records,
        workspace: Workspace,
        allocator: Allocator,
        tickets: TicketKeeper,
        sampler: Sampler,
        search: Search,
        interactive: bool,
    ) -> None:
        self.has_tried = False
        self._records = records
        self._allocator = allocator
        self._tickets = tickets
        self._sampler = sampler
        self._reserver = Reserver(records, workspace, allocator, search, interactive)
        self._admission: Admission | None = None
        self._due = Wakeup()
        self._trying = asyncio.Lock()
        self._start_after = 0.0
        self._errors_left = 0
        self._has_said_why = self._has_explained_deferral = False

    def open(self, admission: Admission, is_new: bool) -> None:
        """Allow runs to start. For a new job, the first error is final."""
        self._admission, self._errors_left = admission, 0 if is_new else _ERRORS_IN_A_ROW

    def wake(self) -> None:
        """See whether a run can start now."""
        self._due.set()

    def pause(self, seconds: float) -> None:
        """Keep the job's place in the queue, but start nothing for that long."""
        self._start_after = max(self._start_after, self._allocator.clock.monotonic() + seconds)

    async def run(self) -> None:
        """Try again whenever runs change phase or the host wakes us, and give up when `--wait` is over."""
        records = self._records

        def counts() -> tuple[int, ...]:
            return records.count(Phase.QUEUED), records.count(Phase.HELD), records.count(*ATTEMPT_PHASES)

        with self._tickets.waking(self._due):
            while True:
                before, limit = counts(), wait_limit(records.root, records.runs)
                left = limit.ends_at - records.now() if limit else 0
                if limit and left <= 0 and not (self._admission and records.count(Phase.QUEUED)):
                    records.fail_waiting_runs(limit.error(records.root.waiting_for))
                self.wake()  # After `--wait`, the last try also finds out who has the cards.
                await records.until(lambda: counts() != before, left if left > 0 else None)  # noqa: B023

    async def reserve(self) -> Reserved:
        """Wait until a queued run has been given a container. The run may have changed meanwhile."""
        while True:
            self._due.clear()
            async with self._trying:
                result = await self._try()
            if isinstance(result, Reserved):
                return result
            await self._due.sleep(result)

    async def close(self) -> bool:
        """Wait for a container that is being created, but not for a hung driver. Tell whether there ever was one."""
        if self._reserver.is_creating:
            async with self._trying:
                pass
        return self._reserver.has_created

    async def _try(self) -> Reserved | float | None:
        """Return a reservation, or else the time to the next try, if it is not enough to be woken."""
        records, admission = self._records, self._admission
        assert admission
        if not records.count(Phase.QUEUED):
            return await self._leave()
        limit = wait_limit(records.root, records.runs)
        expired = limit if limit and limit.ends_at <= records.now() else None
        is_paused = not expired and self._allocator.clock.monotonic() < self._start_after
        live = self._sampler.live_compute()
        try:
            result = await to_thread(self._reserver.try_next, admission, records.runs, live, is_paused, expired)
        except Exception as error:
            self._on_error(error, is_last_try=expired is not None)
            return _POLL_S
        finally:
            self.has_tried = True
            records.check_conditions()
        self._errors_left = _ERRORS_IN_A_ROW
        if self._reserver.other_names_ran:
            records.warn(records.id, [_OTHER_NAMES_DO_NOT_COUNT])
        if isinstance(result, Deferred):
            return self._on_deferred(result)
        if isinstance(result, Waiting):
            self._on_waiting(result, admission)
            return self._next_try_after(result, live.is_unknown)
        if not self._reserver.may_have_ticket:
            self._tickets.set_not_waiting(records.id)
        if records.root.active and not records.root.hold_reason:
            records.update(records.id, waiting_for=None)
        self._has_said_why = records.is_sweep
        return result

    async def _leave(self) -> float | None:
        """Withdraw the ticket of a job that has no queued run. Return when to try that again, if it has failed."""
        self._tickets.set_not_waiting(self._records.id)
        try:
            if self._reserver.may_have_ticket:
                await to_thread(self._reserver.withdraw)
        except Exception as error:
            log_failure("withdraw the job's ticket", error)
            return _POLL_S
        self._note_waiting_for_own_runs(None)
        return None

    def _on_deferred(self, deferred: Deferred) -> float | None:
        self._tickets.set_not_waiting(self._records.id)
        self._note_waiting_for_own_runs(deferred.waiting_for)
        if deferred.waiting_for and not deferred.is_brief and not self._has_explained_deferral:
            self._has_explained_deferral = True
            self._records.say(self._records.id, f"the other runs wait for {deferred.waiting_for}")
        return None if not deferred.waiting_for else _BRIEF_POLL_S if deferred.is_brief else _POLL_OWN_RUNS_S

    def _note_waiting_for_own_runs(self, waiting_for: str | None) -> None:
        records = self._records
        if records.is_sweep and not records.root.hold_reason and records.count(Phase.QUEUED, *ATTEMPT_PHASES):
            records.update(records.id, waiting_for=waiting_for)

    def _on_waiting(self, waiting: Waiting, admission: Admission) -> None:
        records = self._records
        self._tickets.set_waiting(records.id, can_watch=waiting.is_posted and admission.sees_gpus)
        if waiting.reason is None or not records.count(Phase.QUEUED):
            return
        why = f"{waiting.ticket.demand}: {waiting.reason}"
        if why != records.root.waiting_for:
            logger.debug("%s", "\n".join([f"the job waits for {why}", *waiting.cards]))
            records.update(records.id, waiting_for=why)
        if not self._has_said_why and not records.count(*ATTEMPT_PHASES):
            self._has_said_why = True
            records.say(records.id, "\n".join([f"waiting for {why}", *waiting.cards]))

    def _next_try_after(self, waiting: Waiting, is_compute_unknown: bool) -> float:
        if waiting.awaits_victims:
            return _POLL_S
        if waiting.avoids_own_runs:
            return _POLL_S if is_compute_unknown else _POLL_OWN_RUNS_S
        will_be_woken = waiting.is_posted and waiting.is_watched and self._tickets.is_listening
        unless_woken = _POLL_WITH_WATCHER_S if waiting.ticket.next_in_line_since else _POLL_FURTHER_BACK_S
        return (unless_woken if will_be_woken else _POLL_S) * random.uniform(0.75, 1)

    def _on_error(self, error: Exception, is_last_try: bool) -> None:
        log_failure("start a run", error)
        if not self._reserver.is_run_queued():
            return
        if not isinstance(error, TransientError):
            self._errors_left -= 1
        is_users_mistake = isinstance(error, LaunchError) and (
            error.exit_code == Exit.JOB_FILE or error.kind == "never_fits"
        )
        if is_last_try or is_users_mistake or self._errors_left < 0:
            self._records.fail_waiting_runs(error)
        else:
            self._records.update(self._records.id, waiting_for=f"the host: {error}")
