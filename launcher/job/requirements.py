"""Turns the `pip` key into the lines of one requirements file, and checks them before any build.

The format is pip's: https://pip.pypa.io/en/stable/reference/requirements-file-format/
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from launcher import document
from launcher.document import DocumentError
from launcher.errors import suppress_and_log

if TYPE_CHECKING:
    from packaging.requirements import Requirement

PROJECT_FILES = ("pyproject.toml", "setup.py")

_MAX_LINES, _MAX_BYTES, _MAX_NAMED = 40_000, 4 * 2**20, 10
_PATH_OPTIONS = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-f": "--find-links"}
_URL_OPTIONS = ("-i", "--index-url", "--extra-index-url", "--trusted-host")
_OTHER_OPTIONS = (
    *(*_URL_OPTIONS, "--no-index", "--pypi-url", "--use-feature"),
    *("--no-binary", "--only-binary", "--prefer-binary", "--require-hashes", "--pre", "--all-releases", "--only-final"),
)
CREDENTIALS_VARIABLE = "LAUNCH_PIP_CREDENTIALS_"
# A whole login, or the password behind a user that is a variable.
_CREDENTIALS = re.compile(r"(?:(?<=://)(?<!ssh://)(?!git@)|(?<=\}:))(?![^/\s]*\$\{)[^/\s]+(?=@)")
IGNORED_OPTION = re.compile(rf"^[^-#].*?\s(-f|--find-links|{'|'.join(_OTHER_OPTIONS)})\b")
"""An option of the whole file behind a requirement, where pip accepts it and does nothing."""
ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".zip")
_OWN_OPTIONS = re.compile(r"(?:\s+-C|--hash|--config-settings|--global-option|--install-option)\b.*")
# `pip freeze` gives the place that a package was installed from: conda-build's `work` folder, a cache in somebody's
# home, a temporary folder, a drive of Windows. Any other path may be one of the image.
_OF_ANOTHER_MACHINE = re.compile(
    r"""(?:(?:-e|--editable)[\s=]*|[\w.-]+(?:\[.*\])?\s*@\s*)?["']?(?:file:/*)?[A-Za-z](?::|%3A)[\\/]"""
    r"|[\w.-]+(?:\[.*\])?\s*@\s*file://(?:/(?:home|Users|root|tmp|var|private|mnt|croot)/|\S*/work(?![\w.-]))"
)
_WITH_PATH = re.compile(
    r"""(?:(?P<option>-[rcef]|--(?:requirement|constraint|editable|find-links)\b)[\s=]*)?"""
    r"""["']?(?P<path>.+?)(?:#egg=[\w.-]+)?(?P<extras>\[[\w\s,.-]*\])?["']?(?P<rest>\s*;.*|\s+-[-C].*)?"""
)


class LocalLine(NamedTuple):
    """A line that names a file or a folder."""

    option: str
    """`-r`, `-c`, `-e` or `-f`; empty for a project or an archive to install."""
    path: str
    suffix: str
    """Extras, markers and hashes."""

    def __str__(self) -> str:
        return f"{self.option} {self.path}{self.suffix}".lstrip()


def local_line(line: str) -> LocalLine | None:
    """Split a line that names a path. Return None for packages, URLs and other options."""
    line = _without_ignored_options(line.strip())
    line = re.sub(r"^(-e\s+|-f\s+|--[a-z-]+[\s=]+)?(?:[\w.-]+\s*@\s*)?file:(?://)?", _as_path, line)
    found = _WITH_PATH.fullmatch(line)
    if not found or re.match(r"[-#$]|[\w+]+:", found["path"]) or "@" in found["path"].partition("/")[0]:
        return None
    option = next((short for short, long in _PATH_OPTIONS.items() if found["option"] in (short, long)), "")
    path = found["path"]
    if not option and not (path.startswith(".") or "/" in path or path.endswith(ARCHIVES)):
        return None
    return LocalLine(option, path, (found["extras"] or "") + (found["rest"] or ""))


def _without_ignored_options(line: str) -> str:
    found = IGNORED_OPTION.match(line)
    return line[: found.start(1)].rstrip() if found else line


def _as_path(url_start: re.Match[str]) -> str:
    return (url_start[1] or "") + "./" * (url_start.string[url_start.end() : url_start.end() + 1] not in "./")


