"""The images that add a job's `pip` packages to its base.

Packages from an index get an image of their own, which stays when only the job's own projects change. Those are
installed from where the code is mounted later, so an editable one then runs the code as it is. Their files are
mounted for that step alone, so the image gets only what pip installs.
"""

import json
import os
import posixpath
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from launcher import document
from launcher.document import DocumentError
from launcher.errors import Exit, LaunchError
from launcher.images import files, installer, pip_settings
from launcher.images.installer.pip_tool import name_in, options_in
from launcher.images.store import Recipe, image_name
from launcher.job import PROJECT_DIR, requirements
from launcher.job.requirements import LocalLine
from launcher.runtime.interface import BuildRequest

_WORK_DIR = "/tmp/pyg-launch"
_INSTALLER = "launch_installer"
_DOCKERFILE = f"""\
FROM {{base}}
USER root
COPY {{stage}} {_WORK_DIR}/
RUN --mount=type=secret,id=launch {{mount}} \\
    cd {_WORK_DIR} && . /run/secrets/launch && python -B -m {_INSTALLER} {{stage}}
"""
_PROJECT_MOUNT = f"--mount=type=bind,source=project,target={PROJECT_DIR},rw"
_REPOSITORY = "pyg-launch-pip"
_METADATA = ("pyproject.toml", "setup.py", "setup.cfg")
_REQUIREMENTS_FILES = ("*requirements*", "requirements/*")
_FOUND_BY_LINKS = (*requirements.ARCHIVES, ".html", ".htm")
_DEPENDENCY_LISTS = r"\.(?:txt|in)"
_READ_BY_BUILDS = r"\.(?:txt|in|md|rst)"
_PACKAGE_MARKS = ("*/*.py", "src/*/*.py")
_MAX_EDITABLE_FILE_BYTES = 2**20
_MAX_CONSTRAINTS_BYTES = 4 * 2**20


class _Logins:
    """The logins of URLs in files that stay in the image. Each becomes a variable that only the build has."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._lines = tuple(lines)
        self.variables: dict[str, str] = {}

    def take_from(self, lines: Iterable[str]) -> tuple[str, ...]:
        """Return the lines with a variable for each login. No earlier line has a variable of that name."""
        earlier = len(self._lines)
        self._lines, found = requirements.split_credentials([*self._lines, *lines])
        self.variables |= found
        return self._lines[earlier:]


def recipe_for(
    lines: Sequence[str],
    base_id: str,
    locate: Callable[[str], Path],
    variables: Callable[[], Mapping[str, str]] = dict,
    secret_files: Collection[Path] = (),
    capabilities: Sequence[str] = (),
) -> Recipe:
    """Return the recipe for these lines on that base. `locate` gives the place of a path that counts from the code.

    `variables` gives the secrets that the lines refer to. Neither they nor the `secret_files` stay in the image.
    Extensions are compiled for cards of these compute `capabilities`, like 8.6.
    """
    plain, projects, sent, logins = [], [], _installer(), _Logins(lines)
    for line in requirements.logical_lines(lines):
        local = requirements.local_line(line)
        if local is None or not local.path.startswith("./"):
            plain.append(line)
        elif local.option in ("", "-e") and locate(local.path).is_dir():
            projects.append(local)
        else:
            plain.append(_line(local, f"{_WORK_DIR}/files"))
            found = _all_of(locate(local.path))
            if local.option == "-c":
                found = {".": "\n".join(logins.take_from(_constraints(locate(local.path))))}
            sent |= _prefixed("packages/files", local.path, found)
    # Of several projects, one may depend on another, which no index has.
    early = [*plain, *(logins.take_from(_dependencies(locate(projects[0].path))) if len(projects) == 1 else ())]
    facts = {"base_id": base_id, "capabilities": capabilities, "numpy_majors": _numpy_majors(early)}

    def request(stage: str, chosen: dict[str, str | Path], base: str, mount: str = "") -> BuildRequest:
        own, host = {**variables(), **logins.variables}, pip_settings.read()
        return BuildRequest(
            _DOCKERFILE.format(base=base, stage=stage, mount=mount).encode(),
            {**chosen, f"{stage}/{pip_settings.CERTIFICATES}": host.certificates},
            secret=pip_settings.as_script({**host.variables, **own}),
            masked=(*own.values(), *(each.partition(":")[2] for each in own.values()), *host.passwords()),
            uses_cache=False,  # It outlasts `launch clean --images`, and would bring the old packages back.
        )

    family = files.fingerprint([base_id, _DOCKERFILE, *options_in(early)], sent)
    plan = json.dumps({**facts, "lines": early})
    packages = Recipe(
        image_name(_REPOSITORY, files.fingerprint([family, plan], {})),
        base_id,
        partial(request, "packages", {**sent, "packages/plan.json": plan}),
        "installing the job's packages",
        family,
        frozenset(files.fingerprint([line], {}) for line in early),
    )
    if not projects:
        return packages

    def project_files(files_of: Callable[[LocalLine, Path], dict[str, str | Path]]) -> dict[str, str | Path]:
        found = (_prefixed("project", each.path, files_of(each, locate(each.path))) for each in projects)
        return {
            **files.without({name: source for part in found for name, source in part.items()}, secret_files),
            "projects/plan.json": json.dumps({**facts, "lines": [*plain, *(_line(p, PROJECT_DIR) for p in projects)]}),
        }

    def request_on(base: str) -> BuildRequest:
        return request("projects", project_files(_sources), base, _PROJECT_MOUNT)

    name = image_name(_REPOSITORY, files.fingerprint([packages.name], project_files(_what_counts)))
    return Recipe(name, packages, request_on, "installing the job's project")


def _installer() -> dict[str, str | Path]:
    sources = Path(installer.__file__).parent.glob("*.py")
    return {f"packages/{_INSTALLER}/{file.name}": file.read_text() for file in sources}


def _numpy_majors(lines: Sequence[str]) -> list[str]:
    """Return the major versions of NumPy to pin the image's at. A job that asks for another version gets that."""
    named = (requirements.parse(line) for line in lines if name_in(line) == "numpy")
    asked = [each.specifier for each in named if each]
    # Lines that allow neither end of a major version exclude it, or keep within it by themselves.
    ends = ((str(major), f"{major}.{minor}") for major in range(1, 10) for minor in (0, 999))
    return sorted({major for major, version in ends if all(version in each for each in asked)})


