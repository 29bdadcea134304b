"""The `launch` command. Each subcommand imports what it needs only when it runs."""

import io
import os
import sys
from itertools import takewhile

import click

from launcher import __version__
from launcher.cli import admin, clean, files, host, jobs, options, results, run, steering, verbose
from launcher.cli.errors import show_error
from launcher.cli.misuse import advice_for_command, explain
from launcher.errors import Exit, LaunchError, as_launch_error, logger, suppress_and_log

_SECTIONS = {
    "Set up": (host.doctor, host.check, files.init, files.validate, files.schema, files.completion),
    "Run a job": (run.run, run.rerun, run.shell, run.notebook),
    "See how jobs are doing": (host.status, jobs.logs, jobs.exec_, jobs.wait),
    "Stop or change jobs": (
        jobs.cancel,
        steering.hold,
        steering.release,
        steering.update,
        steering.suspend,
        steering.resume,
        jobs.recover,
    ),
    "Work with past jobs": (results.results, results.curves, jobs.history, jobs.show, clean.clean),
    "Administer the host": (admin.drain, admin.undrain, admin.usage),
}
_FOR_ANY_COMMAND = ("--json", "--verbose", "-v")


class _Launch(click.Group):
    """The group of commands. It lets `run` be left out, and lists the commands by section."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        leading = list(takewhile(_FOR_ANY_COMMAND.__contains__, args))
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
                formatter.write_dl([(f"{each.name:10}", each.get_short_help_str(66)) for each in commands])


def _begins_a_run(word: str) -> bool:
    if word.startswith("-"):
        return word not in ("-h", "--help", "--version")
    return "." in word or "/" in word or os.path.exists(word)


@click.group(
    cls=_Launch,
    commands=[options.verbose(command) for commands in _SECTIONS.values() for command in commands],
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
    own_arguments = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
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
    with suppress_and_log("print the error", OSError):
        show_error(error, "--json" in own_arguments)
    return error.exit_code
