"""Finds a project's code and its dataset folders, at a cost that does not grow with its data and results."""

import os
import stat
from collections.abc import Collection, Container, Iterator
from itertools import islice

from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.project import rules, storage
from launcher.project.rules import FolderKind

MAX_FILES = 50_000

_ENTRIES_READ = 20_000
"""Of one folder below the top."""
_ENTRIES_WITHOUT_SOURCE = 1000
"""A tree that shows no source file among so many entries is data."""
_WEIGHT_OF_DATA = 100
"""What such a tree counts towards its parent's entries, so that a few of them do not hide a package beside them."""

_MAX_SUBFOLDERS = 200
_MAX_IGNORED_ENTRIES = 200

_Files = dict[str, os.stat_result]


def find_code(project: str, skipped: Container[str]) -> dict[str, os.stat_result]:
    """Return the project's source and configuration by their relative paths. `skipped` holds the ignored folders."""
    return _scan(project, skipped, "", FolderKind.CODE)[0]


def shared_folders(project: str, code: Collection[str], mount_points: Collection[str]) -> list[str]:
    """Return the dataset folders, less any of this code in them, and the file systems that are mounted in the project.

    `project` is a real path. The results are relative to it.
    """
    with_code = storage.folders_of(code)

    def without_code(folder: str) -> Iterator[str]:
        if folder not in with_code:
            yield folder
            return
        entries = list_folder(f"{project}/{folder}").items()
        inner = sorted(name for name, entry in entries if entry.is_dir(follow_symlinks=False) and name != "__pycache__")
        for name in inner[:_MAX_SUBFOLDERS]:
            yield from without_code(f"{folder}/{name}")

    folders = [*(os.path.realpath(f"{project}/{name}") for name in rules.DATASET_FOLDERS), *mount_points]
    inside = (each[len(project) + 1 :] for each in folders if each.startswith(f"{project}/") and os.path.isdir(each))
    return sorted({shared for folder in inside for shared in without_code(folder)})


def list_folder(folder: str, limit: int | None = None) -> dict[str, os.DirEntry[str]]:
    """Return at most so many of a folder's entries by their names, and none if it cannot be read."""
    with suppress_and_log(f"list {folder}", OSError), os.scandir(folder) as entries:
        return {entry.name: entry for entry in islice(entries, limit)}
    return {}


def _scan(project: str, skipped: Container[str], prefix: str, kind: FolderKind) -> tuple[_Files, int]:
    """Return the code in a tree, and how many entries were read in it without finding source."""
    entries = list_folder(f"{project}/{prefix}", _ENTRIES_READ if prefix else None)
    if prefix and rules.is_generated(entries):
        return {}, 1
    has_source = any(map(rules.is_source, entries))
    is_whole = has_source or not prefix or kind is FolderKind.CONFIG
    found: _Files = {}
    searched = len(entries)
    for name in sorted(name for name, entry in entries.items() if entry.is_dir(follow_symlinks=False)):
        if (searched > _ENTRIES_WITHOUT_SOURCE and not is_whole) or len(found) > MAX_FILES:
            break
        folder, inner = prefix + name, rules.folder_kind(name, kind)
        if inner is FolderKind.OTHER:
            continue
        if inner is FolderKind.CONFIG or folder not in skipped or _holds_source(f"{project}/{folder}"):
            below, count = _scan(project, skipped, f"{folder}/", inner)
            found.update(below)
            searched, is_whole = searched + count, is_whole or (bool(below) and not count)
    if searched > _ENTRIES_WITHOUT_SOURCE and not is_whole:
        return {}, _WEIGHT_OF_DATA
    takes_yaml = has_source or prefix[:-1] in rules.DATASET_FOLDERS
    for name, entry in entries.items():
        if rules.is_code(name, kind, takes_yaml) and (status := _status_if_code(entry)):
            found[prefix + name] = status
    if len(found) > MAX_FILES:
        raise too_much_code(project, f"{MAX_FILES:,} files")
    return found, 0 if is_whole else searched


def _holds_source(folder: str) -> bool:
    """Tell whether a folder that git ignores is code all the same, as `models/` or `lib/` may be by accident."""
    entries = list_folder(folder, _MAX_IGNORED_ENTRIES + 1)
    return len(entries) <= _MAX_IGNORED_ENTRIES and any(map(rules.is_source, entries))


def too_much_code(project: str, limit: str) -> LaunchError:
    """Build the refusal of a project whose code is beyond a limit."""
    message = f"{project} has more code than {limit}, the limit for what is stored with a job"
    hint = "Set `code` to the project's own folder, have git ignore what is not yours, or set `snapshot: false`."
    return LaunchError(Exit.JOB_FILE, "snapshot", message, hint)


def _status_if_code(entry: os.DirEntry[str]) -> os.stat_result | None:
    with suppress_and_log(f"look at {entry.path}", OSError):
        status = entry.stat(follow_symlinks=False)
        if stat.S_ISLNK(status.st_mode):  # One without a suffix is more likely `data` or `latest` than a package.
            return status if "." in entry.name or os.path.exists(f"{entry.path}/__init__.py") else None
        if stat.S_ISREG(status.st_mode) and status.st_size <= rules.largest_code(entry.name):
            return status
    return None
