"""`launch exec`: joins our stdin, stdout and stderr to a further process in a job's container."""

import os
import signal
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import click

from launcher.api.handle import find
from launcher.api.sessions import start_process
from launcher.cli import options
from launcher.cli.output import print_json
from launcher.cli.screen import Screen
from launcher.errors import LaunchError, suppress_and_log
from launcher.runs.log import Stream

if TYPE_CHECKING:
    from launcher.runtime.interface import Process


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
    code = _relay(start_process(record, words, terminal), Screen(as_json, owner=False), terminal)
    if as_json:
        print_json({"id": record.id, "exit_code": code})
    return code


def _relay(process: "Process", screen: Screen, terminal: bool) -> int:
    """Pass bytes both ways until the process exits, and return its exit code. Nothing is logged."""
    with _raw_terminal(process) if terminal else nullcontext():
        threading.Thread(target=_send_input, args=[process], daemon=True).start()
        return process.follow(lambda stream, data: screen.show(Stream(stream), data))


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

    before = termios.tcgetattr(0)
    signal.signal(signal.SIGWINCH, resize)
    signal.signal(signal.SIGTERM, leave)
    try:
        tty.setraw(0, termios.TCSANOW)
        resize()
        yield
    finally:
        with suppress_and_log("restore the terminal", termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, before)
