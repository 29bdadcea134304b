"""The folder that all users of a host share. Every version of the launcher uses these names:

    ./              locked while a launcher places a job
    watch-2/        locked by the one waiter that watches the host; its mtime is that waiter's heartbeat
    tickets/ID      a ticket, valid while it is locked and its mtime is fresh
    bells/ID        a FIFO that wakes the job's supervisor
    cancel/ID       asks the job's supervisor to cancel it
    activity/ID     how a running job is doing; see `postings`
    suspended/ID    says that a run's paused container holds no GPU
    deadlines/ID    when a running preemptible job's time is up
    usage-UID-…     what a user's jobs have used; see `usage`

The name of a ticket or a request may go on after a dot. Folders serve as the locks, so no lock file has an owner or a
umask. What other users put here is only data, and counts only if they may use the engine. Nothing here is needed for
safety, so where the folder cannot be used, each method logs that and does without.
"""

import fcntl
import os
import re
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from launcher.errors import logger, suppress_and_log
from launcher.host.files import try_lock
from launcher.scheduling import tickets
from launcher.scheduling.postings import Activity, Deadline, Postings, SuspensionNotice
from launcher.scheduling.shared_folder import FOREIGN, ID, EngineAccess, SharedFolder, is_fresh, opened
from launcher.scheduling.tickets import Ticket
from launcher.scheduling.usage import UsageFiles

TICKET_HEARTBEAT_S = 4.0

_TICKETS, _WAKE_FIFOS, _CANCEL, _WATCH = "tickets", "bells", "cancel", "watch-2"
_ACTIVITY, _SUSPENDED, _DEADLINES = "activity", "suspended", "deadlines"
_TICKET_NAME = re.compile(rf"{ID.pattern}(\..*)?")
_PLACING_TIMEOUT_S = 10.0
_MAX_TICKET_BYTES = 64 * 1024
_REASON_SUFFIX, _MAX_REASON_BYTES = ".reason", 1024


class CancelFile(NamedTuple):
    """A user's request to cancel a job, a sweep or one of its runs."""

    run_id: str
    uid: int
    made_at: float
    reason: str = ""


