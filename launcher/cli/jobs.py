"""Commands about jobs that have been submitted. ID is an id, the start of one, or a job's name."""

import sys

import click

from launcher.cli import options
from launcher.cli.output import is_terminal, print_json, say, table, warn
from launcher.cli.verbose import showing
from launcher.errors import Exit, LaunchError


@click.command()
@options.job_id
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends. Ctrl-C leaves it running.")
@options.as_json
def logs(name: str, follow: bool, as_json: bool) -> None:
    """Print a job's output."""
    from launcher.api.handle import find
    from launcher.cli.screen import Screen, show_log

    handle = find(name)
    runs = handle.record().runs
    show_log(handle, Screen(as_json, owner=False), follow)
    if runs:
        say(f"each run of a sweep has a log of its own: launch logs {runs[0].id}")
    if as_json:
        print_json(handle.record().to_json())


@click.command()
@options.job_ids(required=True)
@options.junit
@options.as_json
def wait(names: tuple[str, ...], junit: str | None, as_json: bool) -> int:
    """Wait for jobs to end. Exits as the job did; for several, 0 or 1."""
    from launcher.api.handle import find
    from launcher.cli.report import ended, load_reporters

    load_reporters(junit)
    handles = [find(name) for name in names]
    with showing(*(handle.debug_log for handle in handles)):
        records = [handle.wait() for handle in handles]
    return ended(records, junit, as_json, as_list=len(names) > 1)


@click.command()
@options.job_ids(required=False)
@click.option("--all", "everything", is_flag=True, help="All of your jobs on this host that wait or run.")
@click.option("--any-user", is_flag=True, help="Also if it is somebody else's. Their record will name you.")
@options.as_json
def cancel(names: tuple[str, ...], everything: bool, any_user: bool, as_json: bool) -> None:
    """Stop jobs, and return when they are gone."""
    from launcher.api.cancel import HostJob, all_to_cancel, await_cancel, find_to_cancel, request_cancel
    from launcher.timing import notice_if_slow

    if bool(names) == everything:
        raise click.UsageError("give either the jobs' ids or --all")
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
            documents.append(await_cancel(job))
        outcome = "is cancelled" if documents[-1]["state"] == "cancelled" else "had already ended: {state}"
        say(("{name} ({id}) " + outcome).format_map(documents[-1]))
    if as_json:
        print_json(documents[0] if len(names) == 1 else documents)


@click.command()
@options.job_id
@options.as_json
def show(name: str, as_json: bool) -> None:
    """Print all that is recorded of a job."""
    from launcher.api.handle import find
    from launcher.cli.describe import details

    handle = find(name)
    with showing(handle.debug_log):
        record = handle.record()
        print_json(record.to_json()) if as_json else click.echo(details(record))


@click.command()
@click.option("-n", "--limit", type=click.IntRange(0, 10**9), help="How many; 0 for all. Default: 20, or all as JSON.")
@options.as_json
def history(limit: int | None, as_json: bool) -> None:
    """List your jobs on this host, newest first."""
    from launcher.api.records import OUT_OF_DATE, stream_records
    from launcher.cli.describe import history_table

    found = stream_records(20 if limit is None and not as_json else limit)
    if as_json:
        print_json(job.to_json() | ({"runs": (run.to_json() for run in runs)} if runs else {}) for job, runs in found)
    else:
        jobs = [(job, sum(1 for _ in runs or ())) for job, runs in found]
        click.echo(history_table(jobs))
        for job in (job for job, _ in jobs if job.active):
            for warning in (warning for warning in job.warnings if warning.startswith(OUT_OF_DATE)):
                warn(f"{job.id}: {warning}")


@click.command()
@click.option(
    "--wait",
    type=options.duration,
    default="1m",
    metavar="DURATION",
    show_default=True,
    help="How long to wait for an engine that is not up yet.",
)
@options.as_json
def recover(wait: float, as_json: bool) -> None:
    """Resume your jobs that have lost their supervisor, as after a reboot.

    Runs that were waiting go back to their places in the queue. Their secrets are taken from this command's
    environment. To have this done at every boot, add a line like this with `crontab -e`:

    \b
      @reboot $HOME/.local/bin/launch recover --wait 10m
    """
    from launcher.api import records
    from launcher.cli.describe import recovery_table

    jobs = records.recover(wait)
    if as_json:
        print_json([job.to_json() for job in jobs])
    elif jobs:
        click.echo(recovery_table(jobs))
    elif is_terminal():  # cron sends whatever is printed by mail.
        say("you have no unfinished job")


@click.command()
@click.option(
    "--older-than",
    type=options.duration,
    default="30d",
    metavar="DURATION",
    show_default=True,
    help="Since the end.",
)
@click.option("-y", "--yes", is_flag=True, help="Remove them without asking.")
@options.as_json
def clean(older_than: float, yes: bool, as_json: bool) -> None:
    """Remove old runs with their logs and outputs, after a preview."""
    from launcher.api import cleaning
    from launcher.cli.describe import clock
    from launcher.units import format_size

    old = cleaning.old_runs(older_than)
    summary = f"{len(old)} job{'s' * (len(old) != 1)}, {format_size(sum(run.bytes for run in old) / 2**20)}"
    if old and not as_json:
        rows = [(run.id, run.name, clock(run.finished_at), format_size(run.bytes / 2**20)) for run in old]
        click.echo(table(["id", "name", "ended", "size"], rows))
        yes = yes or (sys.stdin.isatty() and click.confirm(f"Remove {summary}?", err=True))
    if yes:
        cleaning.remove(old)
    say(f"removed {summary}" if yes else f"--yes would remove {summary}" if old else "no job is that old")
    if as_json:
        print_json({"removed": yes, "runs": [vars(run) for run in old]})
