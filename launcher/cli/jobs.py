"""Commands about jobs that have been submitted. ID is an id, the start of one, or a job's name."""

import sys
import time
from collections.abc import Iterator
from typing import get_args

import click

from launcher.api import records
from launcher.api.cancel import all_to_cancel, await_cancel, find_to_cancel, request_cancel
from launcher.api.finding import find, find_active
from launcher.backends.machine import HostJob
from launcher.chosen_host import named_host
from launcher.cli import options
from launcher.cli.describe import details, history_table, recovery_table
from launcher.cli.output import is_terminal, print_json, say, warn
from launcher.cli.report import ended, load_reporters
from launcher.cli.screen import Screen, show_log
from launcher.cli.verbose import showing
from launcher.errors import Exit, LaunchError
from launcher.remote.calls import other_hosts, the_one_host
from launcher.runs.record import Record, State
from launcher.settings.values import MAX_REASON
from launcher.timing import notice_if_slow
from launcher.units import format_duration
from launcher.values import replace

_MAX_COUNT = 10**9


def _count(text: str) -> int:
    """Parse a number of things. Unlike `click.IntRange`, it puts no range into the help."""
    if not 0 <= (number := click.INT(text)) <= _MAX_COUNT:
        raise ValueError(f"{text} is not between 0 and {_MAX_COUNT:,}")
    return int(number)


def _states(text: str) -> list[str]:
    """Parse states of jobs, with commas between them."""
    found = [each.strip().lower().replace("-", "_") for each in text.split(",")]
    if unknown := [each for each in found if each not in get_args(State)]:
        raise ValueError(f"{unknown[0]!r} is not one of {', '.join(get_args(State))}")
    return found


@click.command()
@options.job_id
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends. Ctrl-C leaves it running.")
@click.option("-n", "--tail", type=_count, metavar="N", help="Begin with the last N lines.")
def logs(name: str, follow: bool, tail: int | None, as_json: bool) -> None:
    """Print a job's output.

    \b
    Example:
      launch logs sage --follow --tail 20
    """
    handle = find(name)
    runs = handle.record().runs
    show_log(handle, Screen(as_json, owner=False), follow, tail)
    if runs:
        say(f"each run of a sweep has a log of its own: launch logs {runs[0].id}")
    if as_json:
        print_json(handle.record().to_json())


@click.command()
@options.job_ids(required=False)
@click.option("--all", "everything", is_flag=True, help="All of your jobs on this host that wait or run now.")
@click.option("--timeout", type=options.duration, help="Give up after this long, with exit 75. The jobs go on.")
@options.junit
def wait(names: tuple[str, ...], everything: bool, timeout: float | None, junit: str | None, as_json: bool) -> int:
    """Wait for jobs to end. Exits as the job did; for several, 0 or 1.

    \b
    Examples:
      launch wait sage
      launch wait --all --timeout 2h
    """
    if bool(names) == everything:
        raise click.UsageError("give either the jobs' ids or --all")
    load_reporters(junit)
    give_up = None if timeout is None else time.monotonic() + timeout
    handles = find_active() if everything else [find(name) for name in names]
    if not handles:
        say("you have no job that waits or runs")
    try:
        with showing(*(handle.debug_log for handle in handles)):
            finished = [handle.wait(give_up and max(give_up - time.monotonic(), 0)) for handle in handles]
    except TimeoutError:
        left = [handle for handle in handles if handle.record().active] or handles
        named = ", ".join(f"{each.name} ({each.id})" for each in left)
        message = f"{named} did not end within {format_duration(timeout or 0)}"
        hint = f"Nothing was stopped. Wait again, or `launch cancel {' '.join(each.id for each in left)}`."
        raise LaunchError(Exit.BUSY, "wait_timeout", message, hint) from None
    return ended(finished, junit, as_json, as_list=len(names) != 1)


