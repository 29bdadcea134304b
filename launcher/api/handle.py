"""A job that has been submitted."""

import select
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import suppress

from launcher.api import backend
from launcher.runs.log import LogReader, Stream
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record, State
from launcher.runs.store import History
from launcher.settings import Settings
from launcher.settings.load import settings_to_follow_jobs

_POLL_FIRST, _POLL_AT_MOST = 0.02, 0.5


class Handle:
    def __init__(
        self, record: Record, settings: Settings, link: socket.socket | None = None, tied: bool = False
    ) -> None:
        self.id = record.id
        self._first = record
        self._settings = settings
        self._backend = backend(record.backend)
        self._link = link
        self._tied = tied

    def __repr__(self) -> str:
        return f"<Handle {self.id} of {self._first.name!r}>"

    def __del__(self) -> None:
        if self._link:
            self._link.close()

    def record(self) -> Record:
        return self._backend.current(self.id, self._settings)

    @property
    def state(self) -> State:
        return self._backend.current(self.id, self._settings, with_runs=False).state

    def wait(self, timeout: float | None = None) -> Record:
        """The final record, once the job has ended and its container is gone. Raises TimeoutError."""
        for _ in self._until_over(timeout):
            pass
        return self.record()

    def cancel(self) -> Record:
        """Returns when the job is gone. For one that has ended already, it changes nothing."""
        self.interrupt(signal.SIGTERM)
        return self.wait()

    def interrupt(self, number: signal.Signals) -> None:
        """Cancel without waiting: SIGINT gives exit 130, SIGTERM 143, and SIGQUIT allows no grace."""
        if number not in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
            raise ValueError("a job is interrupted by SIGINT, SIGTERM or SIGQUIT")
        self._backend.cancel(self._first, self._settings, number)

    def logs(self, follow: bool = False) -> Iterator[tuple[Stream, bytes]]:
        """The job's output and the launcher's messages, in order; with `follow`, until the job ends."""
        reader = LogReader(RunFolder(self._settings.state_dir, self.id).log)
        for _ in self._until_over(None) if follow else ():
            yield from reader.frames()
        yield from reader.frames()

    def _until_over(self, timeout: float | None) -> Iterator[None]:
        """Yields whenever there may be news."""
        give_up = None if timeout is None else time.monotonic() + timeout
        pause = _POLL_FIRST
        while self._link or not self._is_over():
            yield
            left = None if give_up is None else give_up - time.monotonic()
            if left is not None and left <= 0:
                raise TimeoutError(f"job {self.id} has not ended")
            if self._link:
                self._listen(self._link, left)
            else:
                time.sleep(min(pause, left or pause))
                pause = min(1.2 * pause, _POLL_AT_MOST)

    def _listen(self, link: socket.socket, timeout: float | None) -> None:
        poller = select.poll()
        poller.register(link, select.POLLIN)
        with suppress(ConnectionError):
            if not poller.poll(None if timeout is None else timeout * 1000) or link.recv(65536):
                return
        link.close()
        self._link = None
        record = History(self._settings.state_dir).get(self.id, with_runs=False)
        if self._tied and record.active:
            self._tied = False  # Once: if somebody else has adopted it, each new link would break at once.
            self._link = self._backend.relink(record, self._settings)

    def _is_over(self) -> bool:
        record = self._backend.current(self.id, self._settings, with_runs=False)
        clearing_up = record.supervisor_pid and RunFolder(self._settings.state_dir, self.id).is_supervised()
        return not record.active and (record.sweep is not None or not clearing_up)


def find(name_or_id: str) -> Handle:
    """One of the caller's jobs, by id, by the start of one, or by name."""
    settings = settings_to_follow_jobs()
    return Handle(History(settings.state_dir).find(name_or_id), settings)


def active() -> list[Handle]:
    """The caller's jobs that wait or run. The newest is first, so that cancelling in this order starts none."""
    settings = settings_to_follow_jobs()
    return [Handle(record, settings) for record in reversed(unfinished(settings))]


def records(limit: int | None = None) -> list[Record]:
    """The caller's jobs on this host, newest first."""
    settings = settings_to_follow_jobs()
    unfinished(settings)
    return History(settings.state_dir).latest(limit)


def unfinished(settings: Settings) -> list[Record]:
    """The caller's active jobs. Those whose supervisor has died are adopted or closed on the way."""
    found = History(settings.state_dir).unfinished()
    fresh = (backend(record.backend).current(record.id, settings, with_runs=False) for record in found)
    return [record for record in fresh if record.active]
