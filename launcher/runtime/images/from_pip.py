"""The image that adds a job's `pip` packages to its base.

Packages from an index come first, so the engine's cache keeps them when only the job's own projects change. Those
are installed from where the code is mounted later, so an editable one then runs the code as it is. That happens
in a temporary stage, of which the image takes only what pip has installed.
"""

import os
import posixpath
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from launcher import document
from launcher.document import DocumentError
from launcher.errors import Exit, LaunchError
from launcher.job import PROJECT_DIR, dockerignore, requirements
from launcher.job.dockerignore import Ignored
from launcher.job.requirements import LocalLine
from launcher.project.git import ignored_by_git
from launcher.runtime.images import files, pip_failures, pip_settings
from launcher.runtime.images.recipe import Recipe, image_name
from launcher.runtime.interface import BuildRequest
from launcher.runtime.labels import TEMPORARY_STAGE

_WORK_DIR = "/tmp/pyg-launch"
_EXPORT = Path(__file__).with_name("export_installed.py")
# pip would replace NVIDIA's builds of these with PyPI's to satisfy some other package.
_PINNED = "torch|torch[-_](geometric|scatter|sparse|cluster|spline[-_]conv)|torchvision|pyg[-_]lib|triton"
_INSTALL = "python -m pip install --no-cache-dir --constraint pinned.txt"
# pip keeps the clone of an editable URL, in the working folder or in a virtual environment.
_FORGET_LOGINS = (
    "for config in src/*/.git/config \"$(python -c 'import sys; print(sys.prefix)')\"/src/*/.git/config; "
    'do test ! -f "$config" || sed -i -E \'s#(https?://)[^/ ]*@#\\1#\' "$config"; done'
)
# What is compiled against one major version of NumPy, as torch is, fails with another.
_PACKAGES = f"""\
USER root
COPY packages {_WORK_DIR}/
RUN cd {_WORK_DIR} && {pip_settings.APPLY} && python -m pip list --format=freeze > all.txt \\
 && (grep -iE '^({_PINNED})==' all.txt || true) > pinned.txt \\
 && sed -nE 's/^numpy==(NUMPY_MAJORS)[.].*/numpy==\\1.*/p' all.txt >> pinned.txt \\
 && {_INSTALL} --requirement requirements.txt && {_FORGET_LOGINS}
"""
# The image's own build tools come first: they need no index, and an extension's setup.py imports the image's torch.
# PEP 517 keeps the metadata out of the project's folder, which the mount hides. The copy has no .git to tell a version.
_PROJECTS = f"""\
FROM packages AS projects
LABEL {TEMPORARY_STAGE}=IMAGE_NAME
COPY project {PROJECT_DIR}/
COPY projects.txt {_EXPORT.name} {_WORK_DIR}/
RUN cd {_WORK_DIR} && {pip_settings.APPLY} && export SETUPTOOLS_SCM_PRETEND_VERSION=0.0.0 PIP_USE_PEP517=1 \\
 && python {_EXPORT.name} before \\
 && ({_INSTALL} --no-build-isolation --check-build-dependencies --requirement projects.txt 2>&1 && touch done) \\
  | tee first.log && test -e done || {_INSTALL} --requirement projects.txt \\
 || (echo "Before that, with the build tools of the image:"; tail -n 14 first.log; false) \\
 && {_FORGET_LOGINS} && python {_EXPORT.name} after
FROM packages
COPY --from=projects {_WORK_DIR}/removed {_WORK_DIR}/
RUN xargs -0 rm -rf < {_WORK_DIR}/removed
COPY --from=projects {_WORK_DIR}/installed/ /
"""
_NEVER_SENT = ("**/.*", "**/__pycache__", "**/*.egg-info", "build", "dist", "venv", "wandb")
_METADATA = ("pyproject.toml", "setup.py", "setup.cfg")
_REQUIREMENTS_FILES = ("*requirements*", "requirements/*")
_FOUND_BY_LINKS = (*requirements.ARCHIVES, ".html", ".htm")
_DEPENDENCY_LISTS = r"\.(?:txt|in)"
_READ_BY_BUILDS = r"\.(?:txt|in|md|rst)"
_PACKAGE_MARKS = ("*/*.py", "src/*/*.py")
_MAX_EDITABLE_FILE_BYTES = 2**20
_MAX_CONSTRAINTS_BYTES = 4 * 2**20
_SHORTEST_MASKED = 4
"""Masking a shorter text wherever it stands would garble the output, and give it away."""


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
) -> Recipe:
    """Return the recipe for these lines on that base. `locate` gives the place of a path that counts from the code.

    `variables` gives the secrets that the lines refer to. Neither they nor the `secret_files` stay in the image.
    """
    plain, projects, sent, logins = [], [], dict[str, str | Path](), _Logins(lines)
    for line in filter(None, map(requirements.without_comment, lines)):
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
    early = logins.take_from(_dependencies(locate(projects[0].path))) if len(projects) == 1 else ()
    sent["packages/requirements.txt"] = "\n".join([*plain, *early])
    if projects:
        sent["projects.txt"] = "\n".join([*plain, *(_line(project, PROJECT_DIR) for project in projects)])
        sent[_EXPORT.name] = _EXPORT.read_text()
    packages = _PACKAGES.replace("NUMPY_MAJORS", "|".join(_numpy_majors([*plain, *early])) or "none")
    dockerfile = f"FROM {base_id} AS packages\n{packages}{_PROJECTS if projects else ''}"

    def with_projects(files_of: Callable[[LocalLine, Path], dict[str, str | Path]]) -> dict[str, str | Path]:
        found = (_prefixed("project", each.path, files_of(each, locate(each.path))) for each in projects)
        return sent | files.without({name: source for part in found for name, source in part.items()}, secret_files)

    name = image_name("pyg-launch-pip", files.fingerprint([dockerfile], with_projects(_what_counts)))

    def request() -> BuildRequest:
        own, host, chosen = {**variables(), **logins.variables}, pip_settings.read(), with_projects(_sources)
        chosen[f"packages/{pip_settings.CERTIFICATES}"] = host.certificates
        passwords = (*own.values(), *(each.partition(":")[2] for each in own.values()), *host.passwords())
        secrets = tuple(each for each in passwords if len(each) >= _SHORTEST_MASKED)
        args = pip_settings.as_build_args({**host.variables, **own})
        return BuildRequest(name, dockerfile.replace("IMAGE_NAME", name), chosen, args, secrets)

    return Recipe(name, request, "installing the job's packages", pip_failures.hint_for, "Successfully installed")


