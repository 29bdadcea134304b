"""Tells whether a file in the shared queue folder comes from somebody who may use the engine.

Any account can write to that folder, but only these people can start or stop a job by other means too.
"""

import os
import pwd
import stat
import struct
import time

from launcher.errors import suppress_and_log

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
