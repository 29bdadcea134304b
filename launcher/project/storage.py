"""Reads, writes and moves single files, so that a kill or a full disk leaves each whole or absent."""

import errno
import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from launcher.errors import logger
from launcher.host.files import DRAFT_PREFIX, atomic_write

T = TypeVar("T")


def digest(content: bytes) -> str:
    """Return the name under which a content is stored."""
    return hashlib.sha256(content).hexdigest()


def content_of(file: str | Path) -> bytes:
    """Return a file's bytes, or where a link leads."""
    if os.path.islink(file):
        return os.fsencode(os.readlink(file))
    with open(file, "rb", buffering=0) as stream:
        return stream.read()


def status_of(file: str | Path) -> os.stat_result | None:
    """Return the status of a file or link, or None if there is none."""
    try:
        return os.lstat(file)
    except (FileNotFoundError, NotADirectoryError):
        return None


def statuses_of(folder: str | Path, names: Iterable[str]) -> dict[str, os.stat_result]:
    """Return the status of each of a folder's files or links with these names, if it exists."""
    return {name: status for name in names if (status := status_of(f"{folder}/{name}"))}


def files_in(folder: Path) -> Iterator[str]:
    """Yield the relative paths of the plain files and links in a tree."""
    for parent, folders, files in os.walk(folder, onerror=lambda error: logger.info("cannot list: %s", error)):
        for name in sorted((*folders, *files)):
            status = status_of(path := os.path.join(parent, name))
            if status and (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
                yield path[len(str(folder)) + 1 :]


def folders_of(paths: Iterable[str]) -> set[str]:
    """Return every folder that one of these relative paths lies in. The top is the empty name."""
    folders = {""}
    for path in paths:
        while (path := path.rpartition("/")[0]) not in folders:
            folders.add(path)
    return folders


def remove_empty_folders(folder: Path) -> None:
    """Remove the folders of a tree that hold no file, and the tree itself if it holds none."""
    for parent, _, files in os.walk(folder, topdown=False):
        if not files and not os.listdir(parent):
            os.rmdir(parent)


def write(file: Path, content: bytes) -> None:
    """Write a file, whole or not at all."""
    with atomic_write(file) as stream:
        stream.write(content)


def save(file: Path, value: object) -> None:
    """Write a value as JSON. Python's own encoder takes file names that are not UTF-8."""
    write(file, json.dumps(msgspec.to_builtins(value)).encode())


def load(file: Path, kind: type[T]) -> T | None:
    """Read what `save` has written, or return None if the file is absent."""
    try:
        return msgspec.convert(json.loads(file.read_bytes()), kind)
    except (FileNotFoundError, NotADirectoryError):
        return None


def copy(source: Path, target: Path) -> None:
    """Copy a file or link over another. The target is on the disk, and whole, before it gets its name."""
    draft = target.with_name(DRAFT_PREFIX + digest(os.fsencode(source))[:8])
    target.parent.mkdir(parents=True, exist_ok=True)
    draft.unlink(missing_ok=True)
    try:
        shutil.copy2(source, draft, follow_symlinks=False)
        if not draft.is_symlink():
            with open(draft, "rb") as stream:
                os.fsync(stream.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def move(source: Path, target: Path) -> None:
    """Move a file or link over another, also to another file system."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EACCES):  # The second: its folder is that of the job's `user`.
            raise
        copy(source, target)
    source.unlink(missing_ok=True)  # A rename leaves two names of one file as they are.


def link(source: Path, target: Path) -> None:
    """Give a file a second name, or copy it where that cannot be done."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError as error:
        logger.debug("copying %s: %s", source, error)
        copy(source, target)
