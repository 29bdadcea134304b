"""Everything that a supervisor reads or writes on disk. Each method may block, so none is called on the loop."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from launcher.backends.local import cancel_files
from launcher.backends.local.cancel_files import StopOrder
from launcher.backends.local.lock import SupervisorLock
from launcher.backends.registry import get_backend
from launcher.errors import LaunchError, logger, suppress_and_log
from launcher.job import Job
from launcher.plan import Plan, code
from launcher.runs.log import Excerpt, LogReader, LogWriter, Stream, last_written
from launcher.runs.metrics import read_metrics
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record
from launcher.runs.store import History
from launcher.settings import Settings

_HISTORY_TIMEOUT_S = 2.0
"""Short, since the job's folder takes the record when the history does not."""
_HISTORY_RETRY_TIMEOUT_S = 0.1


class Heartbeat(Struct, frozen=True):
    """What the regular look at the job's files has found."""

    folder_was_deleted: bool = False
    history_is_behind: bool = False


class Workspace:
    """One job's folder, its logs, its place in the history, and its code."""

    def __init__(self, root: Record, settings: Settings, lock: SupervisorLock, on_output: Callable[[], None]) -> None:
        self.folder = RunFolder(settings.state_dir, root.id)
        self._settings = settings
        self._log_limit_mib = root.job.log_limit_mib
        self._lock = lock
        self._on_output = on_output
        self._history = History(settings.state_dir, _HISTORY_TIMEOUT_S)
        self._saved_in: int | None = None
        """The inode of the history's file while that has all our records. Somebody may replace the file."""

    def open_log(self, run_id: str) -> LogWriter:
        """Return a writer for a run's log. This alone does not block."""
        on_write = self._on_output if run_id == self.folder.id else lambda: None
        return LogWriter(self._log_file(run_id), self._log_limit_mib, on_write)

    def logged_until(self, run_id: str) -> float:
        """Return when a run's log was last written to."""
        return last_written(self._log_file(run_id))

    def read_output(self, run_id: str, excerpt: Excerpt) -> None:
        """Add the output that a run's log has already to an excerpt."""
        for stream, data in LogReader(self._log_file(run_id)).frames():
            if stream <= Stream.STDERR:
                excerpt.add(data)

    def save_new(self, whole: Record) -> None:
        """Put a new job into the history, or raise."""
        History(self._settings.state_dir).save([whole, *(whole.runs or ())])
        self._saved_in = self._history_inode()

    def save(self, changed: Sequence[Record], whole: Record) -> None:
        """Save records in the history, or else the whole job in its folder. Raise if neither works."""
        is_current = self._is_history_current()
        history = self._history if is_current else History(self._settings.state_dir, _HISTORY_RETRY_TIMEOUT_S)
        try:
            history.save(changed if is_current else [whole, *(whole.runs or ())])
        except LaunchError as error:
            self._saved_in = None
            logger.warning("keeping the record in the job's folder: %s", error)
            self._lock.free_space()
            history.save_unsaved(whole, error)
        else:
            if not is_current:
                self.folder.unsaved.unlink(missing_ok=True)
            self._saved_in = self._history_inode()

    def heartbeat(self) -> Heartbeat:
        """Note that the job has a supervisor, and make its folder again if that was deleted."""
        return Heartbeat(not self._lock.heartbeat(), not self._is_history_current())

    def stop_orders(self) -> list[StopOrder]:
        """Return the owner's requests to cancel."""
        return cancel_files.read(self.folder)

    def learnt_peak_mib(self, job: Job) -> int | None:
        """Return the GPU memory that earlier runs of the job have used, if the history knows."""
        with suppress_and_log("look up the job's earlier runs", LaunchError):
            return self._history.peak_mib(job)
        return None

    def other_job(self, job_id: str) -> Record:
        """Return another of the user's jobs, after seeing that it has a supervisor."""
        record = self._history.get(job_id, with_runs=False)
        if record.active:
            with suppress_and_log(f"reconcile {job_id}", LaunchError):
                get_backend(record.backend).reconcile(record, self._settings)
        return record

    def create_folders(self, plan: Plan) -> None:
        """Make the folders that a run mounts."""
        plan.create_folders()

    def read_metrics(self, run: Record) -> dict[str, Any]:
        """Return the metrics that a run has written."""
        return read_metrics(run)

    def revision(self, job: Job) -> code.Revision:
        """Return the present state of the job's code."""
        return code.revision(job.code)

    def _log_file(self, run_id: str) -> Path:
        return RunFolder(self._settings.state_dir, run_id).log

    def _is_history_current(self) -> bool:
        return self._saved_in is not None and self._saved_in == self._history_inode()

    def _history_inode(self) -> int | None:
        with suppress_and_log("look at the history's file", OSError):
            return os.stat(self._history.file).st_ino
        return None
