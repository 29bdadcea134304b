"""Processes that outlive the command that starts them, each with a socket to it as its stdin."""

import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

RUNNERS_MARK = "RUNNER_TRACKING_ID"
"""After a job, GitHub's runner kills every process that started with this variable."""


@dataclass(frozen=True)
class Child:
    pid: int
    link: socket.socket
    wait: Callable[[], object]

    def abandon(self, number: signal.Signals = signal.SIGTERM) -> None:
        """Only before `reap_when_it_ends`, after which the PID may be another's."""
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)
        self.link.close()

    def reap_when_it_ends(self) -> None:
        def reap() -> None:
            with suppress(ChildProcessError):
                self.wait()

        threading.Thread(target=reap, daemon=True).start()


def execute(
    command: Sequence[str], stderr: int | None = None, env: Mapping[str, str] = {}, keep: Sequence[int] = ()
) -> Child:
    """`env` adds to ours, and `keep` holds descriptors to pass on. By default, stderr is the link too."""
    link, far_end = socket.socketpair()
    with far_end:
        process = subprocess.Popen(
            command,
            cwd="/",
            env={name: value for name, value in os.environ.items() if name != RUNNERS_MARK} | dict(env),
            stdin=far_end.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=far_end.fileno() if stderr is None else stderr,
            pass_fds=keep,
            start_new_session=True,
        )
    return Child(process.pid, link, process.wait)
