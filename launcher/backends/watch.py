"""Tells a follower when to look at a job's log and record again, on any back end."""

import math
import select
import socket
import time
from collections.abc import Callable

from launcher.errors import LaunchError, suppress_and_log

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
