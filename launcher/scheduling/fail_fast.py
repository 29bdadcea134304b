"""Finds out that a sweep can only fail, and which of its runs would show that soonest."""

from collections.abc import Sequence

from launcher.errors import Exit, LaunchError
from launcher.job import Job
from launcher.job.definition import is_seed
from launcher.runs.record import ATTEMPT_PHASES, Record, group_by_failure

_LEAST_FAILURES = 3
_TIMES_LONGER_TO_BE_PAST_IT = 2


def reason_to_skip(job: Job, runs: Sequence[Record], now: float) -> LaunchError | None:
    """Say why the runs that have not started need not, once each listed value has failed with the same line."""
    failed = _failed(job, runs)
    if not failed or _values_missing(job, failed):  # Grouping takes long in a large sweep.
        return None
    failed = group_by_failure(failed)[0]
    if len(failed) < _LEAST_FAILURES or _values_missing(job, failed):
        return None
    longest = max((run.finished_at or now) - (run.started_at or now) for run in failed)
    under_way = (run for run in runs if run.phase in ATTEMPT_PHASES)
    if any(now - (run.started_at or now) > _TIMES_LONGER_TO_BE_PAST_IT * longest for run in under_way):
        return None
    message = f"{len(failed)} runs have failed with the same error, and none has succeeded"
    hint = "Correct it and use `launch rerun`. With `fail_fast: false`, every run is tried."
    return LaunchError(Exit.NO_RESULT, "skipped", message, hint)


def most_telling_first(job: Job, queued: Sequence[Record], runs: Sequence[Record]) -> list[Record]:
    """While a sweep has only failed, put first the runs with the most values that have neither failed nor started."""
    failed = _failed(job, runs)
    untried = failed and _values_missing(job, [*failed, *(run for run in runs if run.phase in ATTEMPT_PHASES)])
    if not untried:
        return list(queued)
    return sorted(queued, key=lambda run: (not run.attempts, -len(untried.intersection(run.parameters.items()))))


def _failed(job: Job, runs: Sequence[Record]) -> list[Record]:
    """Return the runs that started and failed, unless a run has succeeded."""
    if not job.fail_fast or any(run.state == "succeeded" for run in runs):
        return []
    return [run for run in runs if run.state == "failed" and run.started_at and run.failure]


def _values_missing(job: Job, runs: Sequence[Record]) -> set[tuple[str, str]]:
    """Return the listed values that none of these runs has. Seeds, ranges and draws hardly decide what works."""
    listed = (name for name in job.sweep if not is_seed(name) and name not in (*job.ranges, *job.stepped))
    seen = {name: {run.parameters.get(name) for run in runs} for name in listed}
    return {(name, value) for name in seen for value in job.sweep[name] if value not in seen[name]}
