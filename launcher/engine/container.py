"""One container from its start to its exit."""

import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from docker.errors import NotFound

from launcher.engine import SDK_ERRORS, Engine, asking, ledger, seconds
from launcher.runs.log import HEADER

Sink = Callable[[int, bytes], None]
"""Takes the number of a stream and bytes from it."""

_PATIENCE_ONCE_STOPPED = 5.0


@dataclass(frozen=True)
class Ending:
    code: int
    started_at: float | None
    """None if it never ran; the code then means nothing."""
    finished_at: float
    oom_killed: bool = False
    engine_was_away: bool = False


def ending_of(state: Mapping[str, Any], engine_was_away: bool) -> Ending | None:
    """From the engine's `State`. None where it does not know how the container ended.

    An engine that went down in the middle of a start says `exited` with code 0, and leaves the times in year 1.
    """
    started, finished = seconds(state["StartedAt"]), seconds(state["FinishedAt"])
    if state["Status"] == "created" or started < 0:
        return Ending(state["ExitCode"], None, time.time(), engine_was_away=engine_was_away)
    if finished < 0 and state["ExitCode"] == 0:
        return None
    return Ending(state["ExitCode"], started, max(started, finished), state["OOMKilled"], engine_was_away)


class Container:
    def __init__(self, engine: Engine, container_id: str) -> None:
        self.id = container_id
        self._engine = engine
        self._api = engine.api
        self._attached: Any = None
        self._told_to_stop = False

    def start(self, terminal: bool = False) -> socket.socket:
        """Returns the attached stream. Attaching first is the only way to get every byte as it was written."""
        with asking("start the container"):
            wanted = {"stream": 1, "stdout": 1, "stderr": 1, "stdin": int(terminal)}
            self._attached = self._api.attach_socket(self.id, params=wanted)
            self._api.start(self.id)
        stream: socket.socket = getattr(self._attached, "_sock", self._attached)
        stream.settimeout(None)
        return stream

    def replay(self, since: float, sink: Sink) -> None:
        """Follow the engine's own log from that time to the exit, where nobody was attached."""
        query = {"stdout": "1", "stderr": "1", "follow": "1", "since": f"{since:.9f}"}
        url = f"{self._api.base_url}/v{self._api.api_version}/containers/{self.id}/logs"
        # The SDK's `logs` mixes the two streams.
        with suppress(*SDK_ERRORS), self._api.get(url, params=query, stream=True) as response:
            for frame in _frames(response.raw.read) if response.ok else ():
                sink(*frame)

    def wait(self, sink: Sink) -> Ending | None:
        """None if the container is gone, or it was to be stopped and the engine has stayed away.

        Call it once the attached stream has ended. If the container outlived that, `sink` gets the rest.
        """
        away_since: float | None = None
        while not (away_since and self._told_to_stop and time.time() > away_since + _PATIENCE_ONCE_STOPPED):
            try:
                if away_since:
                    survived = self._api.inspect_container(self.id)["State"]["Running"]
                    self.replay(away_since, sink)
                    away_since = None if survived else away_since
                self._api.wait(self.id, timeout=None)
                self._engine.knock()
                state = self._api.inspect_container(self.id)["State"]
            except NotFound:
                return None
            except SDK_ERRORS:
                away_since = away_since or time.time()
                time.sleep(0.5)
                continue
            return ending_of(state, engine_was_away=bool(away_since))
        return None

    def stop(self, grace: int | None = None) -> bool:
        """False if the engine could not be told. It sends the SIGKILL itself, so that comes even if we die."""
        self._told_to_stop = True
        with suppress(*SDK_ERRORS):
            self._api.kill(self.id) if grace == 0 else self._api.stop(self.id, timeout=grace)
            return True
        return False

    def grace(self) -> int:
        """The seconds that `stop` allows by default."""
        with suppress(*SDK_ERRORS):
            return int(self._api.inspect_container(self.id)["Config"].get("StopTimeout") or 0)
        return 0

    def resize(self, columns: int, lines: int) -> None:
        with suppress(*SDK_ERRORS):
            self._api.resize(self.id, height=lines, width=columns)

    def remove(self) -> None:
        if self._attached:
            self._attached._response.close()
        ledger.remove(self._engine, self.id)


def copy_output(stream: socket.socket, sink: Sink) -> None:
    with suppress(OSError), stream, stream.makefile("rb", buffering=256 * 1024) as file:
        for frame in _frames(file.read):
            sink(*frame)


def _frames(read: Callable[[int], bytes]) -> Iterator[tuple[int, bytes]]:
    while len(header := read(HEADER.size)) == HEADER.size:
        stream, length = HEADER.unpack(header)
        yield stream, read(length)