def _numpy_majors(lines: Sequence[str]) -> Iterator[str]:
    """Yield the major versions of NumPy that the lines allow. A job that asks for another than the image's gets it."""
    asked = " ".join(line.partition(";")[0] for line in lines if re.match(r"(?i)numpy\s*[(<>=~]", line))
    clauses = re.findall(r"([<>]=?|[=~]=)\s*([0-9]{1,9})([0-9.]*)", asked)
    for major in range(1, 10):
        allowed = True
        for operator, first, rest in clauses:
            highest = int(first) - (operator == "<" and not rest.strip(".0"))
            allowed &= (operator[0] == "<" or major >= int(first)) and (operator[0] == ">" or major <= highest)
        if allowed:
            yield str(major)


def _constraints(file: Path) -> Iterator[str]:
    """Return the lines of a file of `-c`, without their comments."""
    try:
        text = document.read_text(file, _MAX_CONSTRAINTS_BYTES)
    except DocumentError as error:
        raise LaunchError(Exit.JOB_FILE, "job_file", f"pip: {error}", error.hint) from None
    return map(requirements.without_comment, re.sub(r"(?m)^([^#\n]*)\\\r?\n", r"\1", text).splitlines())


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
    try:
        ignored = [*_NEVER_SENT, *map(dockerignore.escape, ignored_by_git(project))]
        ignored += dockerignore.read_lines(project / ".dockerignore")
    except DocumentError as error:
        raise LaunchError(Exit.JOB_FILE, "job_file", str(error), error.hint) from None
    largest = _MAX_EDITABLE_FILE_BYTES if line.option else float("inf")
    return {**files.select(project, Ignored(ignored).others(project), largest), **_metadata(project, _READ_BY_BUILDS)}


def _what_counts(line: LocalLine, project: Path) -> dict[str, str | Path]:
    """Return what a project is installed again for: for an editable one, its metadata and its packages' names."""
    if not line.option:
        return _sources(line, project)
    packages = (file.parent for pattern in _PACKAGE_MARKS for file in islice(project.glob(pattern), files.MAX_FILES))
    names = (str(each.relative_to(project)) for each in (*packages, *project.glob("src/*.py")))
    lists = (file for pattern in _REQUIREMENTS_FILES for file in project.glob(pattern) if file.is_file())
    return {
        **{name: "" for name in names if name not in Ignored(_NEVER_SENT)},
        **{str(file.relative_to(project)): file.resolve() for file in lists},
        **_metadata(project, _DEPENDENCY_LISTS),
    }


def _metadata(project: Path, suffixes: str) -> dict[str, Path]:
    """Return the files that describe a project, and those with such names that they mention."""
    found = [project / name for name in _METADATA if (project / name).is_file()]
    text = "\n".join(file.read_text(errors="replace") for file in found)
    found += (project / name for name in re.findall(rf"\b\w[\w/-]*(?:\.\w+)*?{suffixes}\b", text))
    return {str(file.relative_to(project)): file.resolve() for file in found if os.path.isfile(file)}
