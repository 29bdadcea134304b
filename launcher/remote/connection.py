"""One `launch serve` on a host, which answers one call at a time."""

import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from launcher import __version__
from launcher.errors import Exit, LaunchError, TransientError, suppress_and_log
from launcher.remote import frames, ssh
from launcher.timing import notices

LISTING_TIMEOUT_S = 2.5

_NOT_FOUND = 127
_NEEDS_THE_USER = re.compile(r"Permission denied|Host key verification failed|Too many authentication failures")
_JUMP_FAILED = re.compile(r"exchange_identification|closed by UNKNOWN")
"""All that ssh says when a jump host has refused it, also for want of a password."""
_LONGEST_PAUSE_S = 5.0


class UnreachableError(TransientError):
    """The way to a host is down. Its jobs go on."""


class Connection:
    """It raises unless the host answers with a release that fits.

    In a listing, ssh asks nothing of the user and has little time. A slow login goes on, and serves the next command.
    """

    def __init__(self, host: str, is_listing: bool = False) -> None:
        self._host = host
        self._is_listing = is_listing
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = ssh.start(host, "serve", has_terminal=False, may_ask=not is_listing, **pipes)
        assert self._process.stdin
        assert self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        try:
            # The first mark is the shell's, and the second the launcher's.
            if not all(
                ssh.skip_to_mark(self._output, each) for each in (LISTING_TIMEOUT_S if is_listing else None, None)
            ):
                raise self._why_it_ended()
        except TimeoutError:
            self._input.close()
            raise _unreachable(host, f"no answer within {LISTING_TIMEOUT_S:g}s") from None
        except BaseException:
            self.close()
            raise
        self.hello: dict[str, str] = self._read()
        if self.hello["version"].split(".")[:2] != __version__.split(".")[:2]:
            self.close()
            raise _unfit(host, f"has pyg-launch {self.hello['version']}")

    def call(self, name: str, arguments: dict[str, Any]) -> Iterator[Any]:
        """Yield what the function yields there, or what it returns. Raise what it raises."""
        try:
            frames.write(self._input, {"call": name, "arguments": arguments})
        except OSError:
            raise self._why_it_ended() from None
        while "done" not in (message := self._read()):
            if "notice" in message:
                notices.warning("%s", message["notice"])
            elif "error" in message:
                raise LaunchError(*message["error"])
            else:
                yield message["value"]

    def close(self) -> None:
        """End the session. A call that is under way on the host runs to its end."""
        self._process.terminate()
        for stream in (self._input, self._output, self._errors):
            with suppress_and_log("close a stream of ssh", OSError):
                stream.close()
        self._process.wait()

    def _read(self) -> Any:
        try:
            return frames.read(self._output)
        except EOFError:
            raise self._why_it_ended() from None

    def _why_it_ended(self) -> LaunchError:
        code, host = self._process.wait(), self._host
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        said = "; ".join(line.strip() for line in lines[-2:]) or "the connection was closed"
        is_starting = not hasattr(self, "hello")
        if _NEEDS_THE_USER.search(said) or (self._is_listing and is_starting and _JUMP_FAILED.search(said)):
            return LaunchError(Exit.UNAVAILABLE, "login", f"cannot log in to {host}: {said}", f"Try `ssh {host}`.")
        if code == _NOT_FOUND:
            hint = f"Install pyg-launch {__version__} there with pipx, or link its `launch` into ~/.local/bin."
            return LaunchError(Exit.UNAVAILABLE, "no_launcher", f"{host} has no `launch` that ssh can find", hint)
        if 0 <= code < 128 and is_starting:
            return _unfit(host, f"has a `launch` that is older, or does not start ({said})")
        return _unreachable(host, said)


class Retry:
    """Spaces the tries to reach a host whose link has broken."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._failing_since: float | None = None
        self._has_said_so = False

    def wait(self, error: UnreachableError) -> None:
        """Return when the next try is due, or raise the error if the time is up. The first is due at once."""
        if self._failing_since is None:
            self._failing_since = time.monotonic()
            return
        if (lasted := time.monotonic() - self._failing_since) >= self._seconds:
            raise error
        if not self._has_said_so:
            self._has_said_so = True
            notices.warning("%s\n  Its jobs go on. Trying again.", error.message)
        time.sleep(min(0.2 + lasted / 2, _LONGEST_PAUSE_S))

    def reset(self) -> bool:
        """Note that the host answers, and tell whether it had not."""
        was_failing, self._failing_since, self._has_said_so = self._failing_since is not None, None, False
        return was_failing


def _unreachable(host: str, why: str) -> UnreachableError:
    hint = f"Its jobs go on. `launch doctor --host {host}` checks the way there."
    return UnreachableError(Exit.UNAVAILABLE, "unreachable", f"cannot reach {host}: {why}", hint)


def _unfit(host: str, what: str) -> LaunchError:
    hint = f"Install the same release on both machines; this one has {__version__}."
    return LaunchError(Exit.UNAVAILABLE, "other_release", f"{host} {what}", hint)
