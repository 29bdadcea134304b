"""The options and arguments that several commands share."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import click

from launcher.errors import LaunchError, suppress_and_log
from launcher.job.definition import Job, Option, Override
from launcher.units import parse_duration, parse_moment

F = TypeVar("F", bound=Callable[..., Any])

_FOR_ACTIVE_JOBS = ("cancel", "exec", "hold", "release", "update", "suspend", "resume")


def duration(text: str) -> float:
    """Parse a duration. Click shows such a function's name in the help, and its ValueError with the option's name."""
    return parse_duration(text)


def moment(text: str) -> float:
    """Parse a date, or a duration before now."""
    return parse_moment(text, time.time())


class TakesWords(click.Command):
    """Passes what follows `--` as `words`, so that a stray word before it is an error and not the job's."""

    def __init__(self, *args: Any, usages: Sequence[str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._usages = usages

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse what comes before `--`."""
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["words"] = args[end + 1 :]
        return rest

    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write a line for each way to call the command."""
        for number, usage in enumerate(self._usages):
            formatter.write_usage(ctx.command_path, usage, prefix="   or: " if number else None)


def complete_ids(ctx: click.Context, param: click.Parameter, typed: str) -> list[Any]:
    """Offer the ids of recent jobs to the shell's completion."""
    from click.shell_completion import CompletionItem

    from launcher.runs.store import History
    from launcher.settings.load import load_settings

    with suppress_and_log("complete job ids", LaunchError):
        recent = History(load_settings().state_dir).newest_first(200)
        wanted = [record for record in recent if record.active or ctx.command.name not in _FOR_ACTIVE_JOBS]
        return [CompletionItem(r.id, help=f"{r.name}, {r.state}") for r in wanted if r.id.startswith(typed)]
    return []


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    """Combine decorators into one."""

    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


optional_file = click.argument("file", metavar="[JOB.yaml]", required=False, type=click.Path(readable=False))
job_id = click.argument("name", metavar="ID", shell_complete=complete_ids)
overrides = click.option(
    "--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Change a key, like gpus.memory=10GiB."
)
detach = click.option("-d", "--detach", is_flag=True, help="Print the job's id and leave it running.")
junit = click.option("--junit", type=click.Path(dir_okay=False), help="Write a JUnit report, with a case for each run.")
idle = click.option("--idle", type=duration, help="End it after this long without use.")

choosing_the_best = together(
    click.option("--max", metavar="METRIC", help="Take the step and the setting at which this is highest."),
    click.option("--min", metavar="METRIC", help="Take those at which this is lowest."),
    click.option("--best", is_flag=True, help="Only the setting with the best objective."),
    click.option("--best-per", metavar="A,B", help="Only the best for each value of these parameters."),
)
"""The options that choose the best settings."""
changing_keys = together(
    click.option("--gpus", metavar="N", help="How many GPUs, or all. Default: 1."),
    click.option("--gpu-memory", metavar="SIZE", help="A share of each GPU, like 10GiB, or auto."),
    click.option("--image", metavar="IMAGE", help="An NGC PyG release, or any image. Default: 23.11."),
    click.option("--name", "job_name", metavar="NAME", help="What status and history call the job."),
    overrides,
)
"""--set, and the options for the keys that are set most often. `overrides_from` reads them."""
placing = together(
    click.option("--wait", type=duration, help="Give up if no GPU is free within, say, 2h."),
    click.option("--no-wait", is_flag=True, help="Give up at once if no GPU is free."),
    click.option("--require-gpu", is_flag=True, help="Never run on the CPU instead."),
    click.option("--skip-compat", is_flag=True, help="Start even if driver or GPU do not suit the image."),
    click.option("--output", type=click.Path(file_okay=False), help="The folder for /workspace/output."),
)
"""The options that decide whether and where a job starts."""
submitting = together(
    detach,
    click.option("-i", "--interactive", is_flag=True, help="Give the job this terminal, as for pdb."),
    placing,
    click.option(
        "--after", metavar="ID", multiple=True, shell_complete=complete_ids, help="Start once that job has succeeded."
    ),
    click.option("--on", type=click.Choice(["docker", "slurm"]), help="Run on this host, or through Slurm."),
    junit,
)
"""The options of `run` and `rerun`."""


def staged_job() -> Job | None:
    """Return the job that has come with this command from another machine, if one has."""
    return staged.job if (staged := click.get_current_context().obj) else None


def run_on(host: str, job: Job | None = None, **how: bool) -> int:
    """Run this very command on another machine, with our terminal. `how` is for `api.staging.run_on`."""
    from launcher.api import staging  # Few commands need it.

    return staging.run_on(host, sys.argv[1:], job, **how)


def job_ids(required: bool) -> Callable[[F], F]:
    """Return the argument for any number of jobs."""
    return click.argument(
        "names", metavar="ID…" if required else "[ID…]", nargs=-1, required=required, shell_complete=complete_ids
    )


def split_names(text: str | None) -> list[str]:
    """Split a list of names at its commas."""
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def overrides_from(flags: Mapping[str, Any]) -> list[Override]:
    """Return the changes that the options of `changing_keys` ask for."""
    options = [
        # A count keeps what else the job says of its GPUs, unless it is 0.
        Option("--gpus", "gpus" if flags["gpus"] == "0" else "gpus.count", flags["gpus"]),
        Option("--gpu-memory", "gpus.memory", flags["gpu_memory"]),
        Option("--image", "image", flags["image"]),
        Option("--name", "name", flags["job_name"]),
    ]
    return [*flags["overrides"], *(option for option in options if option.text is not None)]


def check_command(words: list[str], flags: Mapping[str, Any], if_missing: str) -> None:
    """Raise unless a job without a file has been given a command."""
    if any(override.startswith("command=") for override in flags["overrides"]):
        return
    if not words or words[0].startswith("-"):
        raise click.UsageError(if_missing)
    if words[0].endswith((".yaml", ".yml")) and " " not in words[0]:
        raise click.UsageError(f"a job file goes before --: launch {words[0]}")
