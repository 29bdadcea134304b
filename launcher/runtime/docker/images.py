"""Finds, pulls and builds images on a Docker engine."""

import io
import re
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from docker.errors import NotFound
from docker.utils import parse_repository_tag

from launcher.errors import Exit, LaunchError
from launcher.runtime.docker.client import Client, translate_errors
from launcher.runtime.errors import engine_error
from launcher.runtime.interface import LocalImage, PullProgress

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def find(client: Client, name: str) -> LocalImage | None:
    """Look up an image without pulling it."""
    with translate_errors(f"inspect {name}"):
        try:
            found = client.api.inspect_image(name)
        except NotFound:
            return None
    variables = (each.partition("=") for each in (found.get("Config") or {}).get("Env") or ())
    digest = (found.get("RepoDigests") or [found["Id"]])[0].rpartition("@")[2]
    return LocalImage(found["Id"], digest, {name: value for name, _, value in variables})


def pull(client: Client, name: str) -> Iterator[PullProgress]:
    """Pull an image, and yield as it advances. An error may arrive in the middle of the stream."""
    repository, tag = parse_repository_tag(name)
    fetched: dict[str, int] = {}
    done: set[str] = set()
    with translate_errors(f"pull {name}", is_prompt=False):
        for event in client.api.pull(repository, tag or "latest", stream=True, decode=True):
            if "error" in event or "errorDetail" in event:
                raise engine_error(f"pull {name}", event.get("error") or event["errorDetail"]["message"])
            if "progressDetail" not in event:
                continue
            fetched.setdefault(event["id"], 0)
            if event["status"] == "Downloading":
                fetched[event["id"]] = event["progressDetail"].get("current", 0)
            elif event["status"] in ("Pull complete", "Already exists"):
                done.add(event["id"])
            yield PullProgress(len(done), len(fetched), sum(fetched.values()))


def build(client: Client, name: str, context: Path | Mapping[str, str]) -> Iterator[str]:
    """Build an image, and yield the lines of the build's output."""
    options: dict[str, Any] = {"tag": name, "network_mode": "host", "rm": True, "forcerm": True, "decode": True}
    if isinstance(context, Path):
        options["path"] = str(context)
    else:
        options |= {"fileobj": _archive(context), "custom_context": True}
    with translate_errors(f"build {name}", is_prompt=False):
        for event in client.api.build(**options):
            if "error" in event:
                said = event["error"].rpartition("' ")[2]
                raise LaunchError(Exit.UNAVAILABLE, "build", f"cannot build {name}: {said}")
            yield from filter(str.strip, _COLOUR.sub("", event.get("stream", "")).splitlines())


def _archive(files: Mapping[str, str]) -> io.BytesIO:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    return io.BytesIO(buffer.getvalue())
