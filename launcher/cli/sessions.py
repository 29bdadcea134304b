"""Commands for interactive work: `shell` and `notebook`."""

import os
import termios
import threading
import time
from typing import Any

import click

from launcher.api import sessions
from launcher.api.handle import Handle
from launcher.cli import options
from launcher.cli.output import say
from launcher.cli.viewer import submit_and_follow, submit_options
from launcher.errors import suppress_and_log
from launcher.job import Job
from launcher.job.load import for_session, load
from launcher.plan.ports import tunnel


@click.command()
@options.optional_file
@options.changing_keys
@options.idle
@options.placing
def shell(file: str | None, idle: float | None, **flags: Any) -> int:
    """Open a shell in the job's container, with its GPUs reserved.

    \b
    Examples:
      launch shell job.yaml
      launch shell --gpu-memory 4GiB --idle 1h
    """
    if not os.isatty(0):
        raise click.UsageError("launch shell needs a terminal; to run a command, type launch -- COMMAND")
    job, chosen = _session_job(file, "shell", flags), submit_options(flags)
    terminal, before = os.dup(0), termios.tcgetattr(0)
    try:
        return submit_and_follow(lambda: sessions.shell(job, terminal, idle, chosen), job.name, flags)
    finally:
        # The supervisor puts it back too, unless it is killed.
        with suppress_and_log("restore the terminal", termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, before)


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
    job, chosen = _session_job(file, "notebook", flags), submit_options(flags)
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
    overrides = options.overrides_from(flags)
    return load(file, overrides) if file else for_session(kind, overrides)
