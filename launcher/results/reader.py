"""Puts together the metrics of one attempt."""

import os
import time
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from launcher.errors import logger, suppress_and_log
from launcher.guard import GuardFolder
from launcher.job import PROJECT_DIR
from launcher.job.command import run_as_shell_line
from launcher.project import rules
from launcher.results.files import find_files, name_for, read_file
from launcher.results.printed import OutputMatcher
from launcher.results.selection import mean_of, select
from launcher.results.series import Segment
from launcher.results.stored import SeriesFile, from_files, from_log, log_bytes
from launcher.results.values import masked
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record
from launcher.units import format_size
from launcher.values import replace

_CLOCK_TICK_S = 0.01
_LARGEST_UNASKED_BYTES = 16 * 2**20
"""Without an objective, the series of a larger log or file would delay the job's end. They are read when needed."""


def reading_interval(running_for: float, has_metrics: bool) -> float:
    """Return the seconds between two readings of a job that has run for so long. Many jobs never report anything."""
    return max(min(running_for / 20, 5.0) if has_metrics else min(running_for / 4, 15.0), 0.5)


class MetricsReader:
    """Reads the metrics of one attempt, while it runs and at its end. One thread may add output while another reads."""

    def __init__(self, run: Record) -> None:
        wanted = run.job.metrics
        self._run = run
        self._is_named = isinstance(wanted, str)
        self._name = name_for(run)
        self._matcher = OutputMatcher(wanted if isinstance(wanted, dict) else {})
        self._from_file: dict[str, Any] = {}
        self._file_problem: str | None = None
        self._is_from_earlier_attempt = False
        self._has_logged = False
        self._problems: list[str] = []
        starts = (run.started_at, *(each.started_at for each in run.attempt_results))
        self._began_at = min(filter(None, starts), default=time.time())
        self.secrets: Collection[bytes] = ()
        """To be masked in the file's texts, as where a script saves its configuration with its results."""

    def add_output(self, stream: int, data: bytes) -> None:
        """Take in a piece of the job's stdout or stderr."""
        self._matcher.add(stream, data)

    def read(self, is_final: bool = False) -> dict[str, Any]:
        """Return the metrics as they stand. What cannot be read now, as half a file, keeps its earlier value."""
        file = next(reversed(self._files().values()), None)
        self._file_problem = (
            f"the job has not written {self._name} in its output folder or beside its code" if self._is_named else None
        )
        if file:
            try:
                self._from_file = {name: masked(value, self.secrets) for name, value in read_file(file).items()}
                self._file_problem = None
                ends = (attempt.finished_at for attempt in self._run.attempt_results)
                self._is_from_earlier_attempt = os.path.getmtime(file) < max(ends, default=0)
            except (OSError, ValueError, RecursionError) as error:
                self._from_file = {} if is_final else self._from_file
                self._file_problem = f"cannot read {self._name}: {error}"
                if is_final or not self._has_logged:
                    self._has_logged = True
                    logger.info("%s", self._file_problem)
        return self._run.metrics | self._from_file | self._matcher.values(is_final)

    def conclude(self, run: Record, state_dir: str) -> dict[str, Any]:
        """Store the series once the attempt has ended, and return the record's fields for what the run reports."""
        fields: dict[str, Any] = {"metrics": self.read(is_final=True), "measurements": (), "best_step": None}
        objective, stored = run.job.objective, SeriesFile(run, state_dir)
        with suppress_and_log("store the run's series", OSError):
            stored.path.unlink(missing_ok=True)
            files = self._own_parts(GuardFolder(RunFolder(state_dir, run.id).guard))
            sizes = [os.path.getsize(path) for path, _ in files.values()]
            sizes += [log_bytes(run, state_dir)] if isinstance(run.job.metrics, dict) else []
            if objective or (sizes and max(sizes) <= _LARGEST_UNASKED_BYTES):
                stored.write(chain(from_files(run, files, self.secrets), from_log(run, state_dir)))
                selection = select(stored, objective)
                self._problems, found = selection.problems, selection.measurements
                fields["measurements"] = tuple(found) if found[1:] else ()
                if newest := [each for each in found if each.file in (None, next(reversed(files), None))]:
                    fields["metrics"] = mean_of(newest) if objective or newest[1:] else fields["metrics"]
                    fields["best_step"] = None if newest[1:] else newest[0].step
        return fields

    def series(self, state_dir: str) -> Iterator[Segment]:
        """Yield the series as they stand in the run's files and log."""
        files = self._own_parts(GuardFolder(RunFolder(state_dir, self._run.id).guard))
        return chain(from_files(self._run, files, self.secrets), from_log(self._run, state_dir))

    def _own_parts(self, guard: GuardFolder) -> dict[str, tuple[str, int]]:
        """Return the last attempt's files, each with where its rows begin: a table of the project has others' too."""
        run, files = self._run, self._files()
        since = max((each.finished_at for each in run.attempt_results), default=0)
        files = {name: file for name, file in files.items() if os.path.getmtime(file) >= since} or files
        use = guard.file_use()
        appended = {name: size for name, size in use.appended.items() if name not in use.overwritten}
        command = run_as_shell_line(run.job, run.parameters)
        parts = {}
        for name, file in files.items():
            start = appended.get(os.path.relpath(file, run.code_dir), 0)
            if not file.startswith(f"{run.output_dir}/") and f"/{name}" in rules.appended_by_shell(command, "/"):
                start = Path(file).read_bytes().rstrip(b"\n").rfind(b"\n") + 1  # Only its last row is surely the run's.
            parts[name] = file, start
        return parts

    def _files(self) -> dict[str, str]:
        """Return the matching files by their names, the latest last: in the output folder, or else beside the code."""
        run = self._run
        places = {run.output_dir: run.submitted_at}  # An older file is from the run whose folder this one has resumed.
        if run.code_hash and (self._is_named or not run.job.in_place):  # Under `snapshot: false`, any run writes there.
            workdir = run.job.workdir.removeprefix(PROJECT_DIR) if run.job.on_host(run.job.workdir) else ""
            places[run.code_dir + workdir] = self._began_at - _CLOCK_TICK_S
        for folder, since in places.items():
            if files := find_files(folder, self._name, since):
                return {os.path.relpath(file, folder): file for file in files}
        return {}

    def warnings(self, has_succeeded: bool) -> list[str]:
        """After the final reading, say why metrics are missing or in doubt. A job that failed may well have none."""
        found = [self._file_problem] if has_succeeded and self._file_problem else []
        if has_succeeded and self._is_from_earlier_attempt:
            found.append(f"{self._name} is as an earlier attempt left it")
        if has_succeeded and (unmatched := self._matcher.unmatched()):
            found.append(f"no line of the output matches the pattern of {', '.join(unmatched)}")
        if has_succeeded:
            found += self._problems
        if self._matcher.skipped_bytes and not self._run.job.objective:
            skipped = format_size(max(self._matcher.skipped_bytes / 2**20, 1))
            found.append(f"the patterns were too slow for {skipped} of the output, which they left out")
        return [f"metrics: {each}" for each in found]


def with_metrics(run: Record) -> Record:
    """Return the run with what its file of metrics holds now, if it has started."""
    return replace(run, metrics=MetricsReader(run).read()) if run.started_at else run
