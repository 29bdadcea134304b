"""Puts together the metrics of one attempt."""

import os
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from launcher.errors import logger, suppress_and_log
from launcher.job import PROJECT_DIR
from launcher.job.command import fill
from launcher.runs.metrics.files import find_files, read_file
from launcher.runs.metrics.output import OutputMatcher
from launcher.runs.record import Record
from launcher.runs.secrets import mask
from launcher.units import format_size

DEFAULT_FILE = "metrics.json"

_CLOCK_TICK_S = 0.01


def reading_interval(running_for: float) -> float:
    """Return the seconds between two readings of a job that has run for so long."""
    return min(max(running_for / 20, 0.5), 5.0)


class MetricsReader:
    """Reads the metrics of one attempt, while it runs and at its end. One thread may add output while another reads."""

    def __init__(self, run: Record) -> None:
        wanted = run.job.metrics
        self._run = run
        self._is_named = isinstance(wanted, str)
        self._name = fill(wanted, run.parameters | {"job.id": run.id}) if isinstance(wanted, str) else DEFAULT_FILE
        self._matcher = OutputMatcher(wanted if isinstance(wanted, dict) else {})
        self._from_file: dict[str, Any] = {}
        self._file_problem: str | None = None
        self._is_from_earlier_attempt = False
        self._has_logged = False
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
                self._from_file = {name: self._masked(value) for name, value in read_file(file).items()}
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

    def by_file(self) -> dict[str, dict[str, Any]]:
        """Return the metrics of each file, if the attempt has written several that match, as Hydra's `-m` does."""
        since, found = max((each.finished_at for each in self._run.attempt_results), default=0), {}
        for name, file in sorted(self._files().items()):
            with suppress_and_log(f"read {name}", OSError, ValueError, RecursionError):
                if os.path.getmtime(file) >= since:
                    found[name] = {key: self._masked(value) for key, value in read_file(file).items()}
        return found if len(found) > 1 else {}

    def _masked(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return mask(value.encode(errors="surrogatepass"), self.secrets).decode(errors="surrogatepass")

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
        if self._matcher.skipped_bytes:
            skipped = format_size(max(self._matcher.skipped_bytes / 2**20, 1))
            found.append(f"the patterns were too slow for {skipped} of the output, which they left out")
        return [f"metrics: {each}" for each in found]


def with_metrics(run: Record) -> Record:
    """Return the run with what its file of metrics holds now, if it has started."""
    return replace(run, metrics=MetricsReader(run).read()) if run.started_at else run
