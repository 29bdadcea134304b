"""How jobs ended, for people and for CI."""

import shlex
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

import click

from launcher.cli.output import answer, fail, printable, say, table, under_actions, warn
from launcher.errors import LaunchError
from launcher.job import Job
from launcher.runs import outcome
from launcher.runs.record import Record
from launcher.units import format_duration, format_size

_COLOURS = {"succeeded": "green", "cancelled": "yellow", "skipped": "yellow"}
_MAX_METRICS = 12


def get_ready(junit: str | None) -> None:
    """Load now what `ended` needs: after a week's run, the package may have been upgraded or removed."""
    if junit:
        import_module("launcher.cli.junit")
    if under_actions():
        import_module("launcher.cli.actions")


def ended(
    records: Sequence[Record],
    junit: str | None,
    as_json: bool,
    as_list: bool = False,
    said: Container[str] = (),
) -> int:
    """Returns the exit code. `said` holds the warnings that need no repeating."""
    for record in records:
        for warning in record.warnings:
            if warning not in said:
                warn(warning)
        if record.runs and not as_json:
            click.echo(sweep_table(record))
        if failed := [run.id for run in record.runs or () if run.state == "failed" and run.started_at]:
            say(f"to see why a run failed: launch logs {failed[0]}")
        if record.error:
            fail(record.error.message, record.error.hint)
        if record.diagnosis and not (record.error and record.error.hint == record.diagnosis.hint):
            say(record.diagnosis.hint, record.diagnosis.cause, "red")
        say(closing_line(record), colour=_COLOURS.get(record.state, "red"))
    _to_ci(records, junit, as_json)
    if as_json:
        answer([record.to_json() for record in records] if as_list else records[0].to_json())
    if as_list:
        return int(any(record.state != "succeeded" for record in records))
    return records[0].exit_code or 0


def _to_ci(records: Sequence[Record], junit: str | None, as_json: bool, annotate: bool = True) -> None:
    if under_actions():
        from launcher.cli import actions

        actions.report(records, as_json, annotate)
    if junit:
        from launcher.cli.junit import write_junit

        write_junit(records, junit)


@contextmanager
def refusal_to_ci(name: str, junit: str | None, as_json: bool) -> Iterator[None]:
    """A refused job has no record in the history, so CI's reports get one of their own."""
    try:
        yield
    except LaunchError as refusal:
        record = outcome.refused(Record("", name, Job("", name, "", ""), time.time()), refusal)
        _to_ci([record], junit, as_json, annotate=False)
        raise


def closing_line(record: Record) -> str:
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
    return f"{line}\n  output: {record.output_dir}"


def why(record: Record) -> str:
    if record.error:
        return f"{record.error.message}\n{record.error.hint}"
    return f"{record.diagnosis.cause}: {record.diagnosis.hint}" if record.diagnosis else ""


def run_time(record: Record) -> str | None:
    if record.started_at is None:
        return None
    return format_duration((record.finished_at or time.time()) - record.started_at)


def wait_time(record: Record) -> str:
    return format_duration((record.started_at or record.finished_at or time.time()) - record.submitted_at)


def peak(record: Record) -> str | None:
    return None if record.peak_gpu_memory_mib is None else format_size(record.peak_gpu_memory_mib)


def cards(record: Record) -> str:
    named = ", ".join(f"GPU {gpu.index} ({gpu.name})" for gpu in record.gpus)
    return named or ("none (CPU fallback)" if record.cpu_fallback else "none")


def sweep_table(sweep: Record) -> str:
    runs = sweep.runs or ()
    metrics = list(dict.fromkeys(name for run in runs for name in run.metrics if name not in run.parameters))
    metrics = metrics[:_MAX_METRICS]

    def row(run: Record) -> Iterator[object]:
        yield from (run.id, *run.parameters.values())
        yield f"{run.state} ({run.diagnosis.cause})" if run.diagnosis else run.state
        yield from (run_time(run), peak(run))
        yield from (f"{value:.6g}" if isinstance(value := run.metrics.get(name), float) else value for name in metrics)

    return table(["run", *sweep.job.sweep, "state", "time", "peak", *metrics], [list(row(run)) for run in runs])


def details(record: Record) -> str:
    job = record.job
    command = job.command.strip() if isinstance(job.command, str) else shlex.join(job.command)
    facts = {
        "id": record.id,
        "name": record.name,
        "state": record.state + (f", exit {record.exit_code} ({record.exit_source})" if record.exit_source else ""),
        "waiting for": record.waiting_for,
        "why": why(record),
        "warnings": "\n".join(record.warnings),
        "file": job.file,
        "command": f"{command} {shlex.join(job.args)}".strip(),
        "parameters": " ".join(f"{name}={value}" for name, value in record.parameters.items()),
        "image": f"{record.image} {record.image_digest or ''}".strip(),
        "commit": record.git_commit and record.git_commit + " (dirty)" * bool(record.git_dirty),
        "Slurm job": record.slurm_id,
        "driver": record.driver,
        "GPUs": record.started_at and not record.runs and cards(record),
        "share": record.gpu_memory_mib and format_size(record.gpu_memory_mib),
        "peak": peak(record),
        "submitted": clock(record.submitted_at),
        "waited": wait_time(record),
        "ran": run_time(record),
        "attempts": record.attempts,
        "metrics": " ".join(f"{name}={value}" for name, value in record.metrics.items()),
        "snapshot": job.snapshot and record.code_dir,
        "output": record.output_dir,
    }
    lines = [f"{name:12}" + printable(str(fact)).replace("\n", "\n" + " " * 12) for name, fact in facts.items() if fact]
    return "\n".join([*lines, "", sweep_table(record)] if record.runs else lines)


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
