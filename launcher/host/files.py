"""Writes a file whole, removes a folder, and locks a file, which may be another user's."""

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from launcher.errors import logger, suppress_and_log

DRAFT_PREFIX = ".pyg-launch-draft-"

_POLL_S = 0.01


@contextmanager
def atomic_write(file: Path, mode: int = 0o666, replace: bool = True) -> Iterator[BinaryIO]:
    """Yield a draft that becomes the file if the block succeeds. Without `replace`, raise if the file exists.

    The umask applies to `mode`.
    """
    draft = file.with_name(DRAFT_PREFIX + os.urandom(4).hex())
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:
            yield stream
        (os.replace if replace else os.link)(draft, file)
    finally:
        draft.unlink(missing_ok=True)


def remove_tree(folder: os.PathLike[str]) -> None:
    """Remove as much of a folder as can be removed, and log it if something stays."""
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.lexists(folder):
        logger.info("cannot remove all of %s", folder)


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX, timeout: float = 0.0) -> bool:
    """Take a lock, and tell whether that worked within the time."""
    give_up = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= give_up:
                return False
            time.sleep(_POLL_S)
        else:
            return True


@contextmanager
def file_lock(file: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold a lock that any user may take next. If it is taken, call `on_wait` and wait as long as its holder lives."""
    try:
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        with suppress_and_log(f"open {file} to other users", PermissionError):
            os.fchmod(descriptor, 0o666)
    except PermissionError:  # Another user's, in a sticky folder.
        descriptor = os.open(file, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        if not try_lock(descriptor):
            on_wait()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
