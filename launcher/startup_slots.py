"""Lets as many launches load at a time as there are cores.

Sixty that load side by side are all ready at the same late moment, and the GPUs stand idle until then. In turns, the
first jobs run while the rest load. A slot is a name among Linux's abstract sockets, so it ends with its holder.
"""

import errno
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

HOLDER_TIMEOUT_S = 5.0
"""Seconds for which one holder is waited for. It may be frozen, and nothing but speed rests on this."""
_REFUSALS = 100


@contextmanager
def startup_slot(name: str, slots: int) -> Iterator[int]:
    """Wait for a free slot, and hold it. A child that inherits the descriptor holds it too, until both close it."""
    names = [f"\0{name}/{number}" for number in range(slots)]
    with socket.socket(socket.AF_UNIX) as slot:
        try:
            _enter(slot, names)
        except OSError as error:
            # Imported here, since `logging` would delay every launch.
            from launcher.errors import logger

            logger.info("going on without a start-up slot: %s", error)
        yield slot.fileno()


def _enter(slot: socket.socket, names: list[str]) -> None:
    refusals = 0
    while not any(_take(slot, each) for each in names) and refusals < _REFUSALS:
        try:
            _await_end_of(names[os.getpid() % len(names)])
        except ConnectionRefusedError:  # The holder has just left, or only just come.
            refusals += 1
            time.sleep(0.01)


def _take(slot: socket.socket, name: str) -> bool:
    try:
        slot.bind(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    slot.listen(socket.SOMAXCONN)
    return True


def _await_end_of(name: str) -> None:
    """Wait until a slot's holder is gone. It accepts nobody, so only its end resets a connection."""
    with socket.socket(socket.AF_UNIX) as waiter:
        waiter.settimeout(HOLDER_TIMEOUT_S)
        waiter.connect(name)
        try:
            waiter.recv(1)
        except ConnectionResetError:
            return