@click.command()
@options.job_ids(required=False)
@click.option("--all", "everything", is_flag=True, help="All of your jobs on this host that wait or run.")
@click.option("--any-user", is_flag=True, help="Also if it is somebody else's. Their record will name you.")
@click.option("--reason", metavar="TEXT", default="", help="With --any-user: what their record and their log will say.")
def cancel(names: tuple[str, ...], everything: bool, any_user: bool, reason: str, as_json: bool) -> None:
    """Stop jobs, and return when they are gone.

    \b
    Examples:
      launch cancel sage
      launch cancel --all
      launch cancel 87ef7611 --any-user --reason "driver update"
    """
    if bool(names) == everything:
        raise click.UsageError("give either the jobs' ids or --all")
    if reason and not any_user:
        raise click.UsageError("--reason tells another user why; add --any-user, or drop it")
    if len(reason) > MAX_REASON:
        raise click.UsageError(f"--reason has {len(reason)} characters, and the limit is {MAX_REASON}")
    if host := the_one_host() if everything else named_host():
        sys.exit(options.run_on(host, with_stdin=False))
    found = all_to_cancel() if everything else [find_to_cancel(name) for name in names]
    if not found:
        say("you have no job that waits or runs")
    for job in found:
        if isinstance(job, HostJob) and not job.is_own and not any_user:
            message = f"{job.name} ({job.id}), which {job.user} started, is not in your history"
            raise LaunchError(Exit.USAGE, "not_yours", message, "To cancel it all the same, add --any-user.")
    documents = []
    for job in [request_cancel(job) for job in found]:
        with notice_if_slow(f"{job.name} ({job.id}) to end within its stop_grace, and for the engine to confirm that"):
            documents.append(await_cancel(job, reason))
        outcome = "is cancelled" if documents[-1]["state"] == "cancelled" else "had already ended: {state}"
        say(("{name} ({id}) " + outcome).format_map(documents[-1]))
    if as_json:
        print_json(documents[0] if len(names) == 1 else documents)


@click.command()
@options.job_id
def show(name: str, as_json: bool) -> None:
    """Print all that is recorded of a job.

    \b
    Examples:
      launch show sage
      launch show 87ef7611 --verbose
    """
    handle = find(name)
    with showing(handle.debug_log):
        record = handle.record()
        if as_json:
            print_json(record.to_json())
        else:
            click.echo(details(record))


@click.command()
@click.option(
    "-n",
    "--limit",
    type=_count,
    metavar="N",
    help="How many jobs; 0 for all. Default: 20, or all with --since, --quiet or --json.",
)
@click.option("--name", metavar="NAME", help="Only jobs of this name, in which * stands for anything.")
@click.option(
    "--state",
    "states",
    type=_states,
    metavar="STATE",
    multiple=True,
    help="Only jobs in these states, like failed,timed_out.",
)
@click.option(
    "--since", type=options.moment, metavar="WHEN", help="Only jobs submitted since then, like 2d or 2024-03-01."
)
@click.option("-q", "--quiet", is_flag=True, help="Print only the ids.")
def history(
    limit: int | None, name: str | None, states: tuple[list[str], ...], since: float | None, quiet: bool, as_json: bool
) -> None:
    """List your jobs, newest first.

    \b
    Examples:
      launch history --state failed --since 2d
      launch history --name 'sage-*' --quiet
    """
    limit = 20 if limit is None and not (as_json or quiet or since) else limit
    wanted = [state for each in states for state in each]
    if named_host() or other_hosts():
        everywhere = records.records(limit, name=name, state=wanted, since=since or 0)
        found: Iterator[tuple[Record, Iterator[Record] | None]]
        found = ((replace(job, runs=job.runs and ()), iter(job.runs) if job.runs else None) for job in everywhere)
    else:
        found = records.stream_records(limit, name, wanted, since or 0)
    if as_json:
        print_json(job.to_json() | ({"runs": (run.to_json() for run in runs)} if runs else {}) for job, runs in found)
    elif quiet:
        click.echo("".join(f"{job.id}\n" for job, _ in found), nl=False)
    else:
        jobs = [(job, sum(1 for _ in runs or ())) for job, runs in found]
        click.echo(history_table(jobs))
        if not jobs:
            say("none of your jobs matches" if name or states or since else "you have no job on this host yet")
        for job in (job for job, _ in jobs if job.active):
            for warning in (warning for warning in job.warnings if warning.startswith(records.OUT_OF_DATE)):
                warn(f"{job.id}: {warning}")


@click.command()
@click.option(
    "--wait",
    type=options.duration,
    default="1m",
    show_default=True,
    help="How long to wait for an engine that is not up yet.",
)
def recover(wait: float, as_json: bool) -> None:
    """Restart the supervision of your jobs, as after a reboot.

    Runs that were waiting go back to their places in the queue. Their secrets are taken from this command's
    environment. To have this done at every boot, add the second line with `crontab -e`.

    \b
    Examples:
      launch recover
      @reboot $HOME/.local/bin/launch recover --wait 10m
    """
    jobs = records.recover(wait)
    if as_json:
        print_json([job.to_json() for job in jobs])
    elif jobs:
        click.echo(recovery_table(jobs))
    elif is_terminal():  # cron sends whatever is printed by mail.
        say("you have no unfinished job")
