"""A job's log on our own stdout and stderr."""

import errno
import os
import select
import shutil
import time
from contextlib import nullcontext
from typing import Any

from launcher.api.handle import Handle
from launcher.cli.output import is_terminal, printable, say, under_actions, warn
from launcher.cli.verbose import showing
from launcher.errors import Exit, LaunchError, logger
from launcher.runs.log import Stream


class Screen:
    """Writes a log's frames to stdout and stderr.

    If the reader goes away, as in `| head`, the job's `owner` stays for the exit code, and any other viewer leaves.
    With `shares_terminal`, the job writes to the terminal itself, and keeps that in raw mode.
    """

    def __init__(self, as_json: bool, owner: bool, shares_terminal: bool = False) -> None:
        self.as_json = as_json
        self.said: set[str] = set()
        """The warnings that it has shown."""
        self.write_error: OSError | None = None
        self._stdout = 2 if as_json else 1
        self._owner = owner
        self._shares_terminal = shares_terminal
        self._writing: tuple[int, float] | None = None
        self._terminal = is_terminal()
        self._progress_shown = False
        self._mid_line = False

    def show(self, stream: Stream, data: bytes) -> None:
        """Write one frame."""
        self.clear_progress()
        if stream is Stream.STDOUT and self._shares_terminal:
            return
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
            if self._shares_terminal and self._terminal:
                self._write(2, b"\r")
        elif self._terminal:
            line = printable(f"launch: {data.decode(errors='replace')}")
            self._write(2, line[: shutil.get_terminal_size().columns - 1].encode())
            self._progress_shown = True

    def clear_progress(self) -> None:
        """Erase the progress line, if one is shown."""
        if self._progress_shown:
            self._write(2, b"\r\x1b[K")
            self._progress_shown = False

    def end_line(self) -> None:
        """End a line that the job has left open."""
        if self._mid_line:
            self._write(2, b"\n")
            self._mid_line = False

    def give_up_if_stuck(self, seconds: float) -> None:
        """From a signal handler: send a write that has been blocked for so long, and all later ones, to /dev/null."""
        if self._writing and time.monotonic() > self._writing[1] + seconds:
            stuck = [each for each in (1, 2) if os.path.sameopenfile(each, self._writing[0])]
            with open(os.devnull, "wb") as nowhere:
                for each in stuck:
                    os.dup2(nowhere.fileno(), each)

    def _write(self, target: int, data: bytes) -> None:
        while data:
            self._writing = target, time.monotonic()
            try:
                data = data[os.write(target, data) :]
            except BlockingIOError:
                select.select([], [target], [])
            except OSError as error:
                logger.info("cannot write the job's output to descriptor %d: %s", target, error)
                if target == 1 and error.errno not in (errno.EPIPE, errno.EIO):
                    self.write_error = error
                elif not self._owner:
                    raise SystemExit(0) from None
                break
        self._writing = None


def show_log(handle: Handle, screen: Screen, follow: bool, tail: int | None = None) -> None:
    """Show a job's log; with `follow`, until the job ends."""
    fence: Any = nullcontext()
    if under_actions():
        from launcher.cli.github_actions import fenced

        fence = fenced(screen.as_json)
    with fence, showing(handle.debug_log):
        try:
            for stream, data in handle.logs(follow, tail):
                screen.show(stream, data)
        finally:
            screen.clear_progress()
            screen.end_line()
    if screen.write_error:
        message = f"the job's output could not be written: {screen.write_error.strerror}"
        raise LaunchError(
            Exit.UNAVAILABLE, "output", message, f"`launch logs {handle.id}` has it, and `show` its result."
        )