class QueueDir:
    """The shared folder. It keeps the tickets and the wake FIFO of one job. Threads may share one."""

    def __init__(self, path: str, access: EngineAccess) -> None:
        self.path = path
        self.problem: str | None = None
        """Why this user cannot queue here."""
        self._shared = SharedFolder(path, access)
        self.activity = Postings(self._shared, _ACTIVITY, Activity, must_be_fresh=True)
        self.suspended = Postings(self._shared, _SUSPENDED, SuspensionNotice, must_be_fresh=False)
        self.deadlines = Postings(self._shared, _DEADLINES, Deadline, must_be_fresh=False)
        self.usage = UsageFiles(self._shared)
        self._lock = threading.Lock()
        self._ticket_files: dict[str, int] = {}
        self._wake_fifo: int | None = None
        self._has_left = False
        self._make_folders()

    @contextmanager
    def placing(self) -> Iterator[None]:
        """Hold the lock that keeps launchers from choosing the same card. A frozen holder is passed by."""
        with ExitStack() as stack:
            with suppress_and_log("lock the queue folder", OSError):
                if not try_lock(stack.enter_context(self._shared.open("")), timeout=_PLACING_TIMEOUT_S):
                    logger.warning("another launcher keeps the queue folder locked; going on without the lock")
            yield

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Block until no other waiter watches the host, and hold that role."""
        with ExitStack() as stack:
            with suppress_and_log("become the watcher", OSError):
                fcntl.flock(stack.enter_context(self._shared.open(_WATCH)), fcntl.LOCK_EX)
            yield

    def watcher_heartbeat(self) -> None:
        """Show the other waiters that the watcher is at work."""
        with suppress_and_log("renew the watcher's heartbeat", OSError), self._shared.open(_WATCH) as folder:
            os.utime(folder)

    def is_watched(self) -> bool:
        """Tell whether some waiter watches the host."""
        with suppress_and_log("read the watcher's heartbeat", OSError), self._shared.open(_WATCH) as folder:
            return is_fresh(folder)
        return False

    def post(self, ticket: Ticket) -> bool:
        """Add or replace a ticket, and tell whether that worked. It appears whole and already locked."""
        with self._lock, suppress_and_log("post the ticket", OSError):
            if self._has_left:
                return False
            file = self._shared.write_locked(_TICKETS, ticket.id, tickets.encode(ticket))
            self._close_ticket(ticket.id)
            self._ticket_files[ticket.id] = file
            return True
        self.withdraw(ticket.id)
        return False

    def withdraw(self, ticket_id: str) -> None:
        """Remove a ticket of ours, if it is there."""
        with self._lock:
            self._shared.unlink(_TICKETS, ticket_id)
            self._close_ticket(ticket_id)

    def tickets(self) -> list[Ticket]:
        """Return the valid tickets of all users."""
        return self._shared.read_all(_TICKETS, _TICKET_NAME, _read_ticket)

    def listen(self, job_id: str, on_wake: Callable[[], object]) -> bool:
        """Make the job's wake FIFO, and call `on_wake` from a thread whenever somebody writes to it."""
        self._make_folders()  # They may have been cleaned away since we came.
        with self._lock, suppress_and_log("make the wake FIFO", OSError), self._shared.open(_WAKE_FIFOS) as folder:
            if self._has_left:
                return False
            self._shared.unlink(_WAKE_FIFOS, job_id)
            os.mkfifo(job_id, dir_fd=folder)
            fifo = os.open(job_id, os.O_RDWR | os.O_NOFOLLOW, dir_fd=folder)
            os.fchmod(fifo, 0o622)
            replaced, self._wake_fifo = self._wake_fifo, fifo
            if replaced is not None:
                os.write(replaced, b"!")  # This ends its thread.
            threading.Thread(target=self._read_wake_fifo, args=[fifo, on_wake], daemon=True).start()
            return True
        return False

    def heartbeat(self) -> bool:
        """Keep our tickets valid. Return False if one or our FIFO was removed, as by whatever cleans /var/tmp."""
        with self._lock, suppress_and_log("renew the ticket", OSError):
            for file in self._ticket_files.values():
                os.utime(file)
            files = (*self._ticket_files.values(), self._wake_fifo)
            return all(os.fstat(file).st_nlink for file in files if file is not None)
        return True

    def wake(self, job_id: str) -> bool:
        """Wake a job's supervisor, and tell whether it has one, be it frozen."""
        with suppress_and_log(f"wake the supervisor of {job_id}", OSError), self._shared.open(_WAKE_FIFOS) as folder:
            if ID.fullmatch(job_id) and stat.S_ISFIFO(os.lstat(job_id, dir_fd=folder).st_mode):
                with opened(job_id, os.O_WRONLY | FOREIGN, folder) as fifo:
                    if stat.S_ISFIFO(os.fstat(fifo).st_mode):
                        with suppress_and_log(f"write to the full FIFO of {job_id}", BlockingIOError):
                            os.write(fifo, b"!")
                        return True
        return False

    def request_cancel(self, run_id: str, reason: str = "") -> None:
        """Ask a job's supervisor to cancel it. The caller wakes that supervisor."""
        with suppress_and_log(f"ask for {run_id} to be cancelled", OSError), self._shared.open(_CANCEL) as folder:
            name = f"{run_id}.{os.urandom(8).hex()}"  # Anybody can have taken the plain name.
            if reason:  # A request is an empty file.
                with suppress_and_log("give the reason for a cancel", OSError):
                    self._shared.write(_CANCEL, name + _REASON_SUFFIX, reason.encode(errors="replace"))
            with opened(name, os.O_CREAT | os.O_EXCL, folder) as file:
                self._shared.access.mark(file)

    def withdraw_cancel(self, run_id: str) -> None:
        """Remove the requests to cancel a job. Those of other users stay."""
        for name in self._shared.names(_CANCEL):
            if name.partition(".")[0] == run_id:
                self._shared.unlink(_CANCEL, name)

    def cancel_requests(self) -> list[CancelFile]:
        """Return the valid requests, for any job."""
        requests = []
        with suppress_and_log("list the requests to cancel", OSError), self._shared.open(_CANCEL) as folder:
            for name in os.listdir(folder):
                with suppress_and_log(f"read the request to cancel {name!r}", OSError):
                    status = os.lstat(name, dir_fd=folder)
                    # A link could name a file of somebody who has asked for nothing.
                    if status.st_nlink == 1 and status.st_size == 0 and self._shared.is_trusted(name, status, folder):
                        reason = _read_reason(name + _REASON_SUFFIX, status.st_uid, folder)
                        requests.append(CancelFile(name.partition(".")[0], status.st_uid, status.st_mtime, reason))
        return requests

    def leave(self, job_id: str) -> None:
        """Remove all of the job's files here, whichever supervisor made them. Nothing is posted after this."""
        with self._lock:
            self._has_left = True
            for ticket_id in list(self._ticket_files):
                self._close_ticket(ticket_id)
        for folder in (_TICKETS, _WAKE_FIFOS, _ACTIVITY, _SUSPENDED, _DEADLINES):
            self._shared.unlink_all(folder, job_id)

    def _make_folders(self) -> None:
        try:
            for folder in ("", _WATCH, _TICKETS, _WAKE_FIFOS, _CANCEL):
                self._shared.make(folder)
                with self._shared.open(folder) as descriptor:
                    if folder and not os.access(".", os.W_OK, dir_fd=descriptor):
                        raise PermissionError(0, f"{folder}/ is not writable")
        except OSError as error:
            self.problem = f"cannot use {self.path} ({error.strerror})"

    def _read_wake_fifo(self, fifo: int, on_wake: Callable[[], None]) -> None:
        while os.read(fifo, 4096) and fifo == self._wake_fifo:
            on_wake()
        with self._lock:
            os.close(fifo)

    def _close_ticket(self, ticket_id: str) -> None:
        if ticket_id in self._ticket_files:
            os.close(self._ticket_files.pop(ticket_id))


def _read_ticket(name: str, file: int) -> Ticket | None:
    if not is_fresh(file) or try_lock(file, fcntl.LOCK_SH):
        return None
    ticket = tickets.decode(os.read(file, _MAX_TICKET_BYTES))
    return ticket if ticket.id == name.partition(".")[0] else None


def _read_reason(name: str, uid: int, folder: int) -> str:
    if os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False):
        with (
            suppress_and_log("read the reason for a cancel", OSError),
            opened(name, os.O_RDONLY | FOREIGN, folder) as file,
        ):
            if os.fstat(file).st_uid == uid and os.fstat(file).st_nlink == 1:
                return os.read(file, _MAX_REASON_BYTES).decode(errors="replace")
    return ""
