"""Joins the viewer's terminal to a container's."""

import os
import select
import socket
import termios
import tty
from collections.abc import Callable

from msgspec import Struct

from launcher.errors import LaunchError, suppress_and_log
from launcher.runtime.docker.container import Container

_RESIZE_POLL_S = 0.2


class Session(Struct, frozen=True):
    """The terminal that a shell, or a job of `launch -i`, takes over."""

    terminal: int
    idle: float | None
    """Seconds of silence after which it is stopped."""


def join_terminal(
    terminal: int, container: Container, on_traffic: Callable[[], None], on_output: Callable[[bytes], None]
) -> None:
    """Pass bytes both ways until the container ends. `on_output` gets what it shows, also once the terminal is lost."""
    lines = PlainLineEnds(on_output)
    with container.take_terminal() as stream:
        with suppress_and_log("use the terminal", OSError, termios.error):
            cooked = termios.tcgetattr(terminal)
            tty.setraw(terminal, termios.TCSANOW)
            try:
                _relay(terminal, stream, container, on_traffic, lines.write)
            finally:
                termios.tcsetattr(terminal, termios.TCSADRAIN, cooked)
        while data := stream.recv(65536):
            lines.write(data)
    lines.flush()


class PlainLineEnds:
    """Takes out the carriage return that a terminal puts before each line feed, wherever the pieces happen to end."""

    def __init__(self, sink: Callable[[bytes], None]) -> None:
        self._sink = sink
        self._held = b""

    def write(self, data: bytes) -> None:
        """Pass a piece on, except for a carriage return at its end."""
        data, self._held = self._held + data, b"\r" if data.endswith(b"\r") else b""
        if data := data.removesuffix(self._held).replace(b"\r\n", b"\n"):
            self._sink(data)

    def flush(self) -> None:
        """Pass on what is held back, once the output has ended."""
        if self._held:
            self._sink(self._held)


def _relay(
    terminal: int,
    stream: socket.socket,
    container: Container,
    on_traffic: Callable[[], None],
    on_output: Callable[[bytes], None],
) -> None:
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
                    on_output(data)
                    screen.write(data)
                    screen.flush()
                else:
                    stream.sendall(data)
                on_traffic()
