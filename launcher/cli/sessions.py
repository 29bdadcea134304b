"""Commands for interactive work: `shell`, `notebook` and `exec`."""

import os
import signal
import termios
import threading
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import click

from launcher.api import sessions
from launcher.api.finding import find
from launcher.api.handle import Handle
from launcher.api.submit import host_for_job, submit_to_backend
from launcher.chosen_host import is_elsewhere
from launcher.cli import options
from launcher.cli.output import print_json, say
from launcher.cli.screen import Screen
from launcher.cli.viewer import restoring_terminal, submit_and_follow, submit_options
from launcher.errors import LaunchError, suppress_and_log
from launcher.job import Job
from launcher.job.command import as_shell_line
from launcher.job.load import load
from launcher.plan.ports import tunnel
from launcher.runs.log import Stream

if TYPE_CHECKING:
    from launcher.runtime.docker.process import Process


@click.command()
@click.argument("file", metavar="[JOB.yaml | RUN]", required=False, type=click.Path(readable=False))
@options.changing_keys
@options.idle
@options.placing
def shell(file: str | None, idle: float | None, **flags: Any) -> int:
    """Open a shell in the job's container, with its GPUs reserved.

    With the id or name of a past RUN, it has that run's image, code and variables, and copies of its files.

    \b
    Examples:
      launch shell job.yaml
      launch shell --gpu-memory 4GiB --idle 1h
      launch shell 3f2a9c1e-4 --gpus 0
    """
    if not os.isatty(0):
        raise click.UsageError("launch shell needs a terminal; to run a command, type launch -- COMMAND")
    chosen, terminal, flags = submit_options(flags), os.dup(0), flags | {"interactive": True}
    if file is None or os.path.isfile(file) or "/" in file or file.endswith((".yaml", ".yml")):
        job = _session_job(file, "shell", flags)
        if is_elsewhere():
            return options.run_on(host_for_job(job, chosen), job)
        return submit_and_follow(
            lambda: submit_to_backend(sessions.shell_submission(job, terminal, idle, chosen)), job.name, flags
        )
    from launcher.api.past_runs import shell_in  # Other shells do not need it.

    run = find(file).record()
    if run.host:
        return options.run_on(run.host, run.job, is_recorded=True, with_project=False)

    def begin() -> Handle:
        handle = shell_in(run, options.overrides_from(flags), terminal, idle, chosen)
        command = as_shell_line(run.job.command, run.job.args, run.parameters | {"job.id": run.id})
        say(f"{run.name} ({run.id}) ran: {command}")
        return handle

    return submit_and_follow(begin, run.name, flags)


@click.command()
@options.optional_file
@options.changing_keys
@click.option("--port", type=click.IntRange(1, 65535), help="The port on 127.0.0.1. Default: a free one.")
@options.idle
@options.detach
@options.placing
def notebook(file: str | None, port: int | None, idle: float | None, **flags: Any) -> int:
    """Serve JupyterLab from the job's container and GPUs.

    \b
    Examples:
      launch notebook job.yaml --port 8888
      launch notebook --gpu-memory 4GiB --idle 2h --detach
    """
    if flags["detach"] and is_elsewhere():
        raise click.UsageError("the tunnel to a notebook lasts as long as this command; drop --detach")
    job, chosen = _session_job(file, "notebook", flags), submit_options(flags)
    extras: dict[str, str] = {}

    def announce(server: sessions.Notebook, once_up: bool) -> None:
        while once_up and not server.answers():
            time.sleep(0.25)
        hint = "" if server.handle.host else f"\n  from another machine, first: {tunnel([server.port])}"
        say(f"the notebook is at {server.url}{hint}")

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
    """Without a file, it is a job of defaults. The session replaces its command."""
    return options.staged_job() or load(file or {"command": kind}, options.overrides_from(flags))


@click.command("exec", cls=options.TakesWords, usages=["ID [OPTIONS] [-- COMMAND…]"])
@options.job_id
def exec_(name: str, words: list[str], as_json: bool) -> int:
    """Run a command, or a shell, in a job that runs.

    It shares the job's GPUs and their memory, and ends with the job. Its exit code is this command's.

    \b
    Examples:
      launch exec sage
      launch exec sage -- nvidia-smi
    """
    record, terminal = find(name).record(), os.isatty(0) and os.isatty(1) and not as_json
    if record.host:
        return options.run_on(record.host)
    process, screen = sessions.start_process(record, words, terminal), Screen(as_json, owner=False)
    with _raw_terminal(process) if terminal else nullcontext():
        threading.Thread(target=_send_input, args=[process], daemon=True).start()
        code = process.follow(lambda stream, data: screen.show(Stream(stream), data))
    if as_json:
        print_json({"id": record.id, "exit_code": code})
    return code


def _send_input(process: "Process") -> None:
    with suppress_and_log("pass on stdin", LaunchError, OSError):
        # Reading the terminal from the background would stop this whole process.
        while not (os.isatty(0) and _is_in_background()) and (data := os.read(0, 65536)):
            process.write(data)
    with suppress_and_log("end the process's stdin", LaunchError):
        process.write(b"")


def _is_in_background() -> bool:
    with suppress_and_log("see who has the terminal", OSError):
        return os.tcgetpgrp(0) != os.getpgrp()
    return False


@contextmanager
def _raw_terminal(process: "Process") -> Iterator[None]:
    def resize(*_: object) -> None:
        with suppress_and_log("resize the terminal", LaunchError, OSError):
            process.resize(*os.get_terminal_size(0))

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    signal.signal(signal.SIGWINCH, resize)
    signal.signal(signal.SIGTERM, leave)
    with restoring_terminal():
        tty.setraw(0, termios.TCSANOW)
        resize()
        yield
