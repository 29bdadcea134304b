"""Safe access to the folder that all users of a host share. What other users put there is only data.

Any account can write to that folder. A file counts only if its owner may use the engine, since only those people can
start or stop a job by other means too.
"""

import fcntl
import os
import pwd
import re
import stat
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from msgspec import MsgspecError

from launcher.errors import logger, suppress_and_log
from launcher.host.files import try_lock

T = TypeVar("T")

VOID_AFTER_S = 15.0
"""A file that its owner has not renewed for so long counts no more."""
FOREIGN = os.O_NOFOLLOW | os.O_NONBLOCK
"""The flags for opening a file that somebody else has made."""
ID = re.compile(r"[\w-]{1,64}")

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_LOCK_TIMEOUT_S = 1.0

_REMEMBER_S = 5.0
# A POSIX ACL as Linux stores it: a version, then a tag, permissions and an id for each entry (posix_acl_xattr.h).
_ACL_ATTRIBUTE = "system.posix_acl_access"
_ACL_ENTRY = struct.Struct("<HHI")
_ACL_USER, _ACL_OWNING_GROUP, _ACL_GROUP = 2, 4, 8
_ACL_WRITE = 2


class EngineAccess:
    """Who may write to the engine's socket. An engine without a socket is open to every local account."""

    def __init__(self, socket_path: str | None) -> None:
        self._socket_path = socket_path
        self._uids: set[int] = {0, os.getuid()}
        self._gids: set[int] = set()
        self._is_open = socket_path is None
        self._read_at = -_REMEMBER_S
        self._members: dict[int, bool] = {}

    def mark(self, descriptor: int) -> None:
        """Give a new file the engine's group. Only a member can, so the file proves it without a user database."""
        self._refresh()
        for gid in self._gids & {os.getgid(), *os.getgroups()}:
            with suppress_and_log("give a file the engine's group", OSError):
                os.fchown(descriptor, -1, gid)
                return

    def allows(self, file: os.stat_result, folder: os.stat_result) -> bool:
        """Tell whether the owner of a file in that folder may use the engine."""
        self._refresh()
        if self._is_open or file.st_uid in self._uids:
            return True
        if file.st_gid in self._gids and not folder.st_mode & stat.S_ISGID:
            return True
        # A folder with the setgid bit gives its group to anybody's file, so there the user database decides.
        members = self._members
        if file.st_uid not in members:
            members[file.st_uid] = bool(self._gids & _groups_of(file.st_uid))
        return members[file.st_uid]

    def _refresh(self) -> None:
        """Read the socket's permissions again. While the engine is down, the last ones hold."""
        if self._socket_path is None or time.monotonic() < self._read_at + _REMEMBER_S:
            return
        with suppress_and_log("read the permissions of the engine's socket", OSError):
            status = os.stat(self._socket_path)
            writers = _acl_writers(self._socket_path) if status.st_mode & stat.S_IWGRP else []
            self._uids = {0, os.getuid(), status.st_uid, *(number for tag, number in writers if tag == _ACL_USER)}
            self._gids = {number if tag == _ACL_GROUP else status.st_gid for tag, number in writers if tag != _ACL_USER}
            self._is_open = bool(status.st_mode & stat.S_IWOTH)
        self._read_at, self._members = time.monotonic(), {}


def _acl_writers(path: str) -> list[tuple[int, int]]:
    """Return the tag and id of each user and group that may write. Without an ACL, that is the file's group."""
    if _ACL_ATTRIBUTE not in os.listxattr(path):
        return [(_ACL_OWNING_GROUP, 0)]
    entries = _ACL_ENTRY.iter_unpack(os.getxattr(path, _ACL_ATTRIBUTE)[4:])
    tags = (_ACL_USER, _ACL_OWNING_GROUP, _ACL_GROUP)
    return [(tag, number) for tag, permissions, number in entries if tag in tags and permissions & _ACL_WRITE]


def _groups_of(uid: int) -> set[int]:
    with suppress_and_log(f"look up user {uid}", KeyError):
        user = pwd.getpwuid(uid)
        return set(os.getgrouplist(user.pw_name, user.pw_gid))
    return set()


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

    def read_all(self, folder: str, names: re.Pattern[str], read: Callable[[str, int], T | None]) -> list[T]:
        """Return what `read` makes of the name and descriptor of each trusted file. What it cannot read is left out."""
        found = []
        if wanted := list(filter(names.fullmatch, self.names(folder))):
            with suppress_and_log(f"open {self.path}/{folder}", OSError), self.open(folder) as parent:
                for name in wanted:
                    with (
                        suppress_and_log(f"read {folder}/{name}", OSError, ValueError, MsgspecError, RecursionError),
                        opened(name, os.O_RDONLY | FOREIGN, parent) as file,
                    ):
                        if self.is_trusted(name, os.fstat(file), parent) and (value := read(name, file)):
                            found.append(value)
        return found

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


def is_fresh(file: int) -> bool:
    """Tell whether a file has been renewed lately."""
    return abs(time.time() - os.fstat(file).st_mtime) < VOID_AFTER_S
