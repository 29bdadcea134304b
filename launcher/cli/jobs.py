"""Commands about jobs that have been submitted. ID is an id, the start of one, or a job's name."""

import sys

import click

from launcher.cli import options
from launcher.cli.output import answer, say, table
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
        answer(handle.record().to_json())


@click.command()
@options.job_ids
@options.junit
@options.as_json
def wait(names: tuple[str, ...], junit: str | None, as_json: bool) -> int:
    """Wait for jobs to end. Exits as the job did; for several, 0 or 1."""
    from launcher.api.handle import find
    from launcher.cli.report import ended, get_ready

    get_ready(junit)
    handles = [find(name) for name in names]
    return ended([handle.wait() for handle in handles], junit, as_json, as_list=len(names) > 1)


@click.command()
@click.argument("names", metavar="ID…", nargs=-1, shell_complete=options.complete_ids)
@click.option("--all", "everything", is_flag=True, help="All of your jobs on this host that wait or run.")
@click.option("--any-user", is_flag=True, help="Also if it is somebody else's. Their record will name you.")
@options.as_json
def cancel(names: tuple[str, ...], everything: bool, any_user: bool, as_json: bool) -> None:
    """Stop jobs, and return when they are gone."""
    import signal

    from launcher.api.handle import Handle, active
    from launcher.api.other_users import cancel_others, find_any

    if bool(names) == everything:
        raise click.UsageError("give either the jobs' ids or --all")
    found = [*active()] if everything else [find_any(name) for name in names]
    if not found:
        say("you have no job that waits or runs")
    for job in found:
        if not isinstance(job, Handle) and not any_user:
            message = f"{job.name} ({job.id}), which {job.user} started, is not in your history"
            raise LaunchError(Exit.USAGE, "not_yours", message, "To cancel it all the same, add --any-user.")
    for job in found:
        if isinstance(job, Handle):
            job.interrupt(signal.SIGTERM)
    documents = []
    for job in found:
        if isinstance(job, Handle):
            documents.append(job.wait().to_json())
        else:
            cancel_others(job)
            documents.append(vars(job) | {"state": "cancelled"})
        outcome = "is cancelled" if documents[-1]["state"] == "cancelled" else "had already ended: {state}"
        say(("{name} ({id}) " + outcome).format_map(documents[-1]))
    if as_json:
        answer(documents[0] if len(names) == 1 else documents)


@click.command()
@options.job_id
@options.as_json
def show(name: str, as_json: bool) -> None:
    """Print all that is recorded of a job."""
    from launcher.api.handle import find
    from launcher.cli.report import details

    record = find(name).record()
    answer(record.to_json()) if as_json else click.echo(details(record))


@click.command()
@click.option("-n", "--limit", type=click.IntRange(0, 10**9), help="How many; 0 for all. Default: 20, or all as JSON.")
@options.as_json
def history(limit: int | None, as_json: bool) -> None:
    """List your jobs on this host, newest first."""
    from launcher.api.handle import records
    from launcher.cli.report import clock, peak, run_time

    found = records(20 if limit is None and not as_json else limit)
    if as_json:
        answer([record.to_json() for record in found])
        return
    rows = [
        (
            r.id,
            f"{r.name} (sweep of {len(r.runs)})" if r.runs else r.name,
            r.state,
            r.exit_code,
            clock(r.submitted_at),
            run_time(r),
            ",".join(f"#{gpu.index}" for gpu in r.gpus) or None,
            peak(r),
        )
        for r in found
    ]
    click.echo(table(["id", "name", "state", "exit", "submitted", "time", "GPUs", "peak"], rows))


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
    from launcher.cli.report import clock
    from launcher.units import format_size

    old = cleaning.old_runs(older_than)
    summary = f"{len(old)} job{'s' * (len(old) != 1)}, {format_size(sum(run.bytes for run in old) / 2**20)}"
    if old and not as_json:
        rows = [(run.id, run.name, clock(run.finished_at), format_size(run.bytes / 2**20)) for run in old]
        click.echo(table(["id", "name", "ended", "size"], rows))
        yes = yes or (sys.stdin.isatty() and click.confirm(f"Remove {summary}?", err=True))
    for run in old if yes else ():
        cleaning.remove(run)
    say(f"removed {summary}" if yes else f"--yes would remove {summary}" if old else "no job is that old")
    if as_json:
        answer({"removed": yes, "runs": [vars(run) for run in old]})
