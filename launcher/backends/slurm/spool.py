"""The files through which the login node and the allocation talk. SQLite cannot be shared that way."""

import json
import os
import re
import sys
import time
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from launcher.errors import Exit, LaunchError
from launcher.host.files import file_lock
from launcher.runs.events import RunsChanged, StopRequested
from launcher.runs.files.job_files import JobFiles
from launcher.runs.log import LogWriter, Stream
from launcher.runs.notify import notify
from launcher.runs.paths import RunFolder, write_private
from launcher.runs.record import STOP_EXIT_CODES, STOP_REASONS, Record, StopReason, decode_record, root_of
from launcher.runs.requests import Request
from launcher.runs.store import unreadable
from launcher.runs.submission import Submission, with_runs
from launcher.runs.transitions import advance
from launcher.units import format_duration
from launcher.values import replace

ContainerTool = Literal["pyxis", "apptainer"]

SETUP = "setup"
_BATCH_JOB = "order"
_UPDATE = "update-"
"""Other versions use these names."""


class BatchJob(Struct, frozen=True):
    """All that the processes on the allocation need to know. Another version may have written it."""

    submission: Submission
    record: Record
    """As it was submitted; a sweep's without its runs."""
    runtime: ContainerTool
    with_setup: bool
    """A job without GPUs goes first, to convert the image and see to `prepare`."""
    env_files_digest: str | None = None
    """Shows whether the env files still have the values of the submission."""

    @property
    def spool(self) -> "SpoolDir":
        """The job's spool folder."""
        return SpoolDir(self.submission.settings.state_dir, self.record.id)

    @property
    def run_ids(self) -> list[str]:
        """The ids of a sweep's runs, or the job's own."""
        return [f"{self.record.id}-{number}" for number in self.submission.runs] or [self.record.id]

    def runs(self, *numbers: int) -> tuple[Record, ...]:
        """Return fresh records: of those runs of a sweep or all of them, or of the job itself."""
        numbers = numbers or self.submission.runs
        return (with_runs(self.record, numbers).runs or ()) if numbers else (self.record,)

    def wait_error(self) -> LaunchError | None:
        """Return the error if --wait is up. It counts from the end of whatever had to go first, to the first start."""
        wait, spool = self.submission.wait, self.spool
        if wait is None or any(name.endswith(".running") for name in spool.names()):
            return None
        before = [replace(spool, id=root_of(other)).path / f"{other}.ended" for other in self.submission.after]
        if self.with_setup:
            before.append(spool.path / f"{SETUP}.ended")
        if not all(file.exists() for file in before):
            return None
        if time.time() <= max([self.record.submitted_at, *(file.stat().st_mtime for file in before)]) + wait:
            return None
        message = f"Slurm did not start the job within {format_duration(wait)}"
        return LaunchError(Exit.BUSY, "busy", message, "Try later, or allow more time with --wait.")


def job_name(record: Record) -> str:
    """Return the name of all a job's Slurm jobs. Unlike Slurm's own ids, it is known beforehand and never reused."""
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', record.job.name)[:40]}.{record.root}"


