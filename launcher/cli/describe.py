"""Puts records into words and tables."""

import textwrap
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from launcher.cli.output import printable, table
from launcher.job import Job, Objective
from launcher.job.command import fill, run_as_shell_line, words_of
from launcher.job.shell import quote
from launcher.plan.ports import describe_ports
from launcher.runs.record import AttemptResult, BestTrial, Phase, Record, group_by_failure
from launcher.units import format_duration, format_size
from launcher.values import replace

_MAX_METRICS, _MAX_FAILURES = 12, 10
_BRIEF_METRICS, _BRIEF_ARGUMENTS, _BRIEF_FAILURE = 4, 60, 120
_MOSTLY_IDLE_PERCENT = 30
_LONG_ENOUGH_TO_JUDGE_S = 5

LEVELS = "▁▂▃▄▅▆▇█"
_NOTHING, _NOT_SAMPLED = "·", " "


def closing_line(record: Record) -> str:
    """Sum up a finished job, with where its output is."""
    line = f"{record.name} ({record.id}) {record.state.replace('_', ' ')}"
    if record.exit_code and record.state == "failed":
        line += f" with exit {record.exit_code}"
    if record.started_at is None:
        return line
    line += f" after {run_time(record)}"
    if record.attempts > 1 and not record.runs:
        line += f", in attempt {record.attempts}"
    if record.peak_gpu_memory_mib:
        line += f"; peak GPU memory {peak(record)}"
    if record.suggested_gpu_memory_mib:
        line += f", far less than it asked for: `memory: {record.suggested_gpu_memory_mib}MiB` or `auto` would do"
    output = f"on {record.host}; `launch fetch {record.id}` copies it here" if record.host else record.output_dir
    return "\n  ".join([line, *_mostly_idle(record), f"output: {output}"])


def _mostly_idle(record: Record) -> Iterator[str]:
    """Say what would help, if a job that did use its card left it idle for most of the time."""
    busy, seconds = record.gpu_busy_percent, (record.finished_at or 0) - (record.started_at or 0)
    if busy is None or busy >= _MOSTLY_IDLE_PERCENT or seconds < _LONG_ENOUGH_TO_JUDGE_S:
        return
    if not record.peak_gpu_memory_mib or record.state == "failed":
        return
    advice = "larger batches or more loader workers would keep it busier"
    if record.job.gpus.memory_mib is None or record.job.gpus.exclusive:
        advice += ", and `gpus: {memory: auto}` would let other jobs share it"
    yield f"its GPU was mostly idle, {busy}% busy on average: {advice}"


def why(record: Record) -> str:
    """Return what happened to a job, and its error or its diagnosis. The text is empty if it has none of those."""
    parts = [own_failure(record)]
    if record.error:
        parts += [record.error.message, record.error.hint]
    elif record.diagnosis:
        parts.append(f"{record.diagnosis.cause}: {record.diagnosis.hint}")
    return "\n".join(filter(None, parts))


def own_failure(record: Record) -> str | None:
    """Return the line that matters and its place, unless the error or the diagnosis repeats it.

    A sweep gets one for each group of runs that failed alike.
    """
    failure = record.failure
    said = f"{record.error.message if record.error else ''}\n{record.diagnosis.hint if record.diagnosis else ''}"
    if failure is None or failure.line in said:
        return None
    groups = group_by_failure(record.runs or ())
    lines = [line for runs in groups[:_MAX_FAILURES] for line in _group_of_failures(runs)]
    if more := sum(map(len, groups[_MAX_FAILURES:])):
        lines.append(f"and {more} more, of which `launch show RUN` has the lines")
    return "\n".join(lines or [failure.line, *([f"at {failure.where}"] if failure.where else [])])


