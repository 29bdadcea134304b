"""Getting the image that a job runs in: found, pulled or built."""

import hashlib
import io
import re
import tarfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docker.errors import NotFound
from docker.utils import parse_repository_tag

from launcher.engine import Engine, asking, engine_error
from launcher.errors import Exit, LaunchError
from launcher.runs.log import LogWriter, Stream
from launcher.units import format_size

CPU_IMAGE = "pyg-launch-cpu"

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PROGRESS_EVERY = 0.25
_PLAIN_LINE_EVERY = 60.0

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


@dataclass(frozen=True)
class Image:
    id: str
    digest: str
    """The registry's where it has one, else the id."""
    env: dict[str, str]


def find(engine: Engine, name: str) -> Image | None:
    with asking(f"inspect {name}"):
        try:
            found = engine.api.inspect_image(name)
        except NotFound:
            return None
    variables = (each.partition("=") for each in (found.get("Config") or {}).get("Env") or ())
    digest = (found.get("RepoDigests") or [found["Id"]])[0].rpartition("@")[2]
    return Image(found["Id"], digest, {name: value for name, _, value in variables})


def obtain(engine: Engine, name: str, log: LogWriter) -> Image:
    if name.removesuffix(":latest") == CPU_IMAGE:
        log.say(f"building {name}; this happens once and takes a few minutes")
        package = Path(__file__).parent.parent
        context = package / "cpu-image" if (package / "cpu-image").exists() else package.parent / "docker/cpu"
        _build(engine, name, log, "It needs Docker Hub, PyPI and download.pytorch.org.", path=str(context))
    else:
        _pull(engine, name, log)
    return _expect(engine, name)


def pip_layer_name(base: Image, requirements: Sequence[str]) -> str:
    recipe = "\n".join([_PIP_LAYER, _PINNED, base.id, *requirements])
    return f"pyg-launch-pip:{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"


def build_pip_layer(engine: Engine, base: Image, requirements: Sequence[str], log: LogWriter) -> Image:
    name = pip_layer_name(base, requirements)
    log.say(f"installing the job's packages into {name}; later runs reuse it")
    files = {
        "Dockerfile": _PIP_LAYER.format(base=base.id, pinned=_PINNED),
        "requirements.txt": "\n".join(requirements),
    }
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        for file, text in files.items():
            entry = tarfile.TarInfo(file)
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    hint = "Check the `pip` packages. The image's own torch and PyG cannot be replaced."
    _build(engine, name, log, hint, fileobj=io.BytesIO(context.getvalue()), custom_context=True)
    return _expect(engine, name)


def _expect(engine: Engine, name: str) -> Image:
    if image := find(engine, name):
        return image
    raise engine_error(f"get {name}", "the engine reported no error, yet does not have the image")


def _pull(engine: Engine, name: str, log: LogWriter) -> None:
    log.say(f"pulling {name}")
    repository, tag = parse_repository_tag(name)
    try:
        with asking(f"pull {name}"):
            _follow_pull(engine.api.pull(repository, tag or "latest", stream=True, decode=True), name, log)
    except LaunchError as error:
        if error.kind != "engine":
            raise
        hint = "Check the image's name and tag, and that this host can reach the registry."
        raise LaunchError(Exit.UNAVAILABLE, "pull", error.message, hint) from error
    log.say(f"pulled {name}")


def _follow_pull(events: Iterable[dict[str, Any]], name: str, log: LogWriter) -> None:
    fetched: dict[str, int] = {}
    layers: set[str] = set()
    done: set[str] = set()
    shown, said = 0.0, time.monotonic()
    for event in events:
        if "error" in event or "errorDetail" in event:
            raise engine_error(f"pull {name}", event.get("error") or event["errorDetail"]["message"])
        if "progressDetail" not in event:
            continue
        layers.add(event["id"])
        if event["status"] == "Downloading":
            fetched[event["id"]] = event["progressDetail"].get("current", 0)
        elif event["status"] in ("Pull complete", "Already exists"):
            done.add(event["id"])
        line = f"pulling {name}: {len(done)} of {len(layers)} layers, {format_size(sum(fetched.values()) / 2**20)}"
        now = time.monotonic()
        if now > said + _PLAIN_LINE_EVERY:
            log.say(line)
            said = now
        elif now > shown + _PROGRESS_EVERY:
            log.say(line, Stream.PROGRESS)
            shown = now


def _build(engine: Engine, name: str, log: LogWriter, hint: str, **context: Any) -> None:
    lines: list[str] = []
    with asking(f"build {name}"):
        for event in engine.api.build(tag=name, network_mode="host", rm=True, forcerm=True, decode=True, **context):
            if "error" in event:
                said = "\n  ".join([event["error"].rpartition("' ")[2], *lines[-12:]])
                raise LaunchError(Exit.UNAVAILABLE, "build", f"cannot build {name}: {said}", hint)
            for line in filter(str.strip, _COLOUR.sub("", event.get("stream", "")).splitlines()):
                lines = [*lines[-12:], line]
                log.say(line, Stream.PROGRESS)
