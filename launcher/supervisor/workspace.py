"""All that a supervisor reads or writes on disk. The methods may block, so only threads call them."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from launcher.backends.local import request_files
from launcher.backends.local.lock import SupervisorLock
from launcher.backends.registry import get_backend
from launcher.errors import LaunchError, logger, suppress_and_log
from launcher.guard import GuardFolder
from launcher.job import Job
from launcher.placement.estimates import Observation, Timing
from launcher.plan.folders import claim_mount_points
from launcher.results.reader import MetricsReader
from launcher.results.series import Segment
from launcher.results.stored import series_of
from launcher.runs.files.job_files import JobFiles
from launcher.runs.log import LogReader, LogWriter, Stream, last_written
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record
from launcher.runs.requests import Request
from launcher.runs.store import History
from launcher.runtime.interface import OutputSink
from launcher.settings import Settings

if TYPE_CHECKING:
    from launcher.job.env_file import FileVariables

_HISTORY_TIMEOUT_S = 2.0
"""Short, since the job's folder takes the record when the history does not."""
_HISTORY_RETRY_TIMEOUT_S = 0.1


class FolderState(Struct, frozen=True):
    """What the regular look at the job's files has found."""

    was_deleted: bool = False
    history_is_behind: bool = False


class Workspace:
    """One job's folder, its logs, its place in the history, and its code."""

    def __init__(
        self,
        root: Record,
        settings: Settings,
        lock: SupervisorLock,
        on_output: Callable[[], None],
        from_files: "FileVariables | None",
    ) -> None:
        self.folder = RunFolder(settings.state_dir, root.id)
        self.files = JobFiles(root, settings.state_dir)
        self.from_files = from_files
        """The variables of the job's env files, which all of its runs get."""
        self._settings = settings
        self._log_limit_mib = root.job.log_limit_mib
        self._lock = lock
        self._on_output = on_output
        self._history = History(settings.state_dir, _HISTORY_TIMEOUT_S)
        self.continued_runs = self._history.continued_runs(root)
        """Those of the searches that this one continues."""
        self._record_count = len(root.self_and_runs)
        self._is_history_current = False
        self._history_stamp: tuple[int, ...] = ()

    def open_log(self, run_id: str) -> LogWriter:
        """Return a writer for a run's log. This does not block."""
        on_write = self._on_output if run_id == self.folder.id else lambda: None
        return LogWriter(self._log_file(run_id), self._log_limit_mib, on_write)

    def logged_until(self, run_id: str) -> float:
        """Return when a run's log was last written to."""
        return last_written(self._log_file(run_id))

    def read_output(self, run_id: str, sink: OutputSink) -> None:
        """Pass on the output that a run's log has already."""
        for stream, data in LogReader(self._log_file(run_id)).frames():
            if stream <= Stream.STDERR:
                sink(stream, data)

    def save_new(self, whole: Record) -> None:
        """Put a new job into the history, or raise."""
        History(self._settings.state_dir).save(whole.self_and_runs)
        self._is_history_current = True

    def save(self, changed: Sequence[Record], whole: Record) -> None:
        """Save records in the history, or else the whole job in its folder. Raise if neither works."""
        is_current = self._is_history_current
        history = self._history if is_current else History(self._settings.state_dir, _HISTORY_RETRY_TIMEOUT_S)
        try:
            history.save(changed if is_current else whole.self_and_runs)
        except LaunchError as error:
            self._is_history_current = False
            logger.warning("keeping the record in the job's folder: %s", error)
            if not all(each.active for each in changed):  # A job that still runs would fill that space too.
                self._lock.free_space()
            history.save_unsaved(whole, error)
        else:
            if not is_current:
                self.folder.unsaved.unlink(missing_ok=True)
            self._is_history_current = True

    def check(self, logs: Iterable[LogWriter]) -> FolderState:
        """Renew the heartbeat, make the folder and these logs again if they were deleted, and look at the history."""
        for log in logs:
            log.restore()
        was_deleted = not self._lock.heartbeat()
        if self._is_history_current and not self._history_has_job():
            self._is_history_current = False
        return FolderState(was_deleted, history_is_behind=not self._is_history_current)

    def requests(self) -> dict[str, Request]:
        """Return the owner's requests, by their names."""
        return request_files.read(self.folder)

    def answer(self, name: str, error: LaunchError | None) -> None:
        """Answer one of those."""
        request_files.answer(self.folder, name, error)

    def timings(self, job: Job) -> list[Timing]:
        """Return how long earlier runs of the job have taken, as far as the history knows."""
        with suppress_and_log("look up how long the job's earlier runs took", LaunchError):
            return self._history.timings(job)
        return []

    def observations(self, job: Job) -> list[Observation]:
        """Return what earlier runs of the job were seen to need, as far as the history knows."""
        with suppress_and_log("look up the job's earlier runs", LaunchError):
            return self._history.observations(job)
        return []

    def has_run_under_other_name(self, job: Job) -> bool:
        """Tell whether the history knows runs of the job's file that do not count, because their name differs."""
        with suppress_and_log("look up the file's earlier runs", LaunchError):
            return self._history.has_run_under_other_name(job)
        return False

    def guard_folder(self, run_id: str) -> GuardFolder:
        """Return the folder that a run shares with its guard. This does not block."""
        return GuardFolder(RunFolder(self._settings.state_dir, run_id).guard)

    def other_job(self, job_id: str) -> Record:
        """Return another of the user's jobs, after seeing that it has a supervisor."""
        record = self._history.get(job_id, with_runs=False)
        if record.active:
            with suppress_and_log(f"reconcile {job_id}", LaunchError):
                get_backend(record.backend).reconcile(record, self._settings)
        return record

    def claim_mount_points(self, job: Job) -> None:
        """Make the mount points that the launcher's folders need in one that the job mounts on /workspace."""
        if job.workspace_folder:
            claim_mount_points(job, self.folder.id)

    def metrics_reader(self, run: Record) -> MetricsReader:
        """Return a reader for the metrics of a run's attempt. This does not block."""
        return MetricsReader(run)

    def series(self, run: Record) -> Iterable[Segment]:
        """Return a run's series as they stand."""
        state_dir = self._settings.state_dir
        return MetricsReader(run).series(state_dir) if run.active else series_of(run, state_dir)

    def _log_file(self, run_id: str) -> Path:
        return RunFolder(self._settings.state_dir, run_id).log

    def _history_has_job(self) -> bool:
        """Count the job's records if the history's file has changed: somebody may have replaced or emptied it."""
        with suppress_and_log("look for the job in the history", OSError, LaunchError):
            status = os.stat(self._history.file)
            stamp, self._history_stamp = self._history_stamp, (status.st_ino, status.st_mtime_ns, status.st_size)
            return stamp == self._history_stamp or self._history.count_records(self.folder.id) == self._record_count
        return False
