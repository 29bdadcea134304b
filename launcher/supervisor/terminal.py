"""Joins the viewer's terminal to a container's."""

import os
import select
import socket
import termios
import tty
from collections.abc import Callable

from msgspec import Struct

from launcher.errors import LaunchError, suppress_and_log
from launcher.runtime.interface import Container

_RESIZE_POLL_S = 0.2


class Session(Struct, frozen=True):
    """The terminal that a `launch shell` takes over."""

    terminal: int
    idle: float | None
    """Seconds of silence after which it is stopped."""


def join_terminal(terminal: int, container: Container, on_traffic: Callable[[], None]) -> None:
    """Pass bytes both ways until either side ends. Nothing is logged: people type secrets into shells."""
    with container.take_terminal() as stream:
        cooked = termios.tcgetattr(terminal)
        tty.setraw(terminal, termios.TCSANOW)
        try:
            _relay(terminal, stream, container, on_traffic)
        finally:
            termios.tcsetattr(terminal, termios.TCSADRAIN, cooked)


def _relay(terminal: int, stream: socket.socket, container: Container, on_traffic: Callable[[], None]) -> None:
    size = None
    with open(terminal, "wb", closefd=False) as screen:
        while True:
            # SIGWINCH goes to the terminal's own session, which we have left.
            ready = select.select([terminal, stream.fileno()], [], [], _RESIZE_POLL_S if size else 0)[0]
            if size != (size := os.get_terminal_size(terminal)):
                with suppress_and_log("resize the container's terminal", LaunchError):
                    container.resize(*size)
            for source in ready:
                data = stream.recv(65536) if source != terminal else os.read(terminal, 4096)
                if not data:
                    return
                if source != terminal:
                    screen.write(data)
                    screen.flush()
                else:
                    stream.sendall(data)
                on_traffic()