def _constraints(file: Path) -> Iterator[str]:
    """Return the lines of a file of `-c`, without their comments."""
    try:
        text = document.read_text(file, _MAX_CONSTRAINTS_BYTES)
    except DocumentError as error:
        raise LaunchError(Exit.JOB_FILE, "job_file", f"pip: {error}", error.hint) from None
    return requirements.logical_lines(text.splitlines())


def _line(local: LocalLine, folder: str) -> str:
    """Return the line with its path inside that folder. pip splits what follows an option as a shell would."""
    path = posixpath.normpath(f"{folder}/{local.path}")
    if not local.option:
        return path + local.suffix
    extras, space, options = local.suffix.partition(" -")
    return f"{local.option} {shlex.quote(path + extras)}{space}{options}"


def _prefixed(folder: str, path: str, found: dict[str, str | Path]) -> dict[str, str | Path]:
    return {posixpath.normpath(f"{folder}/{path}/{name}"): source for name, source in found.items()}


def _all_of(path: Path) -> dict[str, str | Path]:
    """Return a file, or of a folder of `-f` what pip looks for there. The rest may hold secrets."""
    if not path.exists():
        raise LaunchError(Exit.JOB_FILE, "job_file", f"pip: {path} no longer exists", "Correct `pip`.")
    names = [name for name in os.listdir(path) if name.endswith(_FOUND_BY_LINKS)] if path.is_dir() else []
    inside = files.select(path, names)
    return {name: file.resolve() for name, file in {".": path, **inside}.items()}


def _dependencies(project: Path) -> Iterator[str]:
    """Yield what a project needs from an index, as far as can be told without building it."""
    pyproject = project / "pyproject.toml"
    try:
        yield from (pyproject.is_file() and requirements.static_dependencies(pyproject)) or ()
    except ValueError as error:
        raise LaunchError(Exit.JOB_FILE, "job_file", f"pip: {error}", "Correct it.") from None


def _sources(line: LocalLine, project: Path) -> dict[str, str | Path]:
    """Return the files to build a project from: none that is hidden, or that git or a .dockerignore ignores."""
    largest = _MAX_EDITABLE_FILE_BYTES if line.option else float("inf")
    return {**files.select(project, files.of_project(project), largest), **_metadata(project, _READ_BY_BUILDS)}


def _what_counts(line: LocalLine, project: Path) -> dict[str, str | Path]:
    """Return what a project is installed again for: for an editable one, its metadata and its packages' names."""
    if not line.option:
        return _sources(line, project)
    packages = (file.parent for pattern in _PACKAGE_MARKS for file in islice(project.glob(pattern), files.MAX_FILES))
    names = (str(each.relative_to(project)) for each in (*packages, *project.glob("src/*.py")))
    lists = (file for pattern in _REQUIREMENTS_FILES for file in project.glob(pattern) if file.is_file())
    return {
        **{name: "" for name in names if not files.is_never_sent(name)},
        **{str(file.relative_to(project)): file.resolve() for file in lists},
        **_metadata(project, _DEPENDENCY_LISTS),
    }


def _metadata(project: Path, suffixes: str) -> dict[str, Path]:
    """Return the files that describe a project, and those with such names that they mention."""
    found = [project / name for name in _METADATA if (project / name).is_file()]
    text = "\n".join(file.read_text(errors="replace") for file in found)
    found += (project / name for name in re.findall(rf"\b\w[\w/-]*(?:\.\w+)*?{suffixes}\b", text))
    return {str(file.relative_to(project)): file.resolve() for file in found if os.path.isfile(file)}