def _group_of_failures(runs: Sequence[Record]) -> Iterator[str]:
    first = runs[0]
    yield f"{len(runs)} runs failed, such as {first.id}:" if runs[1:] else f"{first.id} failed:"
    yield f"  {first.failure}"
    if first.diagnosis and not first.error:  # An error and its diagnosis are the sweep's too.
        yield textwrap.indent(f"{first.diagnosis.cause}: {first.diagnosis.hint}", "  ")


def run_time(record: Record) -> str | None:
    """Format how long the last attempt ran, if it started."""
    if record.started_at is None:
        return None
    return format_duration((record.finished_at or time.time()) - record.started_at)


def wait_time(record: Record) -> str:
    """Format how long the job waited."""
    return format_duration((record.started_at or record.finished_at or time.time()) - record.submitted_at)


def peak(record: Record) -> str | None:
    """Format the job's peak of GPU memory, if it is known."""
    return None if record.peak_gpu_memory_mib is None else format_size(record.peak_gpu_memory_mib)


def _peak_and_tensors(record: Record) -> str | None:
    tensors = record.peak_tensor_memory_mib
    return peak(record) if tensors is None else f"{peak(record)}; its tensors {format_size(tensors)}"


def cards(record: Record) -> str:
    """Name the job's GPUs."""
    named = ", ".join(f"GPU {gpu.index} ({gpu.name})" for gpu in record.gpus)
    return named or ("none (CPU fallback)" if record.cpu_fallback else "none")


def sweep_table(sweep: Record) -> str:
    """Format a sweep's runs, with their parameters and metrics."""
    runs = sweep.runs or ()
    metrics = list(dict.fromkeys(name for run in runs for name in run.metrics if name not in run.parameters))
    metrics = metrics[:_MAX_METRICS]

    def row(run: Record) -> Iterator[object]:
        yield from (run.id, *map(run.parameters.get, sweep.job.sweep))
        notes = [run.diagnosis.cause] if run.diagnosis else []
        if run.phase in (Phase.HELD, Phase.SUSPENDED):
            notes.append(run.phase)
        notes += [f"attempt {each.number}: {_outcome(each)}" for each in _earlier_attempts(run)]
        yield f"{run.state} ({'; '.join(notes)})" if notes else run.state
        yield from (run_time(run), peak(run))
        yield from (_shortened(run.metrics.get(name)) for name in metrics)

    return table(["run", *sweep.job.sweep, "state", "time", "peak", *metrics], [list(row(run)) for run in runs])


def brief_metrics(metrics: Mapping[str, Any]) -> str:
    """Format the first few metrics for one line, numbers before texts."""
    ordered = sorted(metrics.items(), key=lambda item: not isinstance(item[1], int | float))
    shown = [f"{name}={_shortened(value)}" for name, value in ordered[:_BRIEF_METRICS]]
    return " ".join([*shown, "…"] if len(metrics) > _BRIEF_METRICS else shown)


def best_settings(best: Sequence[BestTrial], objective: Objective | None) -> list[str]:
    """Format a search's best settings, a line for each, with the objective first among the metrics."""
    lines = []
    for trial in best:
        metrics = dict(sorted(trial.metrics.items(), key=lambda item: not objective or item[0] != objective.metric))
        values = " ".join(f"{name}={value}" for name, value in trial.parameters.items())
        mean = f", the mean of {len(trial.runs)} seeds" if trial.runs[1:] else ""
        lines.append(f"{values}: {brief_metrics(metrics)}{mean}")
    return lines


def command_for_best(search: Record) -> str:
    """Return the command that runs a search's best settings again."""
    keys = search.job.study_keys
    return f"launch rerun {search.id} " + (f"--best-per {','.join(keys)}" if keys else "--best")


def _shortened(value: object) -> object:
    return f"{value:.6g}" if isinstance(value, float) else value


def _arguments(job: Job, parameters: Mapping[str, str]) -> str:
    """Format what tells a job from others of its name: its arguments, or all of a command that was typed."""
    typed = () if job.has_file or job.session else words_of(job.command)
    text = " ".join([*(f"{name}={value}" for name, value in parameters.items()), *map(quote, (*typed, *job.args))])
    if len(text) <= _BRIEF_ARGUMENTS:
        return text
    return f"{text[: _BRIEF_ARGUMENTS // 3]}…{text[-2 * _BRIEF_ARGUMENTS // 3 :]}"


