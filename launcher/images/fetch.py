"""Pulls and builds images, and shows the progress in the job's log."""

import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from launcher.errors import Exit, LaunchError, logger
from launcher.job import dockerfile
from launcher.plan.run import CPU_IMAGE
from launcher.runs.log import LogWriter, Stream
from launcher.runtime.errors import UNRECOGNISED, engine_error
from launcher.runtime.interface import BuildRequest, LocalImage, Runtime
from launcher.units import format_size

_PROGRESS_EVERY_S = 0.25
_PLAIN_LINE_EVERY_S = 60.0
_BUILD_LINES_IN_ERROR = 24
_BUILD_LINES_FOR_HINT = 300
_REBUILDS = 2
_LAYER_IS_GONE = re.compile(r"unknown parent image ID|No such image: sha256:|layer does not exist")


def obtain(runtime: Runtime, name: str, log: LogWriter) -> LocalImage:
    """Pull an image that the engine lacks. Our own CPU image is built instead."""
    if name.removesuffix(":latest") != CPU_IMAGE:
        _pull(runtime, name, log)
        return _expect(runtime, name)
    log.say(f"building {name}; this happens once and takes a few minutes")
    package = Path(__file__).parents[1]
    folder = package / "cpu-image" if (package / "cpu-image").exists() else package.parent / "docker/cpu"
    request = BuildRequest(name, (folder / "Dockerfile").read_text(), {file.name: file for file in folder.iterdir()})
    return build(runtime, request, log, lambda _: "It needs Docker Hub, PyPI and download.pytorch.org.")


def build(
    runtime: Runtime,
    request: BuildRequest,
    log: LogWriter,
    hint: Callable[[str], str],
    shown: str | tuple[str, ...] = "Step ",
) -> LocalImage:
    """Build an image. `hint` gets the output of a step that fails. Lines that start with `shown` stay on the screen."""
    last_lines: deque[str] = deque(maxlen=_BUILD_LINES_FOR_HINT)
    progress = _Progress(log)
    request = replace(request, dockerfile=dockerfile.without_gpus(request.dockerfile))
    try:
        for line in (_masked(line, request.secrets) for line in _build_output(runtime, request)):
            logger.debug("build: %s", line[:500])
            last_lines.append(f"{line[:119]}…" if line.startswith("Step ") and len(line) > 120 else line[:500])
            if line.startswith(shown):
                log.say(line if len(line) < 100 else f"{line[:99]}…")
            else:
                progress.show(line)
    except LaunchError as error:
        # Without its cause, and cut short: the SDK's errors may quote the request's URL, which has the arguments.
        said = error.message.partition("/build?")[0]
        if error.kind != "build":
            raise type(error)(error.exit_code, error.kind, said, error.hint) from None
        message = "\n  ".join([said, *list(last_lines)[-_BUILD_LINES_IN_ERROR:]])
        raise LaunchError(error.exit_code, error.kind, message, hint("\n".join(last_lines))) from None
    return _expect(runtime, request.name)


def _build_output(runtime: Runtime, request: BuildRequest) -> Iterator[str]:
    """Build again if a cached layer has vanished midway, as when somebody removes another image that had it."""
    for rebuilds in range(_REBUILDS + 1):
        try:
            yield from runtime.build(request)
        except LaunchError as error:
            if rebuilds == _REBUILDS or not _LAYER_IS_GONE.search(error.message):
                raise
            logger.info("building %s again, since a cached layer was removed meanwhile", request.name)
        else:
            return


def _masked(line: str, secrets: tuple[str, ...]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        line = line.replace(secret, "****")
    return line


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
