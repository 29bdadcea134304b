"""Commands that start something."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

import click

from launcher.cli import options
from launcher.cli.output import print_json, say, warn
from launcher.errors import suppress_and_log

if TYPE_CHECKING:
    from launcher.api.submit import Options
    from launcher.job import Job
    from launcher.runs.submission import Preview


class _TakesArguments(click.Command):
    """Only what follows `--` goes to the job, so that a stray word is an error and not an argument."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["job arguments"] = args[end + 1 :]
        try:
            return super().parse_args(ctx, args[:end])
        except click.UsageError as error:
            if not isinstance(error, click.NoSuchOption) and "extra argument" not in error.message:
                raise
            advice = "Keys change with --set KEY=VALUE, and the job's own arguments go after --."
            raise click.UsageError(f"{error.format_message()}\n  {advice}", ctx) from None

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["JOB.yaml", "[OPTIONS]", "[-- ARGS…]"]


@click.command(cls=_TakesArguments)
@click.argument("file", metavar="JOB.yaml", type=click.Path(readable=False))
@options.overrides
@click.option("--dry-run", is_flag=True, help="Print the request that a run would submit, and start nothing.")
@options.submitting
@click.pass_context
def run(ctx: click.Context, /, file: str, overrides: tuple[str, ...], dry_run: bool, **flags: Any) -> int:
    """Run a job file; `launch JOB.yaml` is short for this.

    ARGS are appended to the job's command exactly as typed. The job's output and exit code are this
    command's. Ctrl-C stops the job; if the terminal is lost, it goes on, and `launch logs -f` finds it.
    """
    from launcher.api import submit
    from launcher.cli import report
    from launcher.cli.viewer import submit_and_follow
    from launcher.job.load import load

    with report.refusal_to_ci(os.path.splitext(os.path.basename(file))[0], flags["junit"], flags["as_json"]):
        job = load(file, overrides, ctx.meta["job arguments"])
    chosen = _options(flags)
    if dry_run:
        return _show_preview(submit.dry_run(job, **chosen), flags["as_json"])
    return submit_and_follow(lambda: submit.submit(job, **chosen), job.name, flags)


@click.command()
@options.job_id
@click.option("--resume", is_flag=True, help="Keep the output folder, and any checkpoint in it.")
@click.option("--failed", is_flag=True, help="Of a sweep, only the runs that did not succeed.")
@options.submitting
def rerun(name: str, resume: bool, failed: bool, **flags: Any) -> int:
    """Run a recorded job again, with the code as it is now.

    The job file is not read again. To go on with changed keys, run it with --output and the old folder.
    """
    from launcher.api import submit
    from launcher.api.handle import find
    from launcher.cli.viewer import submit_and_follow

    record, chosen = find(name).record(), _options(flags)
    return submit_and_follow(lambda: submit.rerun(record, resume=resume, failed=failed, **chosen), record.name, flags)


_optional_file = click.argument("file", metavar="[JOB.yaml]", required=False, type=click.Path(readable=False))


@click.command()
@_optional_file
@options.overrides
@options.idle
@options.placing
@options.as_json
def shell(file: str | None, overrides: tuple[str, ...], idle: float | None, **flags: Any) -> int:
    """Open a shell in the job's container, with its GPUs reserved."""
    import termios

    from launcher.api import sessions
    from launcher.cli.viewer import submit_and_follow

    if not os.isatty(0):
        raise click.UsageError("launch shell needs a terminal; to run a command, put it in a job file")
    job, chosen = _session_job(file, "shell", overrides), _options(flags)
    terminal, before = os.dup(0), termios.tcgetattr(0)
    try:
        return submit_and_follow(lambda: sessions.shell(job, terminal, idle, chosen), job.name, flags)
    finally:
        with suppress_and_log(
            "restore the terminal", termios.error
        ):  # The supervisor puts it back too, unless it is killed.
            termios.tcsetattr(0, termios.TCSADRAIN, before)


@click.command()
@_optional_file
@options.overrides
@click.option("--port", type=click.IntRange(1, 65535), help="The port on 127.0.0.1. Default: a free one.")
@options.idle
@options.detach
@options.placing
@options.as_json
def notebook(file: str | None, overrides: tuple[str, ...], port: int | None, idle: float | None, **flags: Any) -> int:
    """Serve JupyterLab from the job's container and GPUs."""
    import threading
    import time

    from launcher.api import sessions
    from launcher.api.handle import Handle
    from launcher.cli.viewer import submit_and_follow
    from launcher.host.users import caller

    job, chosen = _session_job(file, "notebook", overrides), _options(flags)
    extras: dict[str, str] = {}

    def announce(server: sessions.Notebook, once_up: bool) -> None:
        while once_up and not server.answers():
            time.sleep(0.25)
        tunnel = f"ssh -N -L {server.port}:127.0.0.1:{server.port} {caller()}@{os.uname().nodename}"
        say(f"the notebook is at {server.url}\n  from another machine, first: {tunnel}")

    def begin() -> Handle:
        server = sessions.notebook(job, port, idle, chosen)
        extras["url"] = server.url
        if flags["detach"]:
            announce(server, once_up=False)
        else:
            threading.Thread(target=announce, args=[server, True], daemon=True).start()
        return server.handle

    return submit_and_follow(begin, job.name, flags, extras)


def _session_job(file: str | None, name: str, overrides: tuple[str, ...]) -> Job:
    from launcher.job.load import load, without_file

    return load(file, overrides) if file else without_file(name, overrides)


def _options(flags: dict[str, Any]) -> Options:
    from launcher.api.submit import under_ci

    if flags["no_wait"] and flags["wait"] is not None:
        raise click.UsageError("give --wait or --no-wait, not both")
    if flags.get("detach") and flags.get("junit"):
        raise click.UsageError("a detached job has no result yet; use `launch wait ID --junit FILE`")
    return {
        "wait": 0 if flags["no_wait"] else flags["wait"],
        "after": flags.get("after", ()),
        "output": flags["output"],
        "require_gpu": flags["require_gpu"],
        "skip_compat": flags["skip_compat"],
        "on": flags.get("on"),
        "tied": under_ci() and not flags.get("detach"),
    }


def _show_preview(preview: Preview, as_json: bool) -> int:
    import shlex

    import msgspec

    for warning in preview.warnings:
        warn(warning)
    if as_json:
        print_json({key: value for key, value in msgspec.to_builtins(preview).items() if value is not None})
        return 0
    for number, gpu in enumerate(preview.gpus):
        say(f"cuda:{number} = GPU {gpu.index} ({gpu.name})")
    text = preview.script
    if preview.docker:
        end = len(preview.docker) - len(preview.command) - 1
        lines = [preview.docker[:4], *([flag] for flag in preview.docker[4:end]), preview.docker[end:]]
        text = " \\\n  ".join(map(shlex.join, lines)) + "\n"
    sys.stdout.buffer.write(os.fsencode(text or ""))
    return 0
