"""Commands that start something."""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from launcher.cli import options
from launcher.cli.output import print_json, say, warn
from launcher.errors import suppress_and_log

if TYPE_CHECKING:
    from launcher.api.submit import Options
    from launcher.job import Job
    from launcher.runs.submission import Preview


_optional_file = click.argument("file", metavar="[JOB.yaml]", required=False, type=click.Path(readable=False))


@click.command(
    cls=options.TakesWords,
    usages=["JOB.yaml [OPTIONS] [-- ARGS…]", "SCRIPT.sh [OPTIONS] [-- ARGS…]", "[OPTIONS] -- COMMAND…"],
)
@_optional_file
@options.changing_keys
@click.option("--dry-run", is_flag=True, help="Print the request that a run would submit, and start nothing.")
@options.submitting
def run(file: str | None, words: list[str], dry_run: bool, **flags: Any) -> int:
    """Run a job file, a shell script or a command. The word `run` may be left out.

    ARGS are appended to the job's command exactly as typed. The job's output and exit code are this
    command's. Ctrl-C stops the job; if the terminal is lost, it goes on, and `launch logs -f` finds it.

    \b
    Examples:
      launch job.yaml -- --lr 0.01
      launch job.yaml --set timeout=2h --detach
      launch --gpu-memory 10GiB -- python train.py --lr 0.01
    """
    from launcher.api import submit
    from launcher.cli import report
    from launcher.cli.viewer import submit_and_follow
    from launcher.job.load import from_command_line, from_file_or_script

    overrides = options.overrides_from(flags)
    if file is None:
        options.check_command(words, flags, "give a job file, or a command after --, like launch -- python train.py")
    with report.refusal_to_ci(os.path.splitext(os.path.basename(file or "job"))[0], flags["junit"], flags["as_json"]):
        job = from_command_line(words, overrides) if file is None else from_file_or_script(file, overrides, words)
    chosen = _options(flags)
    if dry_run:
        return _show_preview(submit.dry_run(job, **chosen), flags["as_json"])
    return submit_and_follow(lambda: submit.submit(job, **chosen), job.name, flags)


@click.command()
@options.job_id
@click.option("--resume", is_flag=True, help="Keep the output folder, and any checkpoint in it.")
@click.option("--failed", is_flag=True, help="Of a sweep, only the runs that did not succeed.")
@click.option("--same-code", is_flag=True, help="Run the code as it was submitted, and not as it is now.")
@options.choosing_the_best
@options.changing_keys
@options.submitting
def rerun(name: str, resume: bool, failed: bool, same_code: bool, **flags: Any) -> int:
    """Run a recorded job again. Its file is not read again.

    \b
    Examples:
      launch rerun sage --resume
      launch rerun sage --failed --set gpus.memory=20GiB
      launch rerun tune --best-per model --set 'sweep.seed={from: 0, to: 9}'
    """
    from launcher.api.handle import find
    from launcher.api.rerun import rerun
    from launcher.cli.viewer import submit_and_follow

    record, chosen, overrides = find(name).record(), _options(flags), options.overrides_from(flags)
    best: dict[str, Any] = {name: flags[name] for name in ("max", "min", "best")} | {
        "best_per": options.split_names(flags["best_per"])
    }
    begin = partial(
        rerun, record, **best, resume=resume, failed=failed, overrides=overrides, same_code=same_code, **chosen
    )
    return submit_and_follow(begin, record.name, flags)


@click.command()
@_optional_file
@options.changing_keys
@options.idle
@options.placing
@options.as_json
def shell(file: str | None, idle: float | None, **flags: Any) -> int:
    """Open a shell in the job's container, with its GPUs reserved.

    \b
    Examples:
      launch shell job.yaml
      launch shell --gpu-memory 4GiB --idle 1h
    """
    import termios

    from launcher.api import sessions
    from launcher.cli.viewer import submit_and_follow

    if not os.isatty(0):
        raise click.UsageError("launch shell needs a terminal; to run a command, type launch -- COMMAND")
    job, chosen = _session_job(file, "shell", flags), _options(flags)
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
@options.changing_keys
@click.option("--port", type=click.IntRange(1, 65535), help="The port on 127.0.0.1. Default: a free one.")
@options.idle
@options.detach
@options.placing
@options.as_json
def notebook(file: str | None, port: int | None, idle: float | None, **flags: Any) -> int:
    """Serve JupyterLab from the job's container and GPUs.

    \b
    Examples:
      launch notebook job.yaml --port 8888
      launch notebook --gpu-memory 4GiB --idle 2h --detach
    """
    import threading
    import time

    from launcher.api import sessions
    from launcher.api.handle import Handle
    from launcher.cli.viewer import submit_and_follow
    from launcher.plan.ports import tunnel

    job, chosen = _session_job(file, "notebook", flags), _options(flags)
    extras: dict[str, str] = {}

    def announce(server: sessions.Notebook, once_up: bool) -> None:
        while once_up and not server.answers():
            time.sleep(0.25)
        say(f"the notebook is at {server.url}\n  from another machine, first: {tunnel([server.port])}")

    def begin() -> Handle:
        server = sessions.notebook(job, port, idle, chosen)
        extras["url"] = server.url
        if flags["detach"]:
            announce(server, once_up=False)
        else:
            threading.Thread(target=announce, args=[server, True], daemon=True).start()
        return server.handle

    return submit_and_follow(begin, job.name, flags, extras)


def _session_job(file: str | None, kind: str, flags: dict[str, Any]) -> Job:
    from launcher.job.load import for_session, load

    overrides = options.overrides_from(flags)
    return load(file, overrides) if file else for_session(kind, overrides)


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
    sys.stdout.buffer.write((text or "").encode(errors="surrogateescape"))  # As the job gets it, whatever the locale.
    return 0
