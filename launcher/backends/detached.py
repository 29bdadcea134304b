"""Starts processes that outlive the command, each with a socket to the command as its stdin."""

import os
import socket
import subprocess
import threading
from collections.abc import Sequence

_RUNNER_VARIABLE = "RUNNER_TRACKING_ID"
"""After a job, GitHub's runner kills every process that started with this variable."""


class DetachedProcess:
    """A child in a session of its own. It inherits the descriptors in `keep`; its stderr is the link by default."""

    def __init__(self, command: Sequence[str], stderr: int | None = None, keep: Sequence[int] = ()) -> None:
        self.link, far_end = socket.socketpair()
        with far_end:
            self.process = subprocess.Popen(
                command,
                cwd="/",
                env={name: value for name, value in os.environ.items() if name != _RUNNER_VARIABLE},
                stdin=far_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=far_end.fileno() if stderr is None else stderr,
                pass_fds=keep,
                start_new_session=True,
            )

    def reap_when_it_ends(self) -> None:
        """Wait for it in a thread, so that a long-lived caller collects no zombies."""
        threading.Thread(target=self.process.wait, daemon=True).start()
