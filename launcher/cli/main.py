"""The `launch` command. The module of a subcommand is imported only when that is used, to keep start-up short."""

import io
import os
import sys
from collections import UserDict
from functools import cache
from importlib import import_module
from typing import Any

import click

from launcher import __version__
from launcher.chosen_host import use_host
from launcher.cli import verbose
from launcher.cli.errors import advice_for_command, explain, show_error
from launcher.errors import Exit, LaunchError, as_launch_error, logger, suppress_and_log

_SECTIONS = {
    "Set up": {
        "doctor": ("doctor", "Check engine, toolkit, driver, GPUs and disk, with remedies."),
        "check": ("doctor", "Say whether IMAGE (default 23.11) can use each GPU."),
        "init": ("files", "Write a starter project, or the job file for a command."),
        "validate": ("files", "Check job files."),
        "schema": ("files", "Print the JSON Schema of job files, for editors."),
        "completion": ("files", "Print the script that completes commands and job ids."),
    },
    "Run a job": {
        "run": ("run", "Run a job file, a shell script or a command."),
        "rerun": ("run", "Run a recorded job again."),
        "shell": ("sessions", "Open a shell in the job's container, with its GPUs reserved."),
        "notebook": ("sessions", "Serve JupyterLab from the job's container and GPUs."),
    },
    "See how jobs are doing": {
        "status": ("host", "Show the GPUs, who holds what, and why each queued job waits."),
        "logs": ("jobs", "Print a job's output."),
        "exec": ("sessions", "Run a command, or a shell, in a job that runs."),
        "wait": ("jobs", "Wait for jobs to end."),
    },
    "Stop or change jobs": {
        "cancel": ("jobs", "Stop jobs, and return when they are gone."),
        "hold": ("changes", "Keep waiting jobs from starting, and let others go first."),
        "release": ("changes", "Put held jobs back in their places in the queue."),
        "update": ("changes", "Change waiting jobs."),
        "suspend": ("changes", "Pause running jobs, and move their GPU memory to RAM."),
        "resume": ("changes", "Let suspended jobs go on, as soon as their own GPUs have room."),
        "recover": ("jobs", "Restart the supervision of your jobs, as after a reboot."),
    },
    "Work with past jobs": {
        "results": ("results", "Print one table of the metrics of jobs and sweeps."),
        "curves": ("results", "Show how the metrics of jobs and sweeps went from step to step."),
        "tensorboard": ("tensorboard", "Serve TensorBoard over jobs and sweeps, until Ctrl-C."),
        "fetch": ("remote", "Copy a job's outputs, with each run's run.json and log."),
        "history": ("jobs", "List your jobs, newest first."),
        "show": ("jobs", "Print all that is recorded of a job."),
        "clean": ("clean", "Remove old runs with their logs and outputs, after a preview."),
    },
    "Administer the host": {
        "drain": ("host", "Close GPUs to new jobs."),
        "undrain": ("host", "Open drained GPUs to jobs again."),
        "usage": ("host", "Show each user's GPU-hours, and how many of them were idle."),
    },
}
"""The commands as `launch --help` lists them, each with its module and the first sentence of its own help."""
_MODULES = {name: module for commands in _SECTIONS.values() for name, (module, _) in commands.items()}
_MODULES |= {"serve": "remote", "staged": "remote"}
_FOR_ANY_COMMAND = ("--json", "--verbose", "-v", "--host")
_as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document on stdout.")
_verbose = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=lambda ctx, param, given: verbose.be_verbose() if given else None,
    help="Show the launcher's own log, and the job's debug log, on stderr.",
)


def _with_host(command: click.Command) -> click.Command:
    """Add `--host`. A command that has come from another machine still has the option that brought it here."""

    def choose(ctx: click.Context, _: click.Parameter, host: str | None) -> None:
        if host == "":
            raise click.UsageError("--host needs a name")
        ctx.find_root().with_resource(use_host(None if ctx.obj else host))

    # Eager, since an argument may be a job file, whose mounts are the host's.
    how: dict[str, Any] = {"is_eager": True, "expose_value": False, "callback": choose}
    return click.option("--host", metavar="NAME", help="On this ssh host; or any, or here.", **how)(command)


