"""The build of `image: {build: DIR}`. The builder's cache decides which of its steps run again."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from launcher.errors import Exit, LaunchError
from launcher.runtime.interface import BuildRequest


def request_for(
    context: Path, dockerfile: Path, args: dict[str, str], env_files: Iterable[Path]
) -> tuple[BuildRequest, str]:
    """Return the request for a Dockerfile, without the env files, and the hint for a step that fails."""
    context = context.resolve()
    ignore_file = next(filter(os.path.isfile, (Path(f"{dockerfile}.dockerignore"), context / ".dockerignore")), None)
    try:
        text, ignore = dockerfile.read_bytes(), ignore_file.read_bytes() if ignore_file else b""
    except OSError as error:
        message = f"cannot read {error.filename}: {error.strerror}"
        raise LaunchError(Exit.JOB_FILE, "job_file", message, "Correct `image`.") from None
    places = [Path(os.path.realpath(file.parent), file.name) for file in env_files if os.path.lexists(file)]
    if linked := {_identity(place) for place in places if place.lstat().st_nlink > 1}:  # A hard link has any name.
        files = (Path(folder, name) for folder, _, names in os.walk(context) for name in names)
        places += [file for file in files if _identity(file) in linked]
    left_out = sorted({str(place.relative_to(context)) for place in places if place.is_relative_to(context)})
    # The last line that matches counts. Builders differ in how a character is escaped, and `?` stands for any.
    lines = (re.sub(r"[^\w./-]", "?", name).encode() for name in left_out)
    hint = "Correct the Dockerfile."
    if left_out:
        hint += f" The build does not get the job's env files: {', '.join(left_out)}."
    return BuildRequest(text, context, b"\n".join([ignore, *lines]), args), hint


def _identity(file: Path) -> tuple[int, int]:
    status = file.lstat()
    return status.st_dev, status.st_ino
