"""The lock in a job's folder that shows its supervisor to be alive."""

import fcntl
import os
import threading
import time

from launcher.errors import suppress_and_log
from launcher.host.files import try_lock
from launcher.runs.paths import RunFolder, make_host_state

LOCK_HEARTBEAT_S = 15.0

_RESERVE_BYTES = 512 * 1024
_CLAIM_TIMEOUT_S = 0.1
"""`is_supervised` holds the lock for an instant."""


class SupervisorLock:
    """Held by a job's one supervisor.

    The file's mtime is when the job last had a supervisor. The file also takes up some disk space, which is given
    back when a full disk keeps the record from being saved.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._descriptor: int | None = None
        self._mutex = threading.Lock()
        self._renewed_at = -LOCK_HEARTBEAT_S
        self.last_heartbeat = 0.0
        """Of the supervisor before this one."""

    def acquire(self) -> bool:
        """Take the lock, and tell whether that worked."""
        make_host_state(self._folder.state_dir)
        self._folder.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._folder.lock, os.O_RDWR | os.O_CREAT, 0o600)
        if not try_lock(descriptor, timeout=_CLAIM_TIMEOUT_S):
            os.close(descriptor)
            return False
        replaced, self._descriptor = self._descriptor, descriptor
        if replaced is not None:
            os.close(replaced)
        self.last_heartbeat = os.fstat(descriptor).st_mtime
        return True

    def heartbeat(self) -> bool:
        """Renew the mtime if that is due. If the file has been deleted, make it again and return False."""
        with self._mutex:
            if self._descriptor is None:
                return True
            is_intact = self._folder.lock.exists()
            if not is_intact:
                self.acquire()
            if not is_intact or time.monotonic() >= self._renewed_at + LOCK_HEARTBEAT_S:
                self._renewed_at = time.monotonic()
                os.utime(self._descriptor)
            return is_intact

    def reserve_space(self) -> None:
        """Grow the lock file, so that there is space to free if the disk fills."""
        with self._mutex, suppress_and_log("reserve disk space for the record", OSError):
            if self._descriptor is not None:
                os.posix_fallocate(self._descriptor, 0, _RESERVE_BYTES)

    def free_space(self) -> None:
        """Truncate the lock file, so that the record can be saved on a full disk."""
        with self._mutex, suppress_and_log("free the reserved disk space", OSError):
            if self._descriptor is not None:
                os.ftruncate(self._descriptor, 0)

    def release(self) -> None:
        """Stop being the supervisor."""
        self.free_space()
        with self._mutex:
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None


def is_supervised(folder: RunFolder, pid: int | None = None) -> bool:
    """Tell whether a job has a supervisor. `pid` finds one whose lock file somebody has just deleted."""
    try:
        with folder.lock.open("rb") as lock:
            return not try_lock(lock.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return pid is not None and bool(_has_lock_open(pid, folder))


def is_supervisor(pid: int, folder: RunFolder) -> bool:
    """Tell whether a PID from a record is still the job's supervisor, and so may be sent a signal."""
    has_lock = _has_lock_open(pid, folder)
    return has_lock or (has_lock is None and os.stat(f"/proc/{pid}").st_uid == os.getuid() and is_supervised(folder))


def _has_lock_open(pid: int, folder: RunFolder) -> bool | None:
    """Look at a process's open files. Return None if we may not, as from a shell with another primary group."""
    try:
        os.readlink(f"/proc/{pid}/cwd")
        numbers = os.listdir(f"/proc/{pid}/fd")
    except PermissionError:
        return None
    except OSError:  # It has ended.
        return False
    for number in numbers:
        with suppress_and_log("look at an open file of the supervisor", OSError):
            path = os.readlink(f"/proc/{pid}/fd/{number}").removesuffix(" (deleted)")
            if path.endswith(f"/{folder.id}/{folder.lock.name}"):
                return True
    return False
