"""Safe access to the folder that all users of a host share. What other users put there is only data."""

import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from launcher.errors import logger, suppress_and_log
from launcher.host.locks import try_lock
from launcher.scheduling.access import EngineAccess

VOID_AFTER_S = 15.0
"""A file that its owner has not renewed for so long counts no more."""
FOREIGN = os.O_NOFOLLOW | os.O_NONBLOCK
"""The flags for opening a file that somebody else has made."""
ID = re.compile(r"[\w-]{1,64}")

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_LOCK_TIMEOUT_S = 1.0


class SharedFolder:
    """The folder and its subfolders. No link is followed."""

    def __init__(self, path: str, access: EngineAccess) -> None:
        self.path = path
        self.access = access

    @contextmanager
    def open(self, name: str) -> Iterator[int]:
        """Yield a descriptor of a subfolder, or with an empty name of the folder itself."""
        with opened(self.path, _FOLDER) as root, opened(name or ".", _FOLDER, root) as folder:
            yield folder

    def make(self, name: str) -> None:
        """Make a folder for all users, if it is missing."""
        _make_folder(os.path.abspath(os.path.join(self.path, name)), 0o1777)

    def names(self, folder: str) -> list[str]:
        """List a subfolder, if it exists."""
        if os.path.isdir(os.path.join(self.path, folder)):
            with suppress_and_log(f"list {self.path}/{folder}", OSError), self.open(folder) as descriptor:
                return os.listdir(descriptor)
        return []

    def write(self, folder: str, name: str, data: bytes) -> None:
        """Add or replace a file that all can read, whole or not at all. Raises OSError."""
        os.close(self.write_locked(folder, name, data))

    def write_locked(self, folder: str, name: str, data: bytes) -> int:
        """Do as `write`, and return a descriptor that has held the file's lock since before it appeared."""
        draft = f".{name}"
        self.unlink(folder, draft)  # A launcher that was killed may have left one.
        with self.open(folder) as descriptor, ExitStack() as undo:
            file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=descriptor)
            undo.callback(os.close, file)
            undo.callback(self.unlink, folder, draft)
            fcntl.flock(file, fcntl.LOCK_EX)
            os.fchmod(file, 0o644)
            self.access.mark(file)
            while data:
                data = data[os.write(file, data) :]
            os.rename(draft, name, src_dir_fd=descriptor, dst_dir_fd=descriptor)
            undo.pop_all()
        return file

    def unlink_all(self, folder: str, job_id: str) -> None:
        """Remove the files and drafts whose names are a job's id, or go on from that after a hyphen or a dot."""
        for name in self.names(folder):
            if re.match(rf"\.?{re.escape(job_id)}(?:[-.]|$)", name):
                self.unlink(folder, name)

    def unlink(self, folder: str, name: str) -> None:
        """Remove a file, if it is there and ours to remove."""
        with suppress_and_log(f"remove {folder}/{name}", OSError), self.open(folder) as descriptor:
            if os.access(name, os.F_OK, dir_fd=descriptor, follow_symlinks=False):
                os.unlink(name, dir_fd=descriptor)

    def is_trusted(self, name: str, status: os.stat_result, folder: int) -> bool:
        """Tell whether a file is a plain one of somebody who may use the engine."""
        if stat.S_ISREG(status.st_mode) and self.access.allows(status, os.fstat(folder)):
            return True
        logger.info(
            "ignoring %r in the queue folder: it is no file of a user of the engine (uid %d)", name, status.st_uid
        )
        return False


def _make_folder(path: str, mode: int) -> None:
    """Make a folder that has its mode from the start. The umask is left alone, since all threads share it."""
    if os.path.lexists(path):
        return
    _make_folder(parent := os.path.dirname(path), 0o755)
    with opened(parent, os.O_RDONLY | os.O_DIRECTORY) as lock:
        try_lock(lock, timeout=_LOCK_TIMEOUT_S)  # A rename would replace an empty folder that another has just made.
        if not os.path.lexists(path):
            os.mkdir(draft := os.path.join(parent, f".draft-{os.urandom(4).hex()}"))
            try:
                os.chmod(draft, mode)
                os.rename(draft, path)
            except OSError:
                os.rmdir(draft)
                if not os.path.lexists(path):
                    raise


@contextmanager
def opened(name: str, flags: int, folder: int | None = None) -> Iterator[int]:
    """Yield a descriptor, and close it afterwards."""
    descriptor = os.open(name, flags, 0o644, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def is_fresh(status: os.stat_result) -> bool:
    """Tell whether a file has been renewed lately."""
    return abs(time.time() - status.st_mtime) < VOID_AFTER_S
