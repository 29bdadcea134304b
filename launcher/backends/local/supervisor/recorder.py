"""Keeps a job's records in memory, and writes them and the launcher's messages to disk in the background."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from launcher.backends.local.supervisor.loop import BackgroundTask, EventLoop, log_failure
from launcher.backends.local.supervisor.workspace import Workspace
from launcher.runs.log import LogWriter, Stream
from launcher.runs.record import Phase, Record
from launcher.runs.sweep import count_states

_RETRY_AFTER_S = 1.0


class RunRecorder:
    """The records and logs of one job or sweep. No method blocks, other than `flush`.

    A sweep has a record of its own, the root, and one for each run. A single job is its own root and only run.
    """

    def __init__(self, loop: EventLoop, record: Record, workspace: Workspace) -> None:
        self.id = record.id
        self.is_sweep = record.is_sweep
        self._loop = loop
        self._workspace = workspace
        self._runs = {run.id: run for run in record.runs_or_self}
        self._sweep = replace(record, runs=())
        self._phases = Counter(run.phase for run in self._runs.values())
        self._unsaved: dict[str, None] = {}
        self._being_saved: dict[str, None] = {}
        self._after_next_save: list[Callable[[bool], None]] = []
        self._after_this_save: list[Callable[[bool], None]] = []
        self._logs: dict[str, LogWriter] = {}
        self._are_files_back = False
        self._saving = BackgroundTask(loop, "save", self._begin_save, self._on_saved, self._on_save_failed)
        self._logging = BackgroundTask(loop, "write to the job's log", self._begin_logging)

    def __getitem__(self, run_id: str) -> Record:
        return self._sweep if self.is_sweep and run_id == self.id else self._runs[run_id]

    def __contains__(self, run_id: str) -> bool:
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

    def put(self, record: Record) -> None:
        """Replace a record, and have it saved."""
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
        self._saving.request()
        if record.phase is Phase.FINISHED and record.id in self._logs:
            self._logging.request()

    def update(self, run_id: str, **changes: Any) -> None:
        """Change fields that the life cycle does not own."""
        record = self[run_id]
        if any(getattr(record, name) != value for name, value in changes.items()):  # Copying a record is slow.
            self.put(replace(record, **changes))

    def save_again(self) -> None:
        """Save although nothing has changed, because the history is behind."""
        self._unsaved[self.id] = None
        self._saving.request()

    @property
    def awaits_files(self) -> bool:
        """Whether the job has ended, and its runs' files are yet to move. Until then nobody is told of its end."""
        return not self.root.active and not self._are_files_back and any(run.attempts for run in self._runs.values())

    def note_files_back(self) -> None:
        """Let the job's end be saved."""
        self._are_files_back = True
        self._saving.request()

    def after_save(self, callback: Callable[[bool], None]) -> None:
        """Call back once the records as they are now have been saved, or have failed to be, and say which."""
        self._after_next_save.append(callback)
        self._saving.request()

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
        self._logging.request()

    def warn(self, run_id: str, warnings: Iterable[str]) -> None:
        """Add warnings to a run's record and log, and to its sweep's. Each is given once."""
        for warning in warnings:
            for each in dict.fromkeys([run_id, self.id]):
                if warning not in self[each].warnings:
                    self.say(each, warning, Stream.WARNING)
                    self.put(self[each].with_warning(warning))

    def flush(self, keep_trying_for: float = 0.0) -> bool:
        """Run the loop until all is written, and tell whether the records are saved."""
        give_up = self._loop.clock.monotonic() + keep_trying_for

        def is_done() -> bool:
            is_trying = self._unsaved and self._loop.clock.monotonic() < give_up
            return not (self._saving.is_busy or self._logging.is_busy or is_trying)

        self._saving.request()
        self._loop.run_until(is_done)
        return not self._unsaved

    def _begin_save(self) -> Callable[[], None] | None:
        if self.awaits_files:
            return None
        self._after_this_save, self._after_next_save = self._after_next_save, []
        if not self._unsaved:
            self._call_back(saved=True)
            return None
        self._being_saved, self._unsaved = self._unsaved, {}
        return partial(self._workspace.save, [self[run_id] for run_id in self._being_saved], self.whole)

    def _on_saved(self, _: None) -> None:
        if self.is_sweep and self._being_saved.keys() - {self.id}:
            self.say(self.id, count_states(self._runs.values()), Stream.PROGRESS)
        self._call_back(saved=True)

    def _on_save_failed(self, error: Exception) -> None:
        log_failure("save the job's record", error)
        self._unsaved = self._being_saved | self._unsaved
        self._saving.request_later(_RETRY_AFTER_S)
        self._call_back(saved=False)

    def _call_back(self, saved: bool) -> None:
        callbacks, self._after_this_save = self._after_this_save, []
        for callback in callbacks:
            callback(saved)

    def _begin_logging(self) -> Callable[[], None]:
        ended = [run_id for run_id in self._logs if run_id != self.id and self[run_id].phase is Phase.FINISHED]
        to_close, to_flush = [self._logs.pop(run_id) for run_id in ended], self.open_logs()

        def write() -> None:
            for log in to_close:
                log.close()
            for log in to_flush:
                log.flush()

        return write
