"""Commands that change a job which waits or runs."""

from collections.abc import Callable, Sequence

import click

from launcher.api.finding import find
from launcher.api.handle import Handle
from launcher.cli import options
from launcher.cli.output import print_json, say
from launcher.errors import Exit, LaunchError
from launcher.runs.record import Record


@click.command()
@options.job_ids(required=True)
def hold(names: tuple[str, ...], as_json: bool) -> None:
    """Keep waiting jobs from starting, and let others go first.

    Of a sweep, the runs that are under way go on.

    \b
    Example:
      launch hold sage
    """
    _change_each(names, lambda job: (job.hold(), f"is held; `launch release {job.id}` lets it go on"), as_json)


@click.command()
@options.job_ids(required=True)
def release(names: tuple[str, ...], as_json: bool) -> None:
    """Put held jobs back in their places in the queue.

    \b
    Example:
      launch release sage
    """
    _change_each(names, _release, as_json)


@click.command()
@options.job_ids(required=True)
@options.overrides
def update(names: tuple[str, ...], overrides: tuple[str, ...], as_json: bool) -> None:
    """Change waiting jobs. They keep their ids and their places.

    Of a sweep, the runs that have not started change.

    \b
    Example:
      launch update sage --set priority=5 --set gpus.memory=10GiB
    """
    if not overrides:
        raise click.UsageError("say what is to change, like --set priority=5")
    _change_each(names, lambda job: (job.update(*overrides), "is updated"), as_json)


@click.command()
@options.job_ids(required=True)
def suspend(names: tuple[str, ...], as_json: bool) -> None:
    """Pause running jobs, and move their GPU memory to RAM.

    Their GPUs are free until `launch resume`. A job that cannot be suspended runs on unharmed. Its `timeout` keeps
    counting.

    \b
    Example:
      launch suspend sage
    """
    _change_each(names, lambda job: (job.suspend(), f"is suspended; `launch resume {job.id}` lets it go on"), as_json)


@click.command()
@options.job_ids(required=True)
def resume(names: tuple[str, ...], as_json: bool) -> None:
    """Let suspended jobs go on, as soon as their own GPUs have room.

    \b
    Example:
      launch resume sage
    """
    _change_each(names, _resume, as_json)


def _resume(handle: Handle) -> tuple[Record, str]:
    record = handle.resume()
    if not record.is_sweep and record.diagnosis and record.diagnosis.cause == "checkpoint_failed":
        message = f"the driver could not restore {record.name} ({record.id}), so it has failed"
        raise LaunchError(Exit.UNAVAILABLE, "checkpoint_failed", message, record.diagnosis.hint)
    waits = next((run.waiting_for for run in record.runs_or_self if run.suspension and run.waiting_for), None)
    return record, f"waits for {waits}" if waits else f"is {record.phase}" if record.active else "has ended"


def _release(handle: Handle) -> tuple[Record, str]:
    was_held = any(run.phase == "held" or run.is_held_by_user for run in handle.record().self_and_runs)
    return handle.release(), "is released" if was_held else "was not held"


def _change_each(names: Sequence[str], action: Callable[[Handle], tuple[Record, str]], as_json: bool) -> None:
    """Apply an action to each job. It returns the job's new record, and what to say of it."""
    records = []
    for handle in [find(name) for name in names]:
        record, outcome = action(handle)
        say(f"{record.name} ({record.id}) {outcome}")
        records.append(record)
    if as_json:
        print_json(records[0].to_json() if len(names) == 1 else [record.to_json() for record in records])