class _Commands(UserDict[str, Any]):
    """Gives the commands by their names. Its `data` has the names of their modules."""

    def __getitem__(self, name: str) -> click.Command:
        return _load(self.data[name], name)


@cache
def _load(module: str, name: str) -> click.Command:
    """Import a command, and add the options that every command takes."""
    members = vars(import_module(f"launcher.cli.{module}")).values()
    command = next(each for each in members if isinstance(each, click.Command) and each.name == name)
    return _verbose(_as_json(_with_host(command)))


class _Launch(click.Group):
    """The group of commands. It lets `run` be left out, and lists the commands by section."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        leading: list[str] = []
        for word in args:
            if word.partition("=")[0] not in _FOR_ANY_COMMAND and leading[-1:] != ["--host"]:
                break
            leading.append(word)
        if leading and "".join(args[len(leading) :][:1]) in self.commands:
            args = [args[len(leading)], *leading, *args[len(leading) + 1 :]]
        elif args[:1] == ["help"]:
            args = [*args[1:2], "--help"]
        elif args and args[0] not in self.commands:
            if advice := advice_for_command(args[0]):
                raise click.UsageError(f"No such command {args[0]!r}. {advice}", ctx)
            args = ["run", *args] if _begins_a_run(args[0]) else args
        return super().parse_args(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:11}", summary) for name, (_, summary) in commands.items()])


def _begins_a_run(word: str) -> bool:
    if word.startswith("-"):
        return word not in ("-h", "--help", "--version")
    return "." in word or "/" in word or os.path.exists(word)


@click.group(
    cls=_Launch,
    commands=_Commands(_MODULES),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    subcommand_metavar="JOB.yaml | -- PROGRAM … | COMMAND …",
    invoke_without_command=True,
    epilog="ID is a job's id, the start of one, or its name. `launch COMMAND --help` has options and examples.",
)
@click.version_option(__version__, message="pyg-launch %(version)s")
@click.pass_context
def launch(ctx: click.Context) -> None:
    """Run PyTorch Geometric jobs in containers, on a GPU machine that you share.

    \b
    Examples:
      launch -- python train.py        check the host, wait for a GPU, run a command
      launch init                      write a starter project here
      launch job.yaml -- --lr 0.01     run a job file, with arguments for its command
      launch status                    who holds which GPU, and who waits
      launch results ID                a table of a sweep's metrics
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


def _open_closed_streams() -> None:
    """Open /dev/null for a closed stream. Otherwise the next file or socket would get the job's output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def _system_error(fault: OSError) -> LaunchError:
    message, hint = str(fault), "Check that there is room where the output goes; --verbose shows what failed."
    try:
        os.getcwd()
    except FileNotFoundError:
        message, hint = "the current folder has been removed", "Change to one that exists, with `cd`."
    return LaunchError(Exit.UNAVAILABLE, "system", message, hint)


def main() -> int:
    """Run the command, and return its exit code. This is the one place where errors become messages."""
    _open_closed_streams()
    verbose.set_up_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Names and bars, in a locale that lacks their characters.
    try:
        code = launch.main(prog_name="launch", standalone_mode=False)
        with suppress_and_log("write to stdout", BrokenPipeError):
            sys.stdout.flush()
        return int(code or 0)
    except (click.Abort, KeyboardInterrupt):
        return Exit.INTERRUPTED
    except click.ClickException as misuse:
        error = explain(misuse)
    except OSError as fault:
        logger.info("system error", exc_info=fault)
        error = _system_error(fault)
    except Exception as other:
        error = other if isinstance(other, LaunchError) else as_launch_error(other, verbose.log_file())
    # Read only now, since a command that has come from another machine brings its own.
    own_arguments = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    with suppress_and_log("print the error", OSError):
        show_error(error, "--json" in own_arguments)
    return error.exit_code
