"""What a job's own images are built from. For a Dockerfile, the builder's cache decides which steps run again."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from launcher.errors import Exit, LaunchError
from launcher.host import Host
from launcher.images import from_pip
from launcher.images.store import Recipe
from launcher.job import Job, env_file, requirements
from launcher.job.requirements import CREDENTIALS_VARIABLE
from launcher.runs.record import Record
from launcher.runtime.interface import BuildRequest, LocalImage


def dockerfile_request(run: Record) -> tuple[BuildRequest, str]:
    """Return the build of a job's `image: {build: DIR}` without its env files, and the hint for a step that fails."""
    build = run.job.build
    assert build
    context, dockerfile = _in_code(run, build.context).resolve(), _in_code(run, build.dockerfile)
    ignore_file = next(filter(os.path.isfile, (Path(f"{dockerfile}.dockerignore"), context / ".dockerignore")), None)
    try:
        text, ignore = dockerfile.read_bytes(), ignore_file.read_bytes() if ignore_file else b""
    except OSError as error:
        message = f"cannot read {error.filename}: {error.strerror}"
        raise LaunchError(Exit.JOB_FILE, "job_file", message, "Correct `image`.") from None
    places = [Path(os.path.realpath(file.parent), file.name) for file in _env_files(run) if os.path.lexists(file)]
    if linked := {_identity(place) for place in places if place.lstat().st_nlink > 1}:  # A hard link has any name.
        files = (Path(folder, name) for folder, _, names in os.walk(context) for name in names)
        places += [file for file in files if _identity(file) in linked]
    left_out = sorted({str(place.relative_to(context)) for place in places if place.is_relative_to(context)})
    # The last line that matches counts. Builders differ in how a character is escaped, and `?` stands for any.
    lines = (re.sub(r"[^\w./-]", "?", name).encode() for name in left_out)
    hint = "Correct the Dockerfile."
    if left_out:
        hint += f" The build does not get the job's env files: {', '.join(left_out)}."
    return BuildRequest(text, context, b"\n".join([ignore, *lines]), build.args), hint


def _identity(file: Path) -> tuple[int, int]:
    status = file.lstat()
    return status.st_dev, status.st_ino


def pip_recipe(run: Record, base: LocalImage, host: Host) -> Recipe:
    """Return the recipe of a job's `pip` packages. Extensions are compiled for all of the host's cards."""
    lines, typed = requirements.split_credentials(run.job.pip)
    variables = partial(_pip_variables, run.job, lines, typed)
    capabilities = sorted({"{}.{}".format(*gpu.capability) for gpu in host.gpus if gpu.capability})
    return from_pip.recipe_for(lines, base.id, partial(_in_code, run), variables, _env_files(run), capabilities)


def _env_files(run: Record) -> list[Path]:
    """Return the job's env files, and the copies that its snapshot has of them or of what they link to."""
    paths = [path for file in run.job.env_file for path in (file.path, os.path.realpath(file.path))]
    return [place for path in paths for place in (Path(path), _in_code(run, path))]


def _pip_variables(job: Job, lines: Sequence[str], typed: dict[str, str]) -> dict[str, str]:
    """Return the job's secrets that the lines name, and whatever variables stand for the credentials of a URL."""
    text = "\n".join(map(requirements.without_comment, lines))
    in_credentials = re.findall(r"\$\{(\w+)\}", " ".join(re.findall(r"://[^/\s]+@", text)))
    known = os.environ | typed | env_file.read_for_run(job).values
    if lost := [name for name in in_credentials if name.startswith(CREDENTIALS_VARIABLE) and name not in known]:
        message = "pip: the packages must be installed again, and the password of their URL was not stored"
        hint = f"Launch the job's file again, or export {lost[0]}=USER:PASSWORD first."
        raise LaunchError(Exit.JOB_FILE, "secret_unset", message, hint)
    names = (*in_credentials, *(name for name in re.findall(r"\$\{(\w+)\}", text) if name in job.secrets))
    return {name: known[name] for name in names if name in known}


def _in_code(run: Record, path: str) -> Path:
    """Return where a path of the job's code is now: in `code_dir`, if that has it."""
    place = Path(run.job.code, path)
    copy = run.code_dir / place.relative_to(run.job.code) if place.is_relative_to(run.job.code) else place
    return copy if os.path.exists(copy) else place
