"""All that can wake a supervisor: signals, its threads, its bell, and the end of its viewer."""

import json
import os
import select
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import msgspec

from launcher.errors import Exit, LaunchError
from launcher.supervisor import ANSWER, Order


class Cancelled(BaseException):
    """Breaks into a blocking step such as a pull."""


class Inbox:
    def __init__(self) -> None:
        self.cancel: int | None = None
        """The exit code of the first request to cancel."""
        self.kill = False
        self.bell: int | None = None
        self._link = socket.socket(fileno=0)
        self._answered = False
        self._interruptible = False
        self._woken, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def read_order(self) -> Order | None:
        with suppress(OSError), self._link.makefile("rb") as file:
            if (line := file.readline()).endswith(b"\n"):
                return msgspec.convert(json.loads(line), Order)
        return None

    def answer(self, refusal: LaunchError | None = None) -> None:
        with suppress(OSError):
            self._link.sendall(b"\n" + ANSWER + json.dumps(refusal.args if refusal else []).encode() + b"\n")
        self._answered = True

    def tie_to_viewer(self) -> None:
        """Cancel when the viewer's end of the link closes."""

        def wait() -> None:
            with suppress(OSError):
                self._link.recv(1)
            os.kill(os.getpid(), signal.SIGTERM)

        threading.Thread(target=wait, daemon=True).start()

    def nudge_viewer(self) -> None:
        with suppress(OSError):
            if self._answered:
                self._link.send(b"!", socket.MSG_DONTWAIT)

    def release_viewer(self) -> None:
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_WR)

    def hang_bell(self, bell: int | None) -> None:
        if self.bell is not None:
            os.close(self.bell)
        self.bell = bell

    @property
    def has_lost_bell(self) -> bool:
        return self.bell is not None and os.fstat(self.bell).st_nlink == 0

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._waker, b"!")

    def sleep(self, seconds: float) -> bool:
        """True if the bell rang."""
        sources = [source for source in (self._woken, self.bell) if source is not None]
        ready = select.select(sources, [], [], max(seconds, 0))[0]
        for source in ready:
            with suppress(BlockingIOError):
                os.read(source, 4096)
        return self.bell in ready

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A request to cancel raises Cancelled in the main thread, once."""
        self._interruptible = True
        try:
            if self.cancel:
                raise Cancelled
            yield
        finally:
            self._interruptible = False

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number in (signal.SIGUSR1, signal.SIGHUP):
            return
        self.cancel = self.cancel or (Exit.INTERRUPTED if number == signal.SIGINT else Exit.TERMINATED)
        self.kill |= number == signal.SIGQUIT
        if self._interruptible:
            self._interruptible = False
            raise Cancelled
