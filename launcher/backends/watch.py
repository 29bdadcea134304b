"""A `Watch` for any back end: it listens to a process that serves the job, and polls where there is none."""

import math
import select
import socket
import time
from collections.abc import Callable

from launcher.errors import LaunchError, suppress_and_log

_FIRST_POLL_S, _LONGEST_POLL_S = 0.02, 0.5


class LinkWatch:
    """Implements `Watch`. The other end of `link` sends a byte when the log has grown, and closes it when it is done.

    `relink` is called once if the link ends, and may give another. `is_busy` answers while there is no link.
    """

    def __init__(
        self,
        link: socket.socket | None = None,
        relink: Callable[[], socket.socket | None] | None = None,
        is_busy: Callable[[], bool] = lambda: False,
        gives_up_after: float = math.inf,
    ) -> None:
        self.gives_up_after = gives_up_after
        self._link = link
        self._relink = relink
        self._is_busy = is_busy
        self._pause = _FIRST_POLL_S

    def is_attached(self) -> bool:
        """Tell whether the link is open."""
        return self._link is not None

    def is_busy(self) -> bool:
        """Tell whether the back end is known to be at work on the job."""
        return self._link is not None or self._is_busy()

    def wait(self, timeout: float) -> None:
        """Block until the log or the record may have changed."""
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
        """Close the link."""
        if self._link:
            self._link.close()
            self._link = None


def _has_ended(link: socket.socket, timeout: float) -> bool:
    poller = select.poll()
    poller.register(link, select.POLLIN)
    with suppress_and_log("read from the job's process", ConnectionError):
        return bool(poller.poll(timeout * 1000)) and not link.recv(65536)
    return True
