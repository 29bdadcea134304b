"""Options and argument types that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from launcher.cli.verbose import be_verbose
from launcher.errors import LaunchError, suppress_and_log

F = TypeVar("F", bound=Callable[..., Any])


def duration(text: str) -> float:
    """Parse a duration on the command line."""
    from launcher.units import parse_duration

    return parse_duration(text)


def image(text: str) -> str:
    """Parse an image's name, or take it from a job file."""
    from launcher.job.keys import image_reference

    if text.endswith((".yaml", ".yml")):
        from launcher.job.load import load

        return load(text).image
    return image_reference(text)


def complete_ids(ctx: click.Context, param: click.Parameter, typed: str) -> list[Any]:
    """Offer the ids of recent jobs to the shell's completion."""
    from click.shell_completion import CompletionItem

    from launcher.runs.store import History
    from launcher.settings.load import load_settings

    with suppress_and_log("complete job ids", LaunchError):
        recent = History(load_settings().state_dir).newest_first(200)
        wanted = [record for record in recent if record.active or ctx.command.name != "cancel"]
        return [CompletionItem(r.id, help=f"{r.name}, {r.state}") for r in wanted if r.id.startswith(typed)]
    return []


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    """Combine decorators into one."""

    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document on stdout.")
job_id = click.argument("name", metavar="ID", shell_complete=complete_ids)
verbose = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=lambda ctx, param, given: be_verbose() if given else None,
    help="Show the launcher's own log, and the job's debug log, on stderr.",
)
overrides = click.option(
    "--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Change a key, like gpus.memory=10GiB."
)
detach = click.option("-d", "--detach", is_flag=True, help="Print the job's id and leave it running.")
junit = click.option("--junit", type=click.Path(dir_okay=False), help="Write a JUnit report, one case a run.")
idle = click.option("--idle", type=duration, metavar="DURATION", help="End it after this long without use.")


def job_ids(required: bool) -> Callable[[F], F]:
    """Return the argument for any number of jobs."""
    return click.argument("names", metavar="ID…", nargs=-1, required=required, shell_complete=complete_ids)


def placing(command: F) -> F:
    """Add the options that decide whether and where a job starts."""
    return together(
        click.option("--wait", type=duration, metavar="DURATION", help="Give up if no GPU is free by then."),
        click.option("--no-wait", is_flag=True, help="Give up at once if no GPU is free."),
        click.option("--require-gpu", is_flag=True, help="Never run on the CPU instead."),
        click.option("--skip-compat", is_flag=True, help="Start even if driver or GPU do not suit the image."),
        click.option("--output", type=click.Path(file_okay=False), help="The folder for /workspace/output."),
    )(command)


def submitting(command: F) -> F:
    """Add the options of `run` and `rerun`."""
    return together(
        detach,
        placing,
        click.option(
            "--after",
            metavar="ID",
            multiple=True,
            shell_complete=complete_ids,
            help="Start once that job has succeeded.",
        ),
        click.option("--on", type=click.Choice(["docker", "slurm"]), help="Where to run."),
        junit,
        as_json,
    )(command)
