"""Reports how jobs ended, to people and to CI."""

import time
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

import click

from launcher.cli.describe import best_settings, closing_line, command_for_best, own_failure, sweep_table
from launcher.cli.output import fail, print_json, say, under_actions, warn
from launcher.errors import LaunchError
from launcher.job import Job
from launcher.runs.events import Failed
from launcher.runs.record import Record
from launcher.runs.transitions import advance

_COLOURS = {"succeeded": "green", "cancelled": "yellow", "skipped": "yellow"}


def load_reporters(junit: str | None) -> None:
    """Import now what `ended` needs: after a week's run, the package may have been upgraded or removed."""
    if junit:
        import_module("launcher.cli.junit")
    if under_actions():
        import_module("launcher.cli.github_actions")


def ended(
    records: Sequence[Record],
    junit: str | None,
    as_json: bool,
    as_list: bool = False,
    said: Container[str] = (),
) -> int:
    """Report finished jobs, and return the exit code. `said` holds the warnings that need no repeating."""
    for record in records:
        _report_one(record, as_json, said)
    _to_ci(records, junit, as_json)
    if as_json:
        print_json([record.to_json() for record in records] if as_list else records[0].to_json())
    if as_list:
        return int(any(record.state != "succeeded" for record in records))
    return records[0].exit_code or 0


def _report_one(record: Record, as_json: bool, said: Container[str]) -> None:
    for warning in record.warnings:
        if warning not in said:
            warn(warning)
    if record.runs and not as_json:
        click.echo(sweep_table(record))
    if failure := own_failure(record):
        say(failure.replace("\n", "\n  "), "failure", "red")
    if record.observed:
        say(record.observed, "observed")
    if failed := [run.id for run in record.runs or () if run.state == "failed" and run.started_at]:
        say(f"for all of a run's output: launch logs {failed[0]}")
    if any(run.metrics for run in record.runs or ()) and not as_json:
        say(f"for means, and for CSV, Markdown or LaTeX: launch results {record.id}")
    if record.best:
        say("\n  ".join(best_settings(record.best, record.job.objective)), "best", "green")
        say(f"to repeat it: {command_for_best(record)}")
    if record.error:
        fail(record.error.message, record.error.hint)
    if record.diagnosis and not (record.error and record.error.hint == record.diagnosis.hint):
        say(record.diagnosis.hint, record.diagnosis.cause, "red")
    say(closing_line(record), colour=_COLOURS.get(record.state, "red"))


def _to_ci(records: Sequence[Record], junit: str | None, as_json: bool, annotate: bool = True) -> None:
    if under_actions():
        from launcher.cli import github_actions

        github_actions.report(records, as_json, annotate)
    if junit:
        from launcher.cli.junit import write_junit

        write_junit(records, junit)


@contextmanager
def refusal_to_ci(name: str, junit: str | None, as_json: bool) -> Iterator[None]:
    """Report a refusal in the block to CI. A refused job has no record, so the reports get one of their own."""
    try:
        yield
    except LaunchError as refusal:
        record = advance(Record("", name, Job("", name, "", ""), time.time()), Failed(refusal))
        _to_ci([record], junit, as_json, annotate=False)
        raise