def history_table(jobs: Sequence[tuple[Record, int]]) -> str:
    """Format jobs, each with its number of runs, which is 0 unless it is a sweep."""
    has_hosts = any(job.host for job, _ in jobs)
    rows = (
        (
            job.id,
            *([job.host] if has_hosts else []),
            f"{job.name} (sweep of {runs})" if runs else job.name,
            f"{job.state} ({job.phase})" if job.phase in (Phase.HELD, Phase.SUSPENDED) else job.state,
            job.exit_code,
            clock(job.submitted_at),
            run_time(job),
            ",".join(f"#{gpu.index}" for gpu in job.gpus) or None,
            peak(job),
            _arguments(job.job, job.parameters) or None,
            textwrap.shorten(str(job.failure), _BRIEF_FAILURE, placeholder="…")
            if job.failure
            else brief_metrics(job.metrics) or None,
        )
        for job, runs in jobs
    )
    names = ["name", "state", "exit", "submitted", "time", "GPUs", "peak", "arguments", "metrics or failure"]
    return table(["id", *(["host"] if has_hosts else []), *names], rows)


def recovery_table(jobs: Iterable[Record]) -> str:
    """Format how jobs stand after `launch recover`."""

    def row(job: Record) -> tuple[str, ...]:
        if job.active:
            return job.id, job.name, job.phase, f"waiting for {job.waiting_for}" if job.waiting_for else "-"
        return job.id, job.name, job.state, why(job) or "-"

    return table(["id", "name", "now", "why"], map(row, jobs))


def label(run: Record) -> str:
    """Name a run together with its parameters."""
    return " ".join([run.name, *(f"{name}={value}" for name, value in run.parameters.items())])


def details(record: Record) -> str:
    """Format all that `launch show` prints."""
    job = record.job
    values = {} if record.is_sweep else record.parameters | {"job.id": record.id}
    facts = {
        "id": record.id,
        "name": record.name,
        "host": record.host,
        "state": _state(record),
        "waiting for": record.waiting_for,
        "why": why(record),
        "observed": record.observed,
        "warnings": "\n".join(record.warnings),
        "file": job.has_file and job.file,
        "entrypoint": job.entrypoint is not None and (" ".join(map(quote, job.entrypoint)) or "none"),
        "command": run_as_shell_line(job, values),
        "environment": "\n".join(_environment(job, values)),
        "parameters": " ".join(f"{name}={value}" for name, value in record.parameters.items()),
        "image": f"{record.image} {record.image_digest or ''}".strip(),
        "packages": len(record.built_images) > bool(job.build) and record.built_images[-1],
        "commit": f"{record.git_commit} (dirty)" if record.git_commit and record.git_dirty else record.git_commit,
        "code": record.code_hash,
        "Slurm job": record.slurm_id,
        "driver": record.driver,
        "GPUs": record.started_at and not record.runs and cards(record),
        "share": record.gpu_memory_mib and format_size(record.gpu_memory_mib),
        "peak": _peak_and_tensors(record),
        **chart(record),
        "submitted": clock(record.submitted_at),
        "waited": wait_time(record),
        "ran": run_time(record),
        "suspended": record.suspended_seconds and f"for {format_duration(record.suspended_seconds)} of that",
        "attempts": record.attempts and "\n".join([str(record.attempts), *map(_attempt, _earlier_attempts(record))]),
        "ports": record.active and "\n".join(describe_ports(record.ports)),
        "after": " ".join(record.after),
        "inputs": "\n".join(f"{mount.target} is {mount.source}" for mount in job.inputs),
        "rerun of": record.rerun_of,
        "continues": " ".join(record.continues),
        "best so far" if record.active else "best": "\n".join(best_settings(record.best, job.objective)),
        "metrics": " ".join(f"{name}={value}" for name, value in record.metrics.items()),
        "snapshot" if job.snapshot else "files": record.code_dir != job.code and record.code_dir,
        "output": record.output_dir,
        "to repeat": not job.session and _command_line(record),
    }
    lines = [f"{name:12}" + printable(str(fact)).replace("\n", "\n" + " " * 12) for name, fact in facts.items() if fact]
    return "\n".join([*lines, "", sweep_table(record)] if record.runs else lines)


