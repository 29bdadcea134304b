"""Chooses the files from which `pip` installs, and sums them up so that a change shows."""

import hashlib
import os
import posixpath
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from launcher import document
from launcher.document import DocumentError
from launcher.errors import Exit, LaunchError
from launcher.project.git import ignored_by_git
from launcher.units import format_size

MAX_FILES = 100_000
MAX_MIB = 8192

_NEVER_SENT = re.compile(r"(?:build|dist|venv|wandb|(?:.*/)?(?:\.[^/]*|__pycache__|[^/]*\.egg-info))(?:/|$)")
_READ_UP_TO_BYTES = 4 * 2**20
"""A larger file counts as changed when its size or its time does."""


def is_never_sent(name: str) -> bool:
    """Tell whether a path of a project is hidden, or is one that tools write."""
    return bool(_NEVER_SENT.match(name))


def of_project(project: Path) -> Iterator[str]:
    """Yield a project's files and folders, but for those that are never sent, or that git or .dockerignore ignores."""
    by_git = set(ignored_by_git(project))
    is_ignored, exceptions = _read_dockerignore(project / ".dockerignore")

    def below(folder: str) -> Iterator[str]:
        for name in sorted(folder + each for each in os.listdir(project / folder)):
            if name in by_git or is_never_sent(name):
                continue
            if is_kept := not is_ignored(name):
                yield name
            may_keep_some = is_kept or any(each.startswith((f"{name}/", "*")) for each in exceptions)
            if may_keep_some and stat.S_ISDIR((project / name).lstat().st_mode):
                yield from below(f"{name}/")

    return below("")


def _read_dockerignore(file: Path) -> tuple[Callable[[str], bool], list[str]]:
    """Return the test of a path, and the lines with `!`. A line means what it would to git with a slash before it."""
    if not file.is_file():
        return lambda _: False, []
    from pathspec import PathSpec

    try:
        found = re.findall(r"(?m)^(?!#)[ \t]*(!?)[ \t/]*(\S.*?)\s*$", document.read_text(file))
        lines = [(mark, posixpath.normpath(path)) for mark, path in found]
        patterns = (f"{mark}/{path}{below}" for mark, path in lines for below in ("", "/**"))
        spec = PathSpec.from_lines("gitignore", patterns)
    except (DocumentError, ValueError, re.error) as error:
        raise LaunchError(Exit.JOB_FILE, "job_file", f"pip: cannot use {file}: {error}", "Correct it.") from None
    return spec.match_file, [path for mark, path in lines if mark]


def select(folder: Path, names: Iterable[str], max_file_bytes: float = float("inf")) -> dict[str, Path]:
    """Return these files and folders of a folder by their names, without larger files. Raise if it is too much."""
    names = list(islice(names, MAX_FILES + 1))
    sizes = {name: (folder / name).lstat().st_size for name in names}
    sizes = {name: size for name, size in sizes.items() if size <= max_file_bytes or (folder / name).is_dir()}
    if len(names) > MAX_FILES or sum(sizes.values()) > MAX_MIB * 2**20:
        message = f"the build would take more of {folder} than {MAX_FILES:,} files or {format_size(MAX_MIB)}, the limit"
        raise LaunchError(Exit.JOB_FILE, "build", message, f"Name datasets and checkpoints in {folder}/.dockerignore.")
    return {name: folder / name for name in sizes}


def without(files: Mapping[str, str | Path], secret_files: Iterable[Path]) -> dict[str, str | Path]:
    """Return the files of a build without the secret ones, under whatever name or link those appear."""
    secrets = [os.stat(each) for each in secret_files if os.path.exists(each)]

    def is_secret(source: str | Path) -> bool:
        is_file = isinstance(source, Path) and os.path.isfile(source)
        return is_file and any(os.path.samestat(os.stat(source), secret) for secret in secrets)

    return {name: source for name, source in files.items() if not is_secret(source)}


def fingerprint(texts: Iterable[str], files: Mapping[str, str | Path]) -> str:
    """Return a short text that changes whenever one of these texts or files does. Folders themselves do not count."""
    parts: list[object] = [list(texts)]
    for name, source in sorted(files.items()):
        if isinstance(source, str) or source.is_symlink() or source.is_file():
            parts.append((name, source if isinstance(source, str) else _summary(source)))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _summary(file: Path) -> tuple[object, ...]:
    status = file.lstat()
    if stat.S_ISLNK(status.st_mode):
        return (os.readlink(file),)
    if status.st_size > _READ_UP_TO_BYTES:
        return status.st_mode, status.st_size, status.st_mtime_ns
    return status.st_mode, hashlib.sha256(file.read_bytes()).hexdigest()
