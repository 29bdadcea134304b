"""The folder that all users of a host share: tickets, bells, requests to cancel, and two locks.

    ./              locked while a launcher places a job
    watch/          locked by the one waiter that watches the host; its mtime is that waiter's pulse
    tickets/ID      a ticket, valid while it is locked and its mtime is fresh
    bells/ID        a FIFO that wakes the ticket's owner
    cancel/ID       asks the job's supervisor to cancel it

Folders serve as the locks, so no lock file has an owner or a umask. What other users put here is only data.
Nothing here is needed for safety, so where the folder cannot be used, each method does without.
"""

import fcntl
import json
import os
import re
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import msgspec

from launcher.job import MAX_RUNS
from launcher.scheduling.policy import Ticket

HEARTBEAT = 3.0
VOID_AFTER = 5 * HEARTBEAT

_PLACING_PATIENCE = 10.0
_MAX_TICKET_BYTES = 64 * 1024
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FOREIGN = os.O_NOFOLLOW | os.O_NONBLOCK
_ID = re.compile(r"[\w-]{1,64}")
_umask_lock = threading.Lock()


class CancelRequest(NamedTuple):
    uid: int
    made_at: float


class QueueDir:
    def __init__(self, path: str) -> None:
        self.path = path
        self.problem: str | None = None
        """Why this user cannot queue here."""
        self._posted: dict[str, int] = {}
        self._make_folders()

    def _make_folders(self) -> None:
        try:
            for folder in ("", "watch", "tickets", "bells", "cancel"):
                if not os.path.lexists(path := os.path.join(self.path, folder).rstrip("/")):
                    _make_for_all(path)
                with self._folder(folder) as descriptor:
                    if folder and not os.access(".", os.W_OK, dir_fd=descriptor):
                        raise PermissionError(0, f"{folder}/ is not writable")
        except OSError as error:
            self.problem = f"cannot use {self.path} ({error.strerror})"

    @contextmanager
    def placing(self) -> Iterator[None]:
        """Keeps launchers from choosing the same card and having to withdraw. A frozen holder is passed by."""
        with ExitStack() as stack:
            with suppress(OSError):
                lock = stack.enter_context(self._folder(""))
                give_up = time.monotonic() + _PLACING_PATIENCE
                while not _try_lock(lock, fcntl.LOCK_EX) and time.monotonic() < give_up:
                    time.sleep(0.01)
            yield

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Blocks until no other waiter watches."""
        with ExitStack() as stack:
            with suppress(OSError):
                fcntl.flock(stack.enter_context(self._folder("watch")), fcntl.LOCK_EX)
            yield

    def pulse(self) -> None:
        with suppress(OSError), self._folder("watch") as folder:
            os.utime(folder)

    def is_watched(self) -> bool:
        with suppress(OSError), self._folder("watch") as folder:
            return _is_fresh(os.fstat(folder))
        return False

    def post(self, ticket: Ticket) -> bool:
        """Put up or replace our ticket. It appears whole and already locked."""
        draft = f".{ticket.id}"
        with suppress(OSError), self._folder("tickets") as folder, ExitStack() as undo:
            file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder)
            undo.callback(os.close, file)
            undo.callback(os.unlink, draft, dir_fd=folder)
            fcntl.flock(file, fcntl.LOCK_EX)
            os.fchmod(file, 0o644)
            os.write(file, json.dumps(msgspec.to_builtins(ticket)).encode())
            os.rename(draft, ticket.id, src_dir_fd=folder, dst_dir_fd=folder)
            undo.pop_all()
            self._release(ticket.id)
            self._posted[ticket.id] = file
            return True
        self.withdraw(ticket.id)
        return False

    def heartbeat(self) -> bool:
        """False if our ticket has been removed, as by whatever cleans /var/tmp."""
        intact = True
        for file in self._posted.values():
            with suppress(OSError):
                os.utime(file)
                intact &= os.fstat(file).st_nlink > 0
        return intact

    def withdraw(self, ticket_id: str) -> None:
        self._unlink("tickets", ticket_id)
        self._release(ticket_id)

    def tickets(self) -> list[Ticket]:
        with suppress(OSError), self._folder("tickets") as folder:
            found = (_read_ticket(name, folder) for name in os.listdir(folder) if _ID.fullmatch(name))
            return [ticket for ticket in found if ticket]
        return []

    def hang_bell(self, ticket_id: str) -> int | None:
        """A descriptor that becomes readable when somebody rings."""
        self._make_folders()  # They may have been cleaned away since we came.
        with suppress(OSError), self._folder("bells") as folder:
            self._unlink("bells", ticket_id)
            os.mkfifo(ticket_id, dir_fd=folder)
            bell = os.open(ticket_id, os.O_RDWR | _FOREIGN, dir_fd=folder)
            os.fchmod(bell, 0o622)
            return bell
        return None

    def ring(self, ticket_id: str) -> bool:
        """Whether somebody is there, awake or frozen."""
        with suppress(OSError), self._folder("bells") as folder:
            if _ID.fullmatch(ticket_id) and stat.S_ISFIFO(os.lstat(ticket_id, dir_fd=folder).st_mode):
                with _opened(ticket_id, os.O_WRONLY | _FOREIGN, folder) as bell:
                    if stat.S_ISFIFO(os.fstat(bell).st_mode):
                        with suppress(BlockingIOError):
                            os.write(bell, b"!")
                        return True
        return False

    def ask_to_cancel(self, run_id: str) -> None:
        with suppress(OSError), self._folder("cancel") as folder:
            os.close(os.open(run_id, os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder))

    def stop_asking(self, run_id: str) -> None:
        self._unlink("cancel", run_id)

    def asked_to_cancel(self) -> dict[str, CancelRequest]:
        """By id."""
        with suppress(OSError), self._folder("cancel") as folder:
            files = {name: os.lstat(name, dir_fd=folder) for name in os.listdir(folder)}
            return {name: CancelRequest(file.st_uid, file.st_mtime) for name, file in files.items()}
        return {}

    def clear(self, ticket_id: str) -> None:
        """Take down all that a supervisor of ours, dead or alive, has put up."""
        self.withdraw(ticket_id)
        self._unlink("tickets", f".{ticket_id}")
        self._unlink("bells", ticket_id)
        self.stop_asking(ticket_id)

    def _release(self, ticket_id: str) -> None:
        if ticket_id in self._posted:
            os.close(self._posted.pop(ticket_id))

    def _unlink(self, folder: str, name: str) -> None:
        with suppress(OSError), self._folder(folder) as descriptor:
            os.unlink(name, dir_fd=descriptor)

    @contextmanager
    def _folder(self, name: str) -> Iterator[int]:
        with _opened(self.path, _FOLDER) as root, _opened(name or ".", _FOLDER, root) as folder:
            yield folder


def _make_for_all(path: str) -> None:
    """In one step: a later chmod would leave a moment in which other users find it closed."""
    with _umask_lock:
        umask = os.umask(0)
        try:
            os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
            with suppress(FileExistsError):
                os.mkdir(path, 0o1777)
        finally:
            os.umask(umask)


@contextmanager
def _opened(name: str, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(name, flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, kind: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        return True
    return False


def _is_fresh(status: os.stat_result) -> bool:
    return abs(time.time() - status.st_mtime) < VOID_AFTER


def _read_ticket(name: str, folder: int) -> Ticket | None:
    with suppress(OSError, ValueError, RecursionError, msgspec.MsgspecError):
        with _opened(name, os.O_RDONLY | _FOREIGN, folder) as file:
            status = os.fstat(file)
            if not stat.S_ISREG(status.st_mode) or not _is_fresh(status) or _try_lock(file, fcntl.LOCK_SH):
                return None
            ticket = msgspec.convert(json.loads(os.read(file, _MAX_TICKET_BYTES)), Ticket)
        demand = ticket.demand
        sane = min(demand.count, demand.cpus, demand.ram_mib, demand.share_mib or 0) >= 0
        if sane and ticket.id == name and 0 < ticket.runs <= MAX_RUNS and len(set(demand.pool)) == len(demand.pool):
            return ticket
    return None
