"""Lets as many launches load at a time as there are cores.

Sixty that load side by side are all ready at the same late moment, and the GPUs stand idle until then. In turns, the
first jobs run while the rest load. A place is a name among Linux's abstract sockets, so it ends with its holder.
"""

import errno
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

PATIENCE = 5.0
"""Seconds for which one holder is waited for. It may be frozen, and nothing but speed rests on this."""
_REFUSALS = 100


@contextmanager
def startup_slot(name: str, places: int) -> Iterator[None]:
    """A process that is forked inside holds the place too, until both have left."""
    names = [f"\0{name}/{number}" for number in range(places)]
    with socket.socket(socket.AF_UNIX) as place:
        with suppress(OSError):
            _enter(place, names)
        yield


def _enter(place: socket.socket, names: list[str]) -> None:
    refusals = 0
    while not any(_take(place, each) for each in names) and refusals < _REFUSALS:
        try:
            _await_end_of(names[os.getpid() % len(names)])
        except ConnectionRefusedError:  # The holder has just left, or only just come.
            refusals += 1
            time.sleep(0.01)


def _take(place: socket.socket, name: str) -> bool:
    try:
        place.bind(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    place.listen(socket.SOMAXCONN)
    return True


def _await_end_of(name: str) -> None:
    """The holder accepts nobody, so a connection stays silent until its end resets it. Raises if none comes."""
    with socket.socket(socket.AF_UNIX) as waiter, suppress(ConnectionResetError):
        waiter.settimeout(PATIENCE)
        waiter.connect(name)
        waiter.recv(1)