class SpoolDir(Struct, frozen=True):
    """One job's or sweep's folder: the `BatchJob`, its updates, and each run's `ID.running`, `ID.stop` and `ID.ended`.

    The files are private, since a job's `env` and `notify` may hold what others should not read.
    """

    state_dir: str
    id: str

    @property
    def path(self) -> Path:
        """The folder itself."""
        return RunFolder(self.state_dir, self.id).path / "slurm"

    @property
    def batch_log(self) -> Path:
        """The stdout and stderr of the batch script, which stay empty unless it crashes."""
        return self.path / "batch.log"

    def command(self, role: str) -> list[str]:
        """Return the command that runs one of this job's processes."""
        return [sys.executable, "-m", "launcher.backends.slurm", role, self.state_dir, self.id]

    def log(self, run_id: str, limit_mib: int | None = None) -> LogWriter:
        """Return a writer for a run's log."""
        return LogWriter(RunFolder(self.state_dir, run_id).log, limit_mib)

    def history_lock(self) -> AbstractContextManager[None]:
        """Return the lock under which the job's records in the history are changed."""
        return file_lock(self.path / "lock")

    def names(self) -> frozenset[str]:
        """List the folder. That also makes NFS look again for files that it has just found missing."""
        return frozenset(os.listdir(self.path)) if self.path.is_dir() else frozenset()

    def stamp(self) -> object:
        """Return a value that changes whenever a file is added or replaced."""
        names = self.names()
        return names, names and self.path.stat().st_mtime_ns

    def create(self, batch_job: BatchJob) -> None:
        """Make the folder, with the job's description in it."""
        self.path.mkdir(mode=0o700, parents=True)
        self.put(_BATCH_JOB, batch_job)

    def put(self, name: str, value: object, once: bool = False) -> bool:
        """Write a file, whole or not at all. With `once`, the first writer wins, and the others get False."""
        try:
            write_private(self.path / name, json.dumps(msgspec.to_builtins(value)), replace=not once)
        except FileExistsError:
            return False
        return True

    def batch_job(self) -> BatchJob:
        """Read the job's description."""
        if (document := self._read(_BATCH_JOB)) is None:
            hint = "LAUNCH_STATE_DIR must be a folder that all nodes see."
            raise LaunchError(Exit.NO_RESULT, "lost", f"{self.path} is gone", hint)
        return replace(msgspec.convert(document, BatchJob), record=self.updated(self._decode(document["record"])))

    def add_update(self, change: Request) -> Path:
        """Record a `launch update` for the runs that are yet to start, and return its file."""
        self.put(name := f"{_UPDATE}{time.time_ns():020}", change)
        return self.path / name

    def updated(self, record: Record) -> Record:
        """Return a record as it was submitted with the updates of it, and of its sweep."""
        documents = (self._read(name) for name in sorted(self.names()) if name.startswith(_UPDATE))
        for change in (msgspec.convert(document, Request) for document in documents if document):
            if change.run_id in (record.id, record.root):
                record = replace(record, job=change.updated(record.job))
        return record

    def latest(self, run_id: str) -> Record | None:
        """Return the last record that has been written for a run, if there is one."""
        document = self._read(f"{run_id}.ended") or self._read(f"{run_id}.running")
        return self._decode(document) if document else None

    def request_stop(self, run_id: str, reason: StopReason) -> None:
        """Record that a run or a sweep is cancelled."""
        self.put(f"{run_id}.stop", STOP_EXIT_CODES[reason], once=True)

    def stop_requests(self, run_id: str) -> list[StopRequested]:
        """Return the event for the request to cancel a run or its sweep, if there is one."""
        code = self._read(f"{run_id}.stop") or self._read(f"{self.id}.stop")
        return [StopRequested(STOP_REASONS[code], at=0.0)] if code else []

    def end(self, *runs: Record) -> None:
        """Write finished runs. Whoever ends the last one first moves the job's files, and then calls `notify`."""
        with file_lock(self.path / "end.lock"):
            batch_job, names = self.batch_job(), self.names()
            ended = {run.id: run for run in runs if f"{run.id}.ended" not in names}
            is_last = ended and all(run_id in ended or f"{run_id}.ended" in names for run_id in batch_job.run_ids)
            files = JobFiles(batch_job.record, self.state_dir)
            ended = self._with_files_back(files, batch_job.run_ids, ended) if is_last else ended
            for run in ended.values():
                self.put(f"{run.id}.ended", run)
            if is_last:
                files.remove_working_files(ended.values())
            whole = ended.get(self.id) or self._end_sweep()
        if whole and (problem := notify(whole)):
            self.log(self.id).say(problem, Stream.WARNING)

    def _with_files_back(self, files: JobFiles, run_ids: list[str], last: dict[str, Record]) -> dict[str, Record]:
        """Move the files of all runs, and return their records. The last come last: with them the job has ended."""
        earlier = filter(None, (self.latest(run_id) for run_id in run_ids if run_id not in last))
        runs = {run.id: run for run in earlier} | last
        warnings = files.finish(runs.values())
        with closing(self.log(self.id)) as log:
            for warning in dict.fromkeys(each for found in warnings.values() for each in found):
                log.say(warning, Stream.WARNING)
        for run in runs.values():
            code_dir = run.code_dir if run.job.snapshot else run.project_dir
            runs[run.id] = replace(run, code_dir=code_dir, warnings=(*run.warnings, *warnings.get(run.id, ())))
        return runs

    def _end_sweep(self) -> Record | None:
        batch_job, names = self.batch_job(), self.names()
        if not batch_job.submission.runs or any(f"{run_id}.ended" not in names for run_id in batch_job.run_ids):
            return None
        runs = tuple(filter(None, map(self.latest, batch_job.run_ids)))
        sweep = advance(batch_job.record, *self.stop_requests(self.id), RunsChanged(runs))
        sweep = replace(sweep, slurm_id=(runs[0].slurm_id or "").partition("_")[0] or None)
        return replace(sweep, runs=runs) if self.put(f"{self.id}.ended", sweep, once=True) else None

    def _read(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return None

    def _decode(self, document: Any) -> Record:
        try:
            return decode_record(document)
        except ValueError as error:
            raise unreadable(self.id, str(error)) from error
