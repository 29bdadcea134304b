"""What the API needs of a back end, and the watch through which it follows a job.

Each back end writes a run's log, and keeps its record in the history.
"""

import math
import select
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from launcher.errors import LaunchError, suppress_and_log
from launcher.job import Job
from launcher.runs.record import Record, StopReason
from launcher.runs.requests import Request
from launcher.runs.submission import Preview, Submission
from launcher.settings import Settings

if TYPE_CHECKING:
    from launcher.runtime.docker.process import Process


_FIRST_POLL_S, _LONGEST_POLL_S = 0.02, 0.5


class Watch:
    """Listens to the process that serves a job, and polls where there is none.

    That process sends a byte on `link` when the log has grown, and closes it when it is done. `relink` is called once
    if the link ends, and may give another. `is_busy` answers while there is no link.
    """

    def __init__(
        self,
        link: socket.socket | None = None,
        relink: Callable[[], socket.socket | None] | None = None,
        is_busy: Callable[[], bool] = lambda: False,
        gives_up_after: float = math.inf,
    ) -> None:
        self.gives_up_after = gives_up_after
        """Seconds for which a follower waits for a back end that cannot reconcile the job, or stop it."""
        self._link = link
        self._relink = relink
        self._is_busy = is_busy
        self._pause = _FIRST_POLL_S

    def is_attached(self) -> bool:
        """Tell whether the process that serves the job reports to us, so that the record need not be read."""
        return self._link is not None

    def is_busy(self) -> bool:
        """Tell whether the back end is still at work on the job. It may be cleaning up after the job's end."""
        return self._link is not None or self._is_busy()

    def wait(self, timeout: float) -> None:
        """Block until the log or the record may have changed, for that long at most."""
        if self._link is None:
            time.sleep(min(self._pause, timeout))
            self._pause = min(1.2 * self._pause, _LONGEST_POLL_S)
        elif _has_ended(self._link, timeout):
            self.close()
            # Only once: if somebody else serves the job now, each new link would end at once.
            relink, self._relink = self._relink, None
            with suppress_and_log("connect to the job again", LaunchError):
                self._link = relink() if relink else None

    def close(self) -> None:
        """Stop watching. A tied job is cancelled."""
        if self._link:
            self._link.close()
            self._link = None


def _has_ended(link: socket.socket, timeout: float) -> bool:
    poller = select.poll()
    poller.register(link, select.POLLIN)
    with suppress_and_log("read from the job's process", ConnectionError):
        return bool(poller.poll(timeout * 1000)) and not link.recv(65536)
    return True


class Backend(Protocol):
    """A place where jobs run."""

    def with_time_limit(self, job: Job, settings: Settings) -> Job:
        """Return the job with the site's longest time limit if it has none. Raise if it asks for more."""

    def prepare(self, submission: Submission) -> Preview:
        """Return the request that `submit` would make now. This is the dry run: it starts and records nothing."""

    def submit(self, submission: Submission, secrets: Mapping[str, str]) -> Watch:
        """Return once the job has a record, or raise the refusal. `secrets` adds to the caller's environment."""

    def reconcile(self, record: Record, settings: Settings, release_held: bool = False) -> None:
        """Bring a job's stored record into line with what has happened, and see that the job goes on.

        It may start and stop containers. It raises if the record may still be out of date. With `release_held`,
        runs that were held after a long time without a supervisor go on too.
        """

    def cancel(self, record: Record, settings: Settings, reason: StopReason, force: bool = False) -> None:
        """Ask a job, a sweep or one of its runs to stop, without waiting for its end. `force` allows no grace."""

    def change(self, record: Record, settings: Settings, change: Request) -> None:
        """Hold, release, update, suspend or resume a job, a sweep or a run. Return once its record shows that."""

    def watch(self, record: Record, settings: Settings) -> Watch:
        """Return a watch on a job that was submitted earlier."""

    def start_process(self, record: Record, command: Sequence[str], terminal: bool) -> "Process":
        """Start a command in the container of a job or a run. Raise unless that is running."""