def parse(line: str) -> "Requirement | None":
    """Read a line that asks for a package by its name. Return None if no pip would take it."""
    from packaging.requirements import InvalidRequirement, Requirement

    package, semicolon, marker = _OWN_OPTIONS.sub("", _without_ignored_options(line)).partition(";")
    # Before 24.1, as in NGC's older images, pip takes versions like >=1.0.*. Of those, the first number is read.
    for text in (package, re.sub(r"(?<=[<>=])\s*(?=[\w*])([0-9]*)[\w.*+!-]*", r"0\1.0", package)):
        with suppress_and_log("read a requirement", InvalidRequirement):
            return Requirement(text + semicolon + marker)
    return None


def without_comment(line: str) -> str:
    """Return what pip reads of a line."""
    return re.sub(r"(^|\s)#.*", "", line).strip()


def logical_lines(lines: Iterable[str]) -> Iterator[str]:
    """Return the lines as pip reads them: joined at a backslash, and without comments and empty ones."""
    return filter(None, map(_joined, _continued(lines)))


def masked(line: str) -> str:
    """Return a line without the password or token of any URL in it."""
    return _CREDENTIALS.sub("****", line)


def split_credentials(lines: Iterable[str]) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return the lines with a variable for the `user:password` or token of each URL, and those variables' values."""
    lines, values = tuple(lines), dict[str, str]()
    taken = sum(line.count(CREDENTIALS_VARIABLE) for line in lines)

    def reference(match: re.Match[str]) -> str:
        name = f"{CREDENTIALS_VARIABLE}{taken + len(values) + 1}"
        values[name] = match[0]
        return f"${{{name}}}"

    return tuple(_CREDENTIALS.sub(reference, line) for line in lines), values


def resolve(value: str | Sequence[str], folder: Path, code: Path) -> tuple[str, ...]:
    """Return the lines for a `pip` key, with those of included files. Raise ValueError for what pip would refuse.

    A path counts from the job file's `folder`, or else from the `code`. In the result it counts from the code.
    """
    reader = _Reader(folder, code)
    if not isinstance(value, str):
        lines = reader.lines(value, ())
    elif value.startswith("-") or (local_line(value) and not reader.find(value, None).is_file()):
        lines = reader.lines([value], ())
    else:
        lines = reader.included(reader.find(value, None), ())
    result = tuple(islice(lines, _MAX_LINES + 1))
    if len(result) > _MAX_LINES:
        raise ValueError(f"expands to more than the limit of {_MAX_LINES:,} lines")
    if reader.foreign:
        more = len(reader.foreign) - _MAX_NAMED
        listed = "".join(f"\n  {line}" for line in reader.foreign[:_MAX_NAMED]) + (
            f"\n  and {more} more" if more > 0 else ""
        )
        raise ValueError(
            f"these lines name paths of the machine where `pip freeze` ran, which a build does not have:{listed}\n"
            "Write each as NAME==VERSION, as `pip list --format=freeze` does there, and your own project as `-e .`. "
            "For a file that the image has, write its path alone"
        )
    return result


