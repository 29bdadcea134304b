"""The ways in which a record begins and ends, the same for every back end."""

import json
import math
import os
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.errors import Exit, LaunchError
from launcher.job.command import fill
from launcher.plan import run_name
from launcher.plan.code import Revision
from launcher.runs.record import Finding, Record, State, failure

_MAX_METRICS_BYTES = 64 * 1024
_STATES: dict[int, State] = {
    Exit.TIME_LIMIT: "timed_out",
    Exit.INTERRUPTED: "cancelled",
    Exit.TERMINATED: "cancelled",
}


def with_runs(record: Record, numbers: Collection[int]) -> Record:
    """A new sweep's record, with a run and an output folder for those points of the grid, counted from 1."""
    runs = []
    wanted = set(numbers)
    for number, job in enumerate(record.job.runs(), 1):
        if number in wanted:
            run_id = f"{record.id}-{number}"
            run = replace(record, id=run_id, name=run_name(job, run_id), job=job, parameters=job.parameters)
            runs.append(replace(run, sweep=record.id, output_dir=f"{record.output_dir}/{number}"))
    name = fill(record.job.name, {"job.id": record.id} | dict.fromkeys(record.job.sweep, "*"))
    return replace(record, name=name, parameters={}, runs=tuple(runs))


def at_revision(record: Record, revision: Revision) -> Record:
    return replace(record, git_commit=revision.commit, git_dirty=revision.dirty)


def exited(record: Record, code: int) -> Record:
    """The job ran to an end of its own."""
    return replace(_ended(record, "failed" if code else "succeeded", code), exit_source="job")


def diagnosed(record: Record, code: int, finding: Finding | None) -> tuple[Record, list[str]]:
    """As `exited`, with warnings: NVIDIA's entrypoint reports a driver failure and then runs the job all the same."""
    record = replace(record, diagnosis=finding)
    if finding is None or finding.cause != "driver":
        return exited(record, code), []
    said = "the image's entrypoint reported a driver failure, so the job may have run on the CPU"
    if record.require_gpu:
        return refused(record, LaunchError(Exit.UNFIT, "driver", said, finding.hint)), []
    return exited(record, code), [] if code else [said]


def stopped(record: Record, code: int) -> Record:
    """It was cancelled or ran out of time; the code tells which."""
    return _ended(record, _STATES[code], code)


def refused(record: Record, error: LaunchError) -> Record:
    """The launcher ended it, or lost track of it."""
    state: State = "skipped" if error.kind == "skipped" else "lost" if error.kind == "lost" else "failed"
    return replace(_ended(record, state, error.exit_code), error=failure(error))


def lost(record: Record, why: str) -> Record:
    return refused(record, LaunchError(Exit.NO_RESULT, "lost", why, f"`launch rerun {record.id}` runs it again."))


def skipping(earlier: Sequence[Record]) -> LaunchError | None:
    """Why a job that was to run after those will not."""
    for other in earlier:
        if not other.active and other.state != "succeeded":
            message = f"it was to run after {other.name} ({other.id}), whose state is {other.state}"
            return LaunchError(Exit.NO_RESULT, "skipped", message, f"`launch show {other.id}` says why.")
    return None


def tally(runs: Sequence[Record]) -> str:
    return ", ".join(f"{count} {state}" for state, count in sorted(Counter(run.state for run in runs).items()))


def sweep_ended(record: Record, runs: Sequence[Record]) -> Record:
    """A sweep gives 0 or 1, unless all of it was cancelled or one error kept every run from starting."""
    first = runs[0]
    suggestions = [run.suggested_gpu_memory_mib or 0 for run in runs]
    record = replace(
        record,
        started_at=min((run.started_at for run in runs if run.started_at), default=None),
        attempts=sum(run.attempts for run in runs),
        peak_gpu_memory_mib=max((run.peak_gpu_memory_mib or 0 for run in runs), default=0) or None,
        suggested_gpu_memory_mib=max(suggestions) if all(suggestions) else None,
    )
    if record.stopping:
        return stopped(record, record.stopping)
    if first.error and record.started_at is None and all(run.exit_code == first.exit_code for run in runs):
        return replace(_ended(record, first.state, first.exit_code or 1), error=first.error)
    good = all(run.state == "succeeded" for run in runs)
    return _ended(record, "succeeded" if good else "failed", 0 if good else 1)


def _ended(record: Record, state: State, code: int) -> Record:
    return replace(
        record,
        state=state,
        exit_code=int(code),
        exit_source="launcher",
        finished_at=record.finished_at or time.time(),
        waiting_for=None,
        metrics=_metrics(Path(record.output_dir, "metrics.json"), record.submitted_at) if record.started_at else {},
    )


def _metrics(file: Path, since: float) -> dict[str, Any]:
    """The plain values of the job's metrics.json; nested ones under dotted names."""
    with suppress(OSError, ValueError, RecursionError):
        # An older one is from the run whose folder this one has resumed.
        if os.path.isfile(file) and file.stat().st_size <= _MAX_METRICS_BYTES and file.stat().st_mtime >= since:
            return _flat(json.loads(file.read_bytes()), "")
    return {}


def _flat(value: Any, prefix: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, each in value.items() if isinstance(value, dict) else ():
        if isinstance(each, dict):
            values |= _flat(each, f"{prefix}{key}.")
        elif not isinstance(each, list):
            values[prefix + key] = str(each) if isinstance(each, float) and not math.isfinite(each) else each
    return values
