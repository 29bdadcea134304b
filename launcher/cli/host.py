"""Commands about the host: its status, its drains and its usage."""

import time

import click
import msgspec

from launcher.api import host
from launcher.api.status import statuses
from launcher.cli import options
from launcher.cli.describe import clock
from launcher.cli.output import print_json, say, table, warn
from launcher.settings.values import Drain
from launcher.units import parse_end

_gpus = click.argument("gpus", metavar="[GPU…]", nargs=-1)


def _end(text: str) -> float:
    """Parse a date, a time of day, or a duration from now."""
    return parse_end(text, time.time())


@click.command()
@click.option("-w", "--watch", is_flag=True, help="Keep it up to date until Ctrl-C.")
def status(watch: bool, as_json: bool) -> None:
    """Show the GPUs, who holds what, and why each queued job waits.

    \b
    Example:
      launch status --watch
    """
    if watch and as_json:
        raise click.UsageError("--json prints one document; it cannot be combined with --watch")
    if as_json:
        print_json(msgspec.to_builtins(next(statuses())))
    else:
        from launcher.cli import dashboard  # Scripts that poll the JSON need not wait for rich.

        dashboard.show(statuses(), watch)


@click.command()
@_gpus
@click.option("--reason", metavar="TEXT", default="", help="Shown in `launch status`, and to the jobs that wait.")
@click.option("--for", "for_user", metavar="USER", help="Keep the cards for this user's jobs.")
@click.option("--until", type=_end, metavar="TIME", help="When the drain ends, like 18:00, 2024-03-01 or 2h.")
def drain(gpus: tuple[str, ...], reason: str, for_user: str | None, until: float | None, as_json: bool) -> None:
    """Close GPUs to new jobs. Running jobs go on, and others wait.

    Without a GPU's number, it is all of them. This takes write access to the site's settings.

    \b
    Examples:
      launch drain --reason "driver update" --until 18:00
      launch drain 2 3 --for ann --until 3d
    """
    before = host.current_drains()
    drains = host.drain(*gpus, reason=reason, for_user=for_user, until=until)
    for replaced in dict.fromkeys(str(each) for each in before if each not in drains):
        warn(f"this replaces the earlier drain ({replaced})")
    say(f"{_named(gpus)} {drains[-1]}\n  Jobs that run there go on; `launch status` shows them.")
    _print(drains, as_json)


@click.command()
@_gpus
def undrain(gpus: tuple[str, ...], as_json: bool) -> None:
    """Open drained GPUs to jobs again.

    Without a GPU's number, it is all of them.

    \b
    Example:
      launch undrain 2 3
    """
    drains = host.undrain(*gpus)
    say(f"{_named(gpus)} open to all jobs")
    _print(drains, as_json)


@click.command()
@click.option(
    "--since",
    type=options.moment,
    default="30d",
    metavar="WHEN",
    show_default=True,
    help="The start of the period, like 7d or 2024-03-01.",
)
def usage(since: float, as_json: bool) -> None:
    """Show each user's GPU-hours, and how many of them were idle.

    \b
    Example:
      launch usage --since 7d
    """
    found = host.usage(since)
    if as_json:
        print_json([vars(each) for each in found])
    elif found:
        rows = [(each.user, each.jobs, f"{each.gpu_hours:.2f}", f"{each.idle_gpu_hours:.2f}") for each in found]
        click.echo(table(["user", "jobs", "GPU-hours", "idle"], rows))
    if not found:
        say(f"no job has been reported since {clock(since)}")
    else:
        begin = ", when this host's data begin" if found[0].since > since else ""
        say(f"since {clock(found[0].since)}{begin}")


def _named(gpus: tuple[str, ...]) -> str:
    if not gpus or "all" in gpus:
        return "all GPUs are"
    return f"GPU {', '.join(gpus)} {'are' if gpus[1:] or ',' in gpus[0] else 'is'}"


def _print(drains: list[Drain], as_json: bool) -> None:
    if as_json:
        print_json([vars(each) for each in drains])
