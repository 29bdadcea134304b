"""The command that frees disk space."""

import sys
from collections.abc import Sequence

import click
import msgspec

from launcher.api import cleaning
from launcher.cli import options
from launcher.cli.describe import clock
from launcher.cli.output import print_json, say, table
from launcher.remote.calls import the_one_host
from launcher.timing import notice_if_slow
from launcher.units import format_duration, format_size


@click.command()
@click.option(
    "--older-than",
    type=options.duration,
    default="30d",
    show_default=True,
    help="Only jobs that ended, or images last used, longer ago than this.",
)
@click.option("--images", is_flag=True, help="Instead of runs, the images that were built for your jobs.")
@click.option("-y", "--yes", is_flag=True, help="Remove them without asking.")
def clean(older_than: float, images: bool, yes: bool, as_json: bool) -> int:
    """Remove old runs with their logs and outputs, after a preview.

    \b
    Examples:
      launch clean --older-than 7d
      launch clean --images --yes
    """
    if host := the_one_host():
        return options.run_on(host, with_stdin=sys.stdin.isatty() and not yes)
    (_clean_images if images else _clean_runs)(older_than, yes, as_json)
    return 0


def _clean_runs(older_than: float, yes: bool, as_json: bool) -> None:
    with notice_if_slow("the list of old jobs and their sizes"):
        old = cleaning.old_runs(older_than)
    runs = old.runs
    if runs and not as_json:
        rows = [(run.id, run.name, clock(run.finished_at), format_size(run.bytes / 2**20)) for run in runs]
        click.echo(table(["id", "name", "ended", "size"], rows))
        yes = yes or _agrees(_summary(runs))
    if yes:
        runs = cleaning.remove(old, lambda count: say(f"removing: {count} of {len(old.runs)} jobs"))
        if kept := len(old.runs) - len(runs):
            say(f"kept {kept} of the listed jobs, now in use")
    say(f"removed {_summary(runs)}" if yes else _kept(_summary(runs)) if runs else _none_older("job", older_than))
    if as_json:
        print_json({"removed": yes, "runs": msgspec.to_builtins(runs)})


def _summary(runs: Sequence[cleaning.OldRun]) -> str:
    return f"{_counted(len(runs), 'job')}, {format_size(sum(run.bytes for run in runs) / 2**20)}"


def _clean_images(older_than: float, yes: bool, as_json: bool) -> None:
    old = cleaning.old_images(older_than)
    summary = _counted(len(old), "image")
    if old and not as_json:
        rows = [(image.name, clock(image.used_at), format_size(image.bytes / 2**20)) for image in old]
        click.echo(table(["image", "last used", "size with its base"], rows))
        yes = yes or _agrees(summary)
    if yes:
        cleaning.remove_images(old)
    say(f"removed {summary}" if yes else _kept(summary) if old else _none_older("image", older_than))
    if as_json:
        print_json({"removed": yes, "runs": [], "images": msgspec.to_builtins(old)})


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _kept(summary: str) -> str:
    return f"nothing was removed; --yes removes {summary}"


def _none_older(kind: str, age: float) -> str:
    return f"you have no unused {kind} older than {format_duration(age)}; --older-than sets the age"


def _agrees(summary: str) -> bool:
    return sys.stdin.isatty() and click.confirm(f"Remove {summary}?", err=True)
