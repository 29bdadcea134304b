"""A handle on a job of another machine. Each method calls the same one there."""

import math
import os
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.api.handle import Handle, find_within
from launcher.errors import LaunchError
from launcher.remote.calls import on, remote_callable
from launcher.runs.log import Stream
from launcher.runs.record import Record, State
from launcher.runs.requests import Action

if TYPE_CHECKING:
    from launcher.remote.ssh import Tunnels

_CALL_LASTS_S = 10.0
"""So the host soon notices a client that is gone."""
_PORT_MESSAGE = r"(port \d+ is at http://127\.0\.0\.1:)(\d+)"


class RemoteHandle(Handle):
    """`wait` and `logs` outlast a broken link for as long as it takes, and go on where they were."""

    def __init__(self, host: str, record: Record) -> None:
        self.id = record.id
        self.name = record.name
        self.host = host
        self._host = host
        self._record = record
        self._tunnels: Tunnels | None = None

    def __del__(self) -> None:
        pass

    def record(self) -> Record:
        return on(self._host, _record)(self.id).with_host(self._host)

    @property
    def state(self) -> State:
        return self.record().state

    @property
    def metrics(self) -> dict[str, Any]:
        return self.record().metrics

    @property
    def debug_log(self) -> Path:
        """It stays on the host."""
        return Path(os.devnull)

    def wait(self, timeout: float | None = None) -> Record:
        give_up = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            left = max(give_up - time.monotonic(), 0)
            if record := on(self._host, _wait, patience_s=left)(self.id, min(left, _CALL_LASTS_S)):
                return record.with_host(self._host)
            if time.monotonic() >= give_up:
                raise TimeoutError(f"job {self.id} has not ended")

    def interrupt(self, number: signal.Signals) -> None:
        try:
            on(self._host, _interrupt, patience_s=0)(self.id, int(number))
        except LaunchError as error:  # From a signal handler, `logs` would take it for its own and try again.
            hint = f"The job goes on. `launch cancel {self.id}` stops it."
            raise LaunchError(error.exit_code, error.kind, error.message, hint) from None

    def logs(self, follow: bool = False, tail: int | None = None) -> Iterator[tuple[Stream, bytes]]:
        """While it follows a job, the job's ports come to this machine."""
        from launcher.remote.connection import Retry, UnreachableError

        position, retry, is_over = 0, Retry(math.inf if follow else 60), False
        with self.tunnels() as tunnels:

            def shown(stream: Stream, data: bytes) -> tuple[Stream, bytes]:
                has_ports = stream is Stream.MESSAGE and follow and self._record.active
                return stream, _with_our_ports(data, tunnels) if has_ports else data

            if tail is not None:  # Its pieces are not whole frames, so a break among them leaves no position.
                position, pieces = on(self._host, _tail)(self.id, tail)
                yield from (shown(*each) for each in pieces)
            while not is_over:
                try:
                    for position, stream, data in on(self._host, _frames)(self.id, position, follow):  # noqa: B020
                        if retry.reset():
                            tunnels.renew()
                        is_over = stream is None and position < 0
                        if stream:
                            yield shown(stream, data)
                except UnreachableError as error:
                    retry.wait(error)

    def tunnels(self) -> "Tunnels":
        """Return the job's tunnels, which end when its log has been followed."""
        from launcher.remote.ssh import Tunnels

        self._tunnels = self._tunnels or Tunnels(self._host)
        return self._tunnels

    def _change(self, action: Action, overrides: tuple[str, ...] = ()) -> Record:
        return on(self._host, _change)(self.id, action, overrides).with_host(self._host)


def _with_our_ports(message: bytes, tunnels: "Tunnels") -> bytes:
    text = message.decode(errors="replace")
    lines = [f"{start}{tunnels.open(int(port))}" for start, port in re.findall(_PORT_MESSAGE, text)]
    return "\n  ".join(lines).encode() or message


@remote_callable
def _record(job_id: str) -> Record:
    return find_within(job_id).record()


@remote_callable
def _wait(job_id: str, seconds: float) -> Record | None:
    try:
        return find_within(job_id).wait(seconds)
    except TimeoutError:
        return None


@remote_callable
def _interrupt(job_id: str, number: int) -> None:
    find_within(job_id).interrupt(signal.Signals(number))


@remote_callable
def _change(job_id: str, action: Action, overrides: tuple[str, ...]) -> Record:
    return find_within(job_id)._change(action, overrides)


@remote_callable
def _tail(job_id: str, lines: int) -> tuple[int, list[tuple[Stream, bytes]]]:
    """Return the position after a log's last lines, and those."""
    reader = find_within(job_id)._reader()
    pieces = list(reader.tail(lines))
    return reader.position, pieces


@remote_callable
def _frames(job_id: str, position: int, follow: bool) -> Iterator[tuple[int, Stream | None, bytes]]:
    """Yield frames, each with the position after it. Some have no stream, and the log's end has the position -1."""
    handle = find_within(job_id)
    reader = handle._reader(position)
    if position:  # So that a client whose link has broken opens its tunnels at once.
        yield position, None, b""
    try:
        for stream, data in handle._frames(reader, _CALL_LASTS_S if follow else None, None):
            yield reader.position, stream, data
    except TimeoutError:
        yield reader.position, None, b""
    else:
        yield -1, None, b""
