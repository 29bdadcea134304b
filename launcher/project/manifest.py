"""Lists what of a project travels to another machine: its code, and all that git tracks or does not ignore."""

import hashlib
import os
import stat
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from msgspec import Struct

from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.project import git, rules, storage
from launcher.project.scan import find_code, list_folder

MAX_FILES = 100_000

_LARGE_BYTES = 10 * 2**20
_ENTRIES_TO_MEASURE = 1000
_SECRET_SUFFIXES = (".env", ".pem", ".key")


class Entry(Struct, frozen=True, array_like=True):
    """A file or a link."""

    digest: str
    mode: int


class Known(Struct, frozen=True, array_like=True):
    """An entry, with what shows that its file has not changed since."""

    entry: Entry
    stamp: tuple[int, int, int]

    def holds_for(self, status: os.stat_result | None) -> bool:
        """Tell whether the file is still the same."""
        return status is not None and self.stamp == stamp_of(status)


def stamp_of(status: os.stat_result) -> tuple[int, int, int]:
    """Return what changes with every write to a file."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def digest_of(file: Path) -> str:
    """Return the name of a file's content, or of where a link leads."""
    found = hashlib.sha256()
    for piece in pieces_of(file):
        found.update(piece)
    return found.hexdigest()[:32]


def pieces_of(file: Path, offset: int = 0) -> Iterator[bytes]:
    """Yield a file's bytes from an offset on, or where a link leads."""
    if file.is_symlink():
        yield os.fsencode(os.readlink(file))[offset:]
        return
    with open(file, "rb") as stream:
        stream.seek(offset)
        yield from iter(lambda: stream.read(2**20), b"")


def manifest_of(
    project: str, ignored_folders: Collection[str], always: Collection[str], never: Collection[str], known_file: Path
) -> dict[str, Entry]:
    """Return the entries by their paths, with `always` and without `never`. Only changed files are read."""
    names = {*find_code(project, ignored_folders), *_names(project, ""), *always} - {*never}
    # git still lists the files of a folder that has become a link.
    links = tuple(f"{each}/" for each in storage.folders_of(names) if os.path.islink(f"{project}/{each}"))
    before, now = storage.load(known_file, dict[str, Known]) or {}, {}
    for name, status in storage.statuses_of(project, names).items():
        if name.startswith(links) or not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            continue
        if name in before and before[name].holds_for(status):
            now[name] = before[name]
        else:
            now[name] = Known(Entry(digest_of(Path(project, name)), status.st_mode), stamp_of(status))
    if now != before:
        storage.save(known_file, now)
    return {name: each.entry for name, each in now.items()}


def large_ignored(project: str) -> list[str]:
    """Return the large files and folders that git ignores, apart from environments and caches."""

    def is_large(path: Path) -> bool:
        size = 0
        for count, name in enumerate(storage.files_in(path) if path.is_dir() else [""]):
            with suppress_and_log(f"measure {path}", OSError):
                size += (path / name).stat().st_size
            if size > _LARGE_BYTES or count > _ENTRIES_TO_MEASURE:
                return True
        return False

    ignored = (Path(project, name) for name in git.ignored_by_git(Path(project)))
    return [os.path.relpath(path, project) for path in ignored if not _is_made_anew(path) and is_large(path)]


def _names(project: str, prefix: str) -> Iterator[str]:
    """Yield the paths in a tree. git gives a submodule or another repository as one entry."""
    folder = f"{project}/{prefix}"
    tracked = git.list_files(folder, "--cached") if not prefix or os.path.exists(f"{folder}.git") else None
    others = list_folder(folder) if tracked is None else git.list_files(folder, "--others", "--exclude-standard") or ()
    if tracked == [] and not others:  # A repository around the project ignores all of it.
        tracked, others = None, list_folder(folder)

    @cache
    def may_travel(name: str) -> bool:
        return not name or (may_travel(os.path.dirname(name)) and _may_travel(Path(folder, name)))

    count = 0
    for name in (*(tracked or ()), *filter(may_travel, others)):
        is_folder = os.path.isdir(path := folder + name) and not os.path.islink(path)
        for inner in _names(project, f"{prefix}{name}/") if is_folder else [prefix + name]:
            if (count := count + 1) > MAX_FILES:
                message = f"{project} has more than {MAX_FILES:,} files to send"
                raise LaunchError(Exit.JOB_FILE, "snapshot", message, "Have git ignore its data and results.")
            yield inner


def _may_travel(path: Path) -> bool:
    """Of what git does not track, all that is named like a secret stays. An empty file, as `.project-root`, is none."""
    if (status := storage.status_of(path)) is None or _is_made_anew(path):
        return False
    if path.name == ".dockerignore" or (stat.S_ISREG(status.st_mode) and not status.st_size):
        return True
    return not rules.may_hold_secret(path.name) and path.suffix not in _SECRET_SUFFIXES


def _is_made_anew(path: Path) -> bool:
    return path.name in ("__pycache__", "node_modules") or (path.is_dir() and rules.is_generated(os.listdir(path)))
