"""Owns a job's records: it applies events to them, tells who waits for a change, and saves them."""

import asyncio
from asyncio import to_thread
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from launcher.errors import as_launch_error
from launcher.runs import events as ev
from launcher.runs.log import LogWriter, Stream
from launcher.runs.record import WAITING_PHASES, Phase, Record, StopReason, count_states
from launcher.runs.requests import HELD_BY_USER
from launcher.runs.transitions import step_and_log
from launcher.supervisor.tasks import Wakeup, log_errors, log_failure, start_task
from launcher.supervisor.workspace import Workspace
from launcher.timing import Clock
from launcher.values import replace

_RETRY_AFTER_S = 1.0


class Records:
    """The records and logs of one job or sweep. Threads may read a record, and only the loop changes one.

    A sweep has a record of its own, the root, and one for each run. A single job is its own root and only run.
    """

    def __init__(self, record: Record, workspace: Workspace, clock: Clock) -> None:
        self.id = record.id
        self.is_sweep = record.is_sweep
        self.now = clock.time
        self.instead_of_queueing: ev.Event | None = None
        """What becomes of any run that is to wait for GPUs, if this supervisor cannot start it."""
        self._workspace = workspace
        self._runs = {run.id: run for run in record.runs_or_self}
        self._sweep = replace(record, runs=())
        self._phases = Counter(run.phase for run in self._runs.values())
        self._is_sweep_behind = self.is_sweep  # After a takeover, its record may be older than those of its runs.
        self._are_files_back = False
        self._unsaved: dict[str, None] = {}
        self._logs: dict[str, LogWriter] = {}
        self._conditions: dict[asyncio.Future[None], Callable[[], object]] = {}
        self._awaiting_save: list[asyncio.Future[bool]] = []
        self._changed, self._save_due, self._logs_due = Wakeup(), Wakeup(), Wakeup()

    def start(self) -> None:
        """Begin to follow changes, and to write them in the background."""
        self._changed.set()
        for coroutine in (self._follow_changes(), self._keep_saving(), self._keep_logging()):
            start_task(coroutine)

    def __getitem__(self, run_id: str) -> Record:
        return self._sweep if self.is_sweep and run_id == self.id else self._runs[run_id]

    def __contains__(self, run_id: object) -> bool:
        return run_id == self.id or run_id in self._runs

    @property
    def root(self) -> Record:
        """The record that was submitted, without a sweep's runs."""
        return self[self.id]

    @property
    def runs(self) -> list[Record]:
        """The runs, in the order of their numbers."""
        return list(self._runs.values())

    @property
    def whole(self) -> Record:
        """The record that was submitted, with a sweep's runs."""
        return replace(self.root, runs=tuple(self._runs.values())) if self.is_sweep else self.root

    def count(self, *phases: Phase) -> int:
        """Count the runs that are in one of these phases."""
        return sum(self._phases[phase] for phase in phases)

    def apply(self, run_id: str, event: ev.Event) -> None:
        """Pass an event to the life cycle. A run that must not start is kept out of the queue."""
        before = self[run_id]
        run, messages = step_and_log(before, event, self.now())
        if run.phase in (Phase.PREPARING, Phase.QUEUED) and not run.is_sweep and (instead := self._kept_out_by(run)):
            run, _ = step_and_log(run, instead, self.now())
        self._put(run)
        self._is_sweep_behind = self.is_sweep
        self._changed.set()
        if run.sweep and run.attempts and before.active and not run.active and not self.root.stopping:
            ending = run.state + (f" with exit {run.exit_code}" if run.exit_code else "")
            self.say(run.sweep, f"run {run.id} {'pruned' if run.is_pruned else ending}")
        for message in messages:
            if message.is_warning:
                self.warn(run_id, [message.text])
            else:
                self.say(run_id, message.text)

    def stop(self, run_id: str, reason: StopReason, why: str) -> None:
        """Say why the launcher stops a run, and have it stopped."""
        self.say(run_id, why)
        self.apply(run_id, ev.StopRequested(reason, self.now()))

    def fail_waiting_runs(self, error: Exception) -> None:
        """End all runs that have no container, since none of them can start."""
        if not self.count(*WAITING_PHASES):
            log_failure("prepare or start a run that no longer waits", error)
            return
        event = ev.Failed(as_launch_error(error, self._workspace.folder.debug_log))
        for run in (run for run in self.runs if run.phase in WAITING_PHASES):
            self.apply(run.id, event)

    def update(self, run_id: str, **changes: Any) -> None:
        """Change fields that the life cycle does not own."""
        record = self[run_id]
        if any(getattr(record, name) != value for name, value in changes.items()):  # Copying a record is slow.
            self._put(replace(record, **changes))

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until a condition holds, or for that long, and tell whether it does. It is checked after each change."""
        if not condition():
            future = asyncio.Future[None]()
            self._conditions[future] = condition
            try:
                await asyncio.wait([future], timeout=timeout)
            finally:
                self._conditions.pop(future, None)
        return bool(condition())

    def check_conditions(self) -> None:
        """Have those of `until` checked although no record has changed."""
        self._changed.set()

    def log(self, run_id: str) -> LogWriter:
        """Return the writer of a run's log, for a thread to use."""
        if run_id not in self._logs:
            self._logs[run_id] = self._workspace.open_log(run_id)
        return self._logs[run_id]

    def open_logs(self) -> list[LogWriter]:
        """Return the writers that are in use."""
        return list(self._logs.values())

    def say(self, run_id: str, text: str, stream: Stream = Stream.MESSAGE) -> None:
        """Write a message into a run's log."""
        self.log(run_id).say_later(text, stream)
        self._logs_due.set()

    def warn(self, run_id: str, warnings: Iterable[str]) -> None:
        """Add warnings to a run's record and log, and to its sweep's. Each is given once."""
        for warning in warnings:
            for each in dict.fromkeys([run_id, self.id]):
                if warning not in self[each].warnings:
                    self.say(each, warning, Stream.WARNING)
                    self._put(self[each].with_warning(warning))

    def save_again(self) -> None:
        """Save although nothing has changed, because the history is behind."""
        self._unsaved[self.id] = None
        self._save_due.set()

    def note_files_back(self) -> None:
        """Let the job's end be saved. Whoever sees that must find its files in the project."""
        self._are_files_back = True
        self._save_due.set()

    async def save(self) -> bool:
        """Save the records as they are now, and tell whether that has worked."""
        future = asyncio.Future[bool]()
        self._awaiting_save.append(future)
        self._save_due.set()
        return await asyncio.shield(future)

    async def flush(self, keep_trying_for: float = 0.0) -> bool:
        """Write the records and the logs, and tell whether the records are saved."""
        give_up = self.now() + keep_trying_for
        while not (is_saved := await self.save()) and self.now() < give_up:
            await asyncio.sleep(_RETRY_AFTER_S)
        await self._write_logs()
        return is_saved

    def _kept_out_by(self, run: Record) -> ev.Event | None:
        is_to_end = self.instead_of_queueing and not isinstance(self.instead_of_queueing, ev.Held)
        return HELD_BY_USER if run.is_held_by_user and not is_to_end else self.instead_of_queueing

    def _put(self, record: Record) -> None:
        before = self[record.id]
        if record is before or record == before:
            return
        if record.id in self._runs:
            self._runs[record.id] = record
            self._phases[before.phase] -= 1
            self._phases[record.phase] += 1
        else:
            self._sweep = record
        self._unsaved[record.id] = None
        self._changed.set()
        self._save_due.set()
        if record.phase is Phase.FINISHED and record.id in self._logs:
            self._logs_due.set()

    def _update_sweep(self) -> None:
        """Let a sweep's record follow its runs, once for all the events that came together."""
        if self._is_sweep_behind:
            self._is_sweep_behind = False
            self._put(step_and_log(self._sweep, ev.RunsChanged(self.runs), self.now())[0])

    async def _follow_changes(self) -> None:
        while True:
            await self._changed.sleep()
            self._update_sweep()
            for future in [future for future, condition in self._conditions.items() if condition()]:
                del self._conditions[future]
                future.set_result(None)

    async def _keep_saving(self) -> None:
        while True:
            await self._save_due.sleep(_RETRY_AFTER_S if self._unsaved else None)
            waiters, self._awaiting_save = self._awaiting_save, []
            is_saved = await self._save_changes()
            for waiter in waiters:
                waiter.set_result(is_saved)

    async def _save_changes(self) -> bool:
        self._update_sweep()
        if not self.root.active and not self._are_files_back and any(run.attempts for run in self._runs.values()):
            return False
        changed, self._unsaved = self._unsaved, {}
        try:
            if changed:
                await to_thread(self._workspace.save, [self[run_id] for run_id in changed], self.whole)
        except Exception as error:
            log_failure("save the job's record", error)
            self._unsaved = changed | self._unsaved
            return False
        if self.is_sweep and changed.keys() - {self.id}:
            self.say(self.id, count_states(self._runs.values()), Stream.PROGRESS)
        return True

    async def _keep_logging(self) -> None:
        while True:
            await self._logs_due.sleep()
            await self._write_logs()

    async def _write_logs(self) -> None:
        logs = dict(self._logs)
        ended = {run_id for run_id in logs if run_id != self.id and self[run_id].phase is Phase.FINISHED}

        def write() -> None:
            for run_id, log in logs.items():
                log.close() if run_id in ended else log.flush()

        with log_errors("write to the job's log"):
            await to_thread(write)
        for run_id in ended:
            if run_id in self._logs and not logs[run_id].has_pending:
                del self._logs[run_id]
