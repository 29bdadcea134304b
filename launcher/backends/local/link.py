"""The socket between a command and the supervisor that it has started.

The command sends the task as a line of JSON. The supervisor sends any number of notices and then one answer, each
as a marked line of JSON. After that it sends a byte whenever the job's log grows. Each side learns from the end of
the socket that the other is gone.
"""

import json
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from launcher.errors import Exit, LaunchError, TransientError, logger, suppress_and_log
from launcher.runs.submission import Submission
from launcher.settings import Settings
from launcher.timing import notice_if_slow, notices

_MARK = b"pyg-launch: "
"""Sets our lines apart from whatever Python writes to stderr, which at first is the same socket."""
_NOTICE_AFTER_S = 10.0
_SILENCE_TIMEOUT_S = 600.0


class Takeover(Struct, frozen=True):
    """A job whose supervisor is gone."""

    id: str
    settings: Settings
    release_held: bool = False
    tied: bool = False
    """It is the job's own viewer that asks, so a tied job is tied to it again."""


class Task(Struct, frozen=True):
    """What a supervisor is started for: a new job, or one to take over."""

    submission: Submission | None = None
    takeover: Takeover | None = None
    secrets: dict[str, str] = {}


def send_task(link: socket.socket, task: Task) -> None:
    """Give a supervisor its task. Return once it has accepted, or raise its refusal."""
    stderr = b""
    link.settimeout(_SILENCE_TIMEOUT_S)
    with (
        notice_if_slow("the job's supervisor", _NOTICE_AFTER_S) as own_notice,
        suppress_and_log("talk to the supervisor", OSError),
        link.makefile("rb", buffering=0) as lines,
    ):
        with suppress_and_log("send the supervisor its task", ConnectionError):
            link.sendall(json.dumps(msgspec.to_builtins(task)).encode() + b"\n")
        for line in lines:
            if not line.startswith(_MARK):
                stderr += line
                continue
            own_notice.cancel()  # The supervisor says better what it waits for.
            if _is_acceptance(json.loads(line.removeprefix(_MARK))):
                link.settimeout(None)
                return
    hint = stderr.decode(errors="replace").strip() or "It was killed or frozen; try again."
    raise TransientError(Exit.NO_RESULT, "lost", "the job's supervisor ended before it answered", hint)


def _is_acceptance(message: dict[str, Any]) -> bool:
    if "notice" in message:
        notices.warning("%s", message["notice"])
        return False
    for line in message.get("log", ()):
        logger.debug("supervisor: %s", line)
    if "error" in message:
        raise (TransientError if message["transient"] else LaunchError)(*message["error"])
    return True


class CommandLink:
    """The supervisor's end of the socket. No method but `read_task` blocks."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self.has_answered = False
        self._is_open = True

    def read_task(self) -> Task | None:
        """Wait for the task. Return None if the command has gone without giving one."""
        with suppress_and_log("read the task", OSError), self._link.makefile("rb") as lines:
            if (line := lines.readline()).endswith(b"\n"):
                return msgspec.convert(json.loads(line), Task)
        return None

    def notice(self, text: str) -> None:
        """Have the command show a message while it waits for the answer."""
        self._send({"notice": text})

    def accept(self) -> None:
        """Answer that the task is taken on, unless there has been an answer already."""
        self._send({})
        self.has_answered = True

    def refuse(self, error: LaunchError, log: Sequence[str]) -> None:
        """Answer with an error, and with the lines that have been logged."""
        self._send({"error": error.args, "transient": isinstance(error, TransientError), "log": log[-100:]})
        self.has_answered = True

    def announce_output(self) -> None:
        """Tell the viewer that the log has grown."""
        if self.has_answered and self._is_open:
            try:
                self._link.send(b"!", socket.MSG_DONTWAIT)
            except OSError as error:  # A full socket wakes the viewer all the same, and a closed one has none.
                self._is_open = isinstance(error, BlockingIOError)

    def on_close(self, callback: Callable[[], None]) -> None:
        """Call back from a thread when the command's end closes."""

        def wait() -> None:
            with suppress_and_log("read from the viewer", OSError):
                self._link.recv(1)
            callback()

        threading.Thread(target=wait, daemon=True).start()

    def release_viewer(self) -> None:
        """Let the viewer end before we do."""
        with suppress_and_log("close the link to the viewer", OSError):
            self._link.shutdown(socket.SHUT_WR)

    def _send(self, message: dict[str, Any]) -> None:
        if not self.has_answered:
            with suppress_and_log("answer the command", OSError):
                self._link.sendall(b"\n" + _MARK + json.dumps(message).encode() + b"\n", socket.MSG_DONTWAIT)
