"""The command `fetch`, and the two that a launcher on another machine starts here."""

import os
import sys

import click
import msgspec

from launcher.chosen_host import HERE, VARIABLE
from launcher.cli import options, verbose
from launcher.cli.output import is_terminal, print_json, say, warn
from launcher.units import describe_names


@click.command()
@options.job_id
@click.argument("folder", required=False, type=click.Path(file_okay=False))
def fetch(name: str, folder: str | None, as_json: bool) -> None:
    """Copy a job's outputs, with each run's run.json and log.

    FOLDER is by default named after the job's id. No file of yours is overwritten, and a second fetch copies only
    what is new.

    \b
    Example:
      launch fetch sage results/sage
    """
    # Imported here, since `serve` must start quickly.
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    from launcher.api import fetching

    columns = BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not is_terminal()) as progress:
        task = progress.add_task("", total=None)
        done = fetching.fetch(name, folder, lambda count, total: progress.update(task, completed=count, total=total))
    if done.kept:
        warn(f"{describe_names(done.kept)} differs from the job's and stays as it is; fetch into another folder")
    if done.left_out:
        warn(f"{describe_names(done.left_out)} is left out: it is a link, cannot be read, or keeps changing")
    say(f"{len(done.copied)} files copied and {len(done.unchanged)} unchanged, in {done.folder}")
    if as_json:
        print_json(msgspec.to_builtins(done))


@click.command(hidden=True)
def serve(as_json: bool) -> None:
    """Answer the calls of a launcher on another machine."""
    from launcher.remote import server

    os.environ[VARIABLE] = HERE
    server.serve(f"{verbose.log_file()} on {os.uname().nodename}")


@click.command(hidden=True)
@click.argument("token")
@click.pass_context
def staged(ctx: click.Context, token: str, as_json: bool) -> int:
    """Run the command that a launcher on another machine has left."""
    from launcher.api import staging

    found = staging.take(token)
    os.environ.update(found.secrets | {VARIABLE: HERE})
    sys.argv[1:] = found.words
    return int(ctx.find_root().command.main(prog_name="launch", standalone_mode=False, obj=found) or 0)
