"""The foreground of a job: its output on ours, our signals to it."""

import errno
import os
import select
import shutil
import signal
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from types import FrameType
from typing import Any

from launcher.api.handle import Handle
from launcher.cli import report
from launcher.cli.output import answer, is_terminal, printable, say, under_actions, warn
from launcher.errors import Exit, LaunchError
from launcher.history.log import Stream


def attend(begin: Callable[[], Handle], name: str, flags: Mapping[str, Any], extras: Mapping[str, str] = {}) -> int:
    """Start a job and, unless it is detached, stay with it. Returns the exit code."""
    as_json, junit = flags["as_json"], flags.get("junit")
    signals = _Signals()
    with report.refusal_to_ci(name, junit, as_json):
        handle = signals.handle = begin()
    if under_actions():
        from launcher.cli import actions

        if flags.get("detach"):
            actions.set_outputs(handle.record())
        else:
            actions.when_orphaned(lambda: handle.interrupt(signal.SIGQUIT))
    if flags.get("detach"):
        record = handle.record()
        for warning in record.warnings:
            warn(warning)
        answer(record.to_json() | dict(extras)) if as_json else print(record.id)
        return 0
    said = show_log(handle, follow=True, as_json=as_json)
    return report.ended([handle.record()], junit, as_json, said=said)


def show_log(handle: Handle, follow: bool, as_json: bool, owner: bool = True) -> set[str]:
    """Returns the warnings that it showed.

    If its reader goes away, as in `| head`, the owner stays for the exit code; any other viewer leaves.
    """
    fence: Any = nullcontext()
    if under_actions():
        from launcher.cli.actions import fenced

        fence = fenced(as_json)
    screen = _Screen(as_json, leave_when_closed=not owner)
    with fence:
        try:
            for stream, data in handle.logs(follow):
                screen.show(stream, data)
        finally:
            screen.clear_progress()
            screen.end_line()
    if screen.write_error:
        message = f"the job's output could not be written: {screen.write_error.strerror}"
        raise LaunchError(
            Exit.UNAVAILABLE, "output", message, f"`launch logs {handle.id}` has it, and `show` its result."
        )
    return screen.said


class _Signals:
    """Before there is a job, a signal ends this process. After that it is the job's."""

    def __init__(self) -> None:
        self.handle: Handle | None = None
        self._interrupted = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.handle is None:
            raise LaunchError(128 + number, "cancelled", "cancelled before the job was accepted")
        # GitHub's runner follows its SIGINT with a SIGTERM, and has no more patience after that.
        self.handle.interrupt(signal.SIGQUIT if self._interrupted else signal.Signals(number))
        if not self._interrupted and number == signal.SIGINT and is_terminal():
            with suppress(OSError):
                os.write(2, b"\nlaunch: stopping the job; Ctrl-C again kills it at once\n")
        self._interrupted = True


class _Screen:
    def __init__(self, as_json: bool, leave_when_closed: bool) -> None:
        self.said: set[str] = set()
        self.write_error: OSError | None = None
        self._stdout = 2 if as_json else 1
        self._leave_when_closed = leave_when_closed
        self._terminal = is_terminal()
        self._progress_shown = False
        self._mid_line = False

    def show(self, stream: Stream, data: bytes) -> None:
        self.clear_progress()
        if stream <= Stream.STDERR:
            target = self._stdout if stream is Stream.STDOUT else 2
            self._write(target, data)
            if data and (target == 2 or (self._terminal and os.isatty(1))):
                self._mid_line = not data.endswith(b"\n")
        elif stream is not Stream.PROGRESS:
            self.end_line()
            text = data.decode(errors="replace")
            if stream is Stream.WARNING:
                self.said.add(text)
                warn(text)
            else:
                say(text)
        elif self._terminal:
            line = printable(f"launch: {data.decode(errors='replace')}")
            self._write(2, line[: shutil.get_terminal_size().columns - 1].encode())
            self._progress_shown = True

    def clear_progress(self) -> None:
        if self._progress_shown:
            self._write(2, b"\r\x1b[K")
            self._progress_shown = False

    def end_line(self) -> None:
        if self._mid_line:
            self._write(2, b"\n")
            self._mid_line = False

    def _write(self, target: int, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(target, data) :]
            except BlockingIOError:
                select.select([], [target], [])
            except OSError as error:
                if target == 1 and error.errno not in (errno.EPIPE, errno.EIO):
                    self.write_error = error
                elif self._leave_when_closed:
                    raise SystemExit(0) from None
                return
