"""Gets the image that a job runs in, by a pull or a build, and shows the progress in the job's log."""

import hashlib
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.errors import Exit, LaunchError
from launcher.plan.fallback import CPU_IMAGE
from launcher.runs.log import LogWriter, Stream
from launcher.runtime.errors import UNRECOGNISED, engine_error
from launcher.runtime.interface import LocalImage, Runtime
from launcher.units import format_size

_PROGRESS_EVERY_S = 0.25
_PLAIN_LINE_EVERY_S = 60.0
_BUILD_LINES_IN_ERROR = 12

# pip would replace NVIDIA's builds of these with PyPI's to satisfy some other package.
_PINNED = "torch|torch[-_](geometric|scatter|sparse|cluster|spline[-_]conv)|torchvision|pyg[-_]lib|triton"
_PIP_LAYER = """\
FROM {base}
USER root
COPY requirements.txt /tmp/pyg-launch/
RUN cd /tmp/pyg-launch && python -m pip list --format=freeze > all.txt \\
 && (grep -iE '^({pinned})==' all.txt || true) > pinned.txt \\
 && python -m pip install --no-cache-dir --constraint pinned.txt --requirement requirements.txt
"""


def obtain(runtime: Runtime, name: str, log: LogWriter) -> LocalImage:
    """Pull an image that the engine lacks. Our own CPU image is built instead."""
    if name.removesuffix(":latest") == CPU_IMAGE:
        log.say(f"building {name}; this happens once and takes a few minutes")
        package = Path(__file__).parent.parent
        context = package / "cpu-image" if (package / "cpu-image").exists() else package.parent / "docker/cpu"
        _build(runtime, name, context, log, "It needs Docker Hub, PyPI and download.pytorch.org.")
    else:
        _pull(runtime, name, log)
    return _expect(runtime, name)


def pip_layer_name(base: LocalImage, requirements: Sequence[str]) -> str:
    """Return the name of the image that adds these packages to the base."""
    recipe = "\n".join([_PIP_LAYER, _PINNED, base.id, *requirements])
    return f"pyg-launch-pip:{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"


def build_pip_layer(runtime: Runtime, base: LocalImage, requirements: Sequence[str], log: LogWriter) -> LocalImage:
    """Build the image that adds these packages to the base."""
    name = pip_layer_name(base, requirements)
    log.say(f"installing the job's packages into {name}; later runs reuse it")
    files = {
        "Dockerfile": _PIP_LAYER.format(base=base.id, pinned=_PINNED),
        "requirements.txt": "\n".join(requirements),
    }
    _build(runtime, name, files, log, "Check the `pip` packages. The image's own torch and PyG cannot be replaced.")
    return _expect(runtime, name)


def _expect(runtime: Runtime, name: str) -> LocalImage:
    if image := runtime.find_image(name):
        return image
    raise engine_error(f"get {name}", "the engine reported no error, yet does not have the image")


def _pull(runtime: Runtime, name: str, log: LogWriter) -> None:
    log.say(f"pulling {name}")
    shown_at, said_at = 0.0, time.monotonic()
    try:
        for done, layers, size in runtime.pull(name):
            line, now = f"pulling {name}: {done} of {layers} layers, {format_size(size / 2**20)}", time.monotonic()
            if now > said_at + _PLAIN_LINE_EVERY_S:
                log.say(line)
                said_at = now
            elif now > shown_at + _PROGRESS_EVERY_S:
                log.say(line, Stream.PROGRESS)
                shown_at = now
    except LaunchError as error:
        if error.kind != UNRECOGNISED:
            raise
        hint = "Check the image's name and tag, and that this host can reach the registry."
        raise LaunchError(Exit.UNAVAILABLE, "pull", error.message, hint) from error
    log.say(f"pulled {name}")


def _build(runtime: Runtime, name: str, context: Path | Mapping[str, str], log: LogWriter, hint: str) -> None:
    last_lines: deque[str] = deque(maxlen=_BUILD_LINES_IN_ERROR)
    try:
        for line in runtime.build(name, context):
            last_lines.append(line)
            log.say(line, Stream.PROGRESS)
    except LaunchError as error:
        if error.kind != "build":
            raise
        raise LaunchError(error.exit_code, error.kind, "\n  ".join([error.message, *last_lines]), hint) from error