def _environment(job: Job, values: Mapping[str, str]) -> Iterator[str]:
    yield from (f"{name}={quote(fill(value, values))}" for name, value in job.env.items())
    yield from (f"{name} (a secret, not stored)" for name in job.secrets)
    yield from (f"the variables of {file.path} (not stored)" for file in job.env_file)


def _command_line(record: Record) -> str:
    from launcher.job.export import as_command_line  # A launch does not need it.

    if record.runs and (len(record.runs) < record.job.grid_size or (record.rerun_of and record.job.ranges)):
        return f"launch rerun {record.id}"  # No key picks some points of a grid, or a search's winners.
    if record.job.origin:
        return f"launch rerun {record.id}"  # Its paths are those of two machines.
    after = record.requested_after or record.after
    options = [f"--after={other}" for other in after] + (["--on=slurm"] if record.backend == "slurm" else [])
    job = record.job if after else replace(record.job, mounts=(*record.job.mounts, *record.job.inputs))
    return as_command_line(job, options)


def _state(record: Record) -> str:
    if record.active:
        return record.state if record.phase == record.state else f"{record.state} ({record.phase})"
    if record.state == "succeeded":
        return record.state
    whose = "the container's" if record.exit_source == "job" else "given by launch"
    return f"{record.state}, exit {record.exit_code} ({whose})"


def _earlier_attempts(run: Record) -> tuple[AttemptResult, ...]:
    """Return the attempts that were followed by a retry, even if that never started."""
    ended_with_last = run.phase is Phase.FINISHED and run.started_at is not None
    return run.attempt_results[:-1] if ended_with_last else run.attempt_results


def _outcome(attempt: AttemptResult) -> str:
    return f"exit {attempt.exit_code}" + (f", {attempt.diagnosis.cause}" if attempt.diagnosis else "")


def _attempt(attempt: AttemptResult) -> str:
    took = format_duration(attempt.finished_at - (attempt.started_at or attempt.finished_at))
    line = f"attempt {attempt.number}: {_outcome(attempt)}, after {took}"
    return f"{line}: {attempt.failure}" if attempt.failure else line


def clock(moment: float) -> str:
    """Format a time in the local zone."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def chart(record: Record) -> dict[str, str]:
    """Draw a run's GPU memory and load over time, as lines of blocks by their labels. A short run gets none."""
    samples = record.samples
    if not samples or len(samples.memory_mib) < 2:
        return {}
    top = max(each or 0 for each in samples.memory_mib)
    lines = {"memory": f"{_blocks(samples.memory_mib, top)}  up to {format_size(top)}"} if top else {}
    if any(each is not None for each in samples.busy_percent):
        whose = (
            "other jobs' work included" if record.gpu_busy_percent is None else f"{record.gpu_busy_percent}% on average"
        )
        lines["GPU busy"] = f"{_blocks(samples.busy_percent, 100)}  {whose}"
    return lines | {"": f"from the start, a mark for each {format_duration(samples.interval_s)}"} if lines else {}


def _blocks(values: Sequence[int | None], top: int) -> str:
    return "".join(_mark(value, top) for value in values)


def _mark(value: int | None, top: int) -> str:
    if not value:
        return _NOT_SAMPLED if value is None else _NOTHING
    return LEVELS[min(value * len(LEVELS) // top, len(LEVELS) - 1)]
