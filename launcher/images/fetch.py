"""Pulls and builds images, and shows the progress in the job's log."""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from launcher.errors import Exit, LaunchError
from launcher.plan.run import CPU_IMAGE
from launcher.runs.log import LogWriter, Stream
from launcher.runtime.docker import Runtime
from launcher.runtime.errors import UNRECOGNISED, engine_error
from launcher.runtime.interface import BuildLine, BuildRequest, LocalImage
from launcher.units import format_size

_PROGRESS_EVERY_S = 0.25
_PLAIN_LINE_EVERY_S = 60.0
_BUILD_LINES_IN_ERROR = 24
_BUILD_LINES_FOR_HINT = 300


class _MissingBaseError(Exception):
    """A build takes from an image that the engine lacks. The argument is its name."""


def obtain(runtime: Runtime, name: str, log: LogWriter) -> LocalImage:
    """Pull an image that the engine lacks. Our own CPU image is built instead."""
    if name.removesuffix(":latest") != CPU_IMAGE:
        _pull(runtime, name, log)
        return _expect(runtime, name)
    log.say(f"building {CPU_IMAGE}; this happens once and takes a few minutes")
    package = Path(__file__).parents[1]
    folder = package / "cpu-image" if (package / "cpu-image").exists() else package.parent / "docker/cpu"
    request = BuildRequest((folder / "Dockerfile").read_bytes(), {file.name: file for file in folder.iterdir()})
    return build(runtime, CPU_IMAGE, request, log, lambda _: "It needs Docker Hub, PyPI and download.pytorch.org.")


def build(
    runtime: Runtime,
    name: str,
    request: BuildRequest,
    log: LogWriter,
    hint: Callable[[str], str],
    shown: str | tuple[str, ...] = "Step ",
) -> LocalImage:
    """Build an image. `hint` gets the output of a step that fails. Lines that start with `shown` stay on the screen."""
    last_lines: deque[str] = deque(maxlen=_BUILD_LINES_FOR_HINT)
    progress = _Progress(log)

    def take(line: BuildLine) -> None:
        if line.kind == "base":
            if not runtime.find_image(line.text):
                raise _MissingBaseError(line.text)
            return
        if line.kind != "progress":
            last_lines.append(_shortened(line.text, 120 if line.kind == "step" else 500))
        if line.kind != "progress" and line.text.startswith(shown):
            log.say(_shortened(line.text, 100))
        else:
            progress.show(line.text)

    while True:
        try:
            runtime.build(name, request, take)
            return _expect(runtime, name)
        except _MissingBaseError as missing:
            # BuildKit would keep it to itself, and ask its registry again at each launch.
            obtain(runtime, str(missing), log)
        except LaunchError as error:
            if error.kind != "build" or error.hint:
                raise
            message = "\n  ".join([error.message, *list(last_lines)[-_BUILD_LINES_IN_ERROR:]])
            raise LaunchError(error.exit_code, error.kind, message, hint("\n".join(last_lines))) from None


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


class _Progress:
    """Shows lines that replace each other on a terminal, and now and then one that stays, for a CI job's log."""

    def __init__(self, log: LogWriter) -> None:
        self._log = log
        self._shown_at, self._said_at = 0.0, time.monotonic()

    def show(self, line: str) -> None:
        if (now := time.monotonic()) > self._said_at + _PLAIN_LINE_EVERY_S:
            self._log.say(line)
            self._said_at = now
        elif now > self._shown_at + _PROGRESS_EVERY_S:
            self._log.say(line, Stream.PROGRESS)
            self._shown_at = now


def _expect(runtime: Runtime, name: str) -> LocalImage:
    if image := runtime.find_image(name):
        return image
    raise engine_error(f"get {name}", "the engine reported no error, yet does not have the image")


def _pull(runtime: Runtime, name: str, log: LogWriter) -> None:
    log.say(f"pulling {name}")
    progress = _Progress(log)
    try:
        for done, layers, size in runtime.pull(name):
            progress.show(f"pulling {name}: {done} of {layers} layers, {format_size(size / 2**20)}")
    except LaunchError as error:
        if error.kind != UNRECOGNISED:
            raise
        hint = "Check the image's name and tag, and that this host can reach the registry."
        raise LaunchError(Exit.UNAVAILABLE, "pull", error.message, hint) from error
    log.say(f"pulled {name}")