def static_dependencies(pyproject: Path) -> list[str] | None:
    """Return the dependencies that a pyproject.toml lists, or None if only its build back end can tell them."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        project = tomllib.loads(_read(pyproject)).get("project")
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{pyproject} is not valid TOML: {error}") from None
    if not isinstance(project, dict) or "dependencies" in project.get("dynamic", ()):
        return None
    listed = project.get("dependencies", [])
    if not isinstance(listed, list) or not all(isinstance(each, str) for each in listed):
        raise ValueError(f"{pyproject}: project.dependencies is not a list of strings")
    return listed


class _Reader:
    def __init__(self, folder: Path, code: Path) -> None:
        self._folder = folder
        self._code = code
        self.foreign: list[str] = []
        """The lines so far that name a path of another machine."""

    def find(self, path: str, including: Path | None, as_project: bool = False) -> Path:
        """Return where a path leads: from the first of its possible folders that has it, or else from the first."""
        folders = [*([including.parent] if including else []), self._folder, self._code]
        places = [Path(os.path.normpath(folder.resolve() / os.path.expanduser(path))) for folder in folders]
        return next(filter(_is_installable if as_project else os.path.exists, places), places[0])

    def included(self, file: Path, parents: tuple[Path, ...]) -> Iterator[str]:
        if file in parents:
            raise ValueError(f"{file} includes itself")
        if file.suffix != ".toml":
            return self.lines(_read(file).splitlines(), (*parents, file))
        if (dependencies := static_dependencies(file)) is None:
            raise ValueError(f"{file} has no list project.dependencies; `pip: [-e .]` asks its build back end")
        return self.lines(dependencies, (*parents, file))

    def lines(self, lines: Iterable[str], parents: tuple[Path, ...]) -> Iterator[str]:
        for parts in _continued(lines):
            line = _joined(parts)
            if _OF_ANOTHER_MACHINE.match(line) and not (
                (local := local_line(line)) and self._is_in_code(Path(local.path))
            ):
                self.foreign.append(masked(line))
                continue
            if line.startswith("-") and not line.startswith(("-e", "--editable")) and (options := _split(line))[1:]:
                yield from self.lines(options, parents)
                continue
            local = local_line(line)
            if line.endswith((".txt", ".toml")) and not line.startswith("-") and ":" not in line:
                local = LocalLine("-r", line, "")
            if local is None:
                _check(_without_ignored_options(line), f" in {parents[-1]}" if parents else "")
                yield from parts
            elif os.path.isabs(local.path) and not self._is_in_code(Path(local.path)):
                yield from parts  # A path of the image.
            elif local.option == "-r":
                yield from self.included(self.find(local.path, parents[-1] if parents else None), parents)
            else:
                yield str(self._from_code(local, parents[-1] if parents else None))

    def _is_in_code(self, path: Path) -> bool:
        return os.path.exists(path) and path.is_relative_to(self._code) and self._code != Path("/")

    def _from_code(self, local: LocalLine, including: Path | None) -> LocalLine:
        is_project = local.option in ("", "-e")
        # pip counts a project's path from where it is called, and the others from the file that names them.
        path = self.find(local.path, None if is_project else including, is_project)
        if not os.path.exists(path):
            raise ValueError(f"{path} does not exist")
        if is_project and not _is_installable(path):
            raise ValueError(f"{path} is no Python project: it has neither {' nor '.join(PROJECT_FILES)}")
        if local.option == "-e" and not path.is_dir():
            raise ValueError(f"-e takes a project's folder, and {path} is a file")
        if not path.is_relative_to(self._code):
            raise ValueError(f"{path} is outside the job's code; set `code` to a folder that holds it")
        if is_project and os.path.isfile(path / "pyproject.toml"):
            static_dependencies(path / "pyproject.toml")
        inside = path.relative_to(self._code)
        return local._replace(path=f"./{inside}" if inside.parts else "./")


def _continued(lines: Iterable[str]) -> Iterator[list[str]]:
    """Group the lines that a backslash joins."""
    parts: list[str] = []
    for line in lines:
        parts.append(line)
        if not line.endswith("\\") or line.lstrip().startswith("#"):
            yield parts
            parts = []
    if parts:
        yield parts


def _joined(parts: Sequence[str]) -> str:
    return without_comment("".join(part.removesuffix("\\") for part in parts))


def _split(line: str) -> list[str]:
    """Split a line with several options, as in `--no-index -f wheels`."""
    return re.split(r"\s+(?=--?[a-z])", line)


def _check(line: str, where: str) -> None:
    if line.startswith("-"):
        option = re.split(r"[\s=]", line)[0]
        if line in (*_PATH_OPTIONS, *_PATH_OPTIONS.values(), *_URL_OPTIONS):
            raise ValueError(f"{line}{where} lacks its value; write both as one item, like [-e .]")
        known = (*_PATH_OPTIONS.values(), *_OTHER_OPTIONS)
        if option[:2] not in (*_PATH_OPTIONS, "-i") and not any(each.startswith(option) for each in known):
            raise ValueError(f"{option}{where} is no option of a requirements file; `image: {{build: .}}` allows any")
    elif line and not re.search(r"\w:/|\$\{|@", line) and not parse(line):
        raise ValueError(f"{line!r}{where} is not a requirement; write one a line, like ogb==1.3.6 or 'numpy>=1,<2'")


def _is_installable(path: Path) -> bool:
    is_archive = os.path.isfile(path) and path.name.endswith(ARCHIVES)
    return is_archive or any(os.path.isfile(path / name) for name in PROJECT_FILES)


def _read(file: Path) -> str:
    try:
        return document.read_text(file, _MAX_BYTES)
    except DocumentError as error:
        raise ValueError(str(error)) from None
