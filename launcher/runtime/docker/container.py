"""One Docker container, from its start to its exit."""

import math
import os
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

from launcher.errors import LaunchError, suppress_and_log
from launcher.runs.log import HEADER
from launcher.runtime.docker.client import CHANGE_TIMEOUT_S, ApiError, Client, Response, parse_time, translate_errors
from launcher.runtime.errors import EngineDownError, container_gone
from launcher.runtime.interface import ContainerExit, OutputSink
from launcher.values import replace

_POLL_S = 0.2


def exit_of(state: Mapping[str, Any]) -> ContainerExit | None:
    """Read the `State` of a container that does not run. Return None if the engine does not know how it ended.

    An engine that went down in the middle of a start says `exited` with code 0, and leaves the times in year 1.
    """
    started, finished = parse_time(state["StartedAt"]), parse_time(state["FinishedAt"])
    if state["Status"] == "created" or started < 0:
        return ContainerExit(state["ExitCode"], None, time.time())
    if finished < 0 and state["ExitCode"] == 0:
        return None
    return ContainerExit(state["ExitCode"], started, max(started, finished), state["OOMKilled"])


class Container:
    """One container. Other threads may use it while one follows it.

    Output comes from a stream that is attached before the start, which is the only way to get every byte as it was
    written. Where there is no such stream, or it breaks, the rest comes from the engine's own log.
    """

    def __init__(
        self,
        client: Client,
        container_id: str,
        output_since: float,
        outlives_engine: bool,
        on_start_error: Callable[[LaunchError], LaunchError],
    ) -> None:
        self._client = client
        self._id = container_id
        self._path = f"/containers/{container_id}"
        self._outlives_engine = outlives_engine
        self._on_start_error = on_start_error
        self._interactive = False
        self._attached: Response | None = None
        self._output_until = output_since
        """The time up to which the output has been passed on."""
        self._stream_ended_at = -math.inf
        """When the last stream ended in good order. It held all output if the container had exited by then."""
        self._output_has_gap = False
        self._engine_was_down = False

    def start(self, interactive: bool = False) -> None:
        """Attach to the container and start it."""
        self._interactive = interactive
        try:
            with translate_errors("start the container"):
                wanted = {"stream": 1, "stdout": 1, "stderr": 1, "stdin": int(interactive)}
                self._attached = self._client.open("POST", f"{self._path}/attach", wanted, upgrade=True)
                self._client.call("POST", f"{self._path}/start", timeout=CHANGE_TIMEOUT_S)
        except LaunchError as error:
            raise self._on_start_error(error) from error.__cause__

    def take_terminal(self) -> socket.socket:
        """Return the two-way stream of a container that was started as interactive."""
        assert self._attached
        self._attached.socket.settimeout(None)
        return self._attached.socket

    def resize(self, columns: int, lines: int) -> None:
        """Set the size of the container's terminal."""
        with translate_errors("resize the container's terminal"):
            self._client.call("POST", f"{self._path}/resize", {"h": lines, "w": columns})

    def follow(self, sink: OutputSink) -> ContainerExit:
        """Pass on the container's output until it exits. After an error, a new call goes on where this one ended."""
        try:
            with translate_errors("follow the container", is_prompt=False):
                if self._attached and not self._interactive:
                    self._read_attached(sink)
                ended = self._read_log_until_exit(sink)
                return replace(ended, engine_restarted=self._has_engine_restarted(ended.started_at or math.inf))
        except EngineDownError:
            self._engine_was_down = True
            raise

    def variables(self) -> dict[str, str]:
        """Return the container's environment, secrets included."""
        with translate_errors("inspect the container"):
            return dict(each.partition("=")[::2] for each in self._client.inspect(self._id)["Config"]["Env"] or ())

    def cpu_seconds(self) -> float | None:
        """Return the CPU time that the container has used, or None if the engine has no cgroup to count it."""
        with translate_errors("read the container's CPU time", is_prompt=False):
            stats = self._client.call("GET", f"{self._path}/stats", {"stream": 0, "one-shot": 1})
        nanoseconds = (stats or {}).get("cpu_stats", {}).get("cpu_usage", {}).get("total_usage")
        return nanoseconds / 1e9 if nanoseconds else None

    def ram_mib(self) -> int | None:
        """Return the RAM that the container uses and could not give up, or None if the engine does not count it."""
        with translate_errors("read the container's memory"):
            stats = self._client.call("GET", f"{self._path}/stats", {"stream": 0, "one-shot": 1})
        memory = (stats or {}).get("memory_stats", {})
        used = memory.get("usage")
        return int(used - memory.get("stats", {}).get("inactive_file", 0)) // 2**20 if used else None

    def is_paused(self) -> bool:
        """Tell whether the container is paused. Raises ContainerGoneError if it no longer runs."""
        with translate_errors("inspect the container"):
            state = self._client.inspect(self._id)["State"]
        if not state["Running"]:
            raise container_gone("pause the container")
        return bool(state["Paused"])

    def set_paused(self, paused: bool) -> None:
        """Freeze all of the container's processes, or let them go on, unless that is so already."""
        verb = "pause" if paused else "unpause"
        if self.is_paused() != paused:
            with translate_errors(f"{verb} the container"):
                self._client.call("POST", f"{self._path}/{verb}", timeout=CHANGE_TIMEOUT_S)
                self._client.inspect(self._id)  # It waits until the list shows the change too.

    def stop(self, grace: float | None = None) -> None:
        """Send SIGTERM, and SIGKILL after the grace, by default the job's. The engine does so even if we die."""
        # Asking first keeps a frozen engine from collecting requests, each of which would send its own SIGTERM.
        with translate_errors("stop the container"):
            found = self._client.inspect(self._id)
        if not found["State"]["Running"]:
            return
        seconds = math.ceil((found["Config"].get("StopTimeout") or 0) if grace is None else grace)
        with translate_errors("stop the container", is_prompt=False):
            if grace == 0:
                self._client.call("POST", f"{self._path}/kill")
            else:
                self._client.call("POST", f"{self._path}/stop", {"t": seconds}, timeout=seconds + CHANGE_TIMEOUT_S)

    def close(self) -> None:
        """Close the connections to the engine. The container stays as it is."""
        if self._attached:
            self._attached.close()
            self._attached = None

    def _read_attached(self, sink: OutputSink) -> None:
        try:
            with (
                suppress_and_log("read the container's output to its end", OSError),
                self.take_terminal().makefile("rb", buffering=256 * 1024) as file,
            ):
                self._copy_frames(file.read, sink)
        finally:
            self.close()

    def _read_log_until_exit(self, sink: OutputSink) -> ContainerExit:
        while (found := self._client.inspect(self._id))["State"]["Running"]:
            if parse_time(found["State"]["FinishedAt"]) > 0 and not self._has_processes():
                raise container_gone("tell how the container ended")
            self._engine_was_down = False
            self._read_log(sink)
            time.sleep(_POLL_S)
        if (ended := exit_of(found["State"])) is None:
            raise container_gone("tell how the container ended")
        if ended.started_at is not None and ended.finished_at > self._stream_ended_at:
            self._read_log(sink)
        return replace(ended, output_has_gap=self._output_has_gap)

    def _has_processes(self) -> bool:
        """Ask for the container's processes.

        An engine that stalls during a start can see the exit first. It then says `running` for ever, with no exit code.
        """
        with suppress_and_log("list the container's processes", ApiError):
            return bool(self._client.call("GET", f"{self._path}/top")["Processes"])
        return False

    def _read_log(self, sink: OutputSink) -> None:
        if self._interactive:  # It has no log: people type secrets into shells.
            return
        self._output_has_gap = True
        query = {"stdout": 1, "stderr": 1, "follow": 1, "since": f"{self._output_until:.9f}"}
        with (
            suppress_and_log("read the engine's log of the container", ApiError),
            self._client.open("GET", f"{self._path}/logs", query, timeout=None) as response,
        ):
            self._copy_frames(response.body.read, sink)

    def _copy_frames(self, read: Callable[[int], bytes], sink: OutputSink) -> None:
        while len(header := read(HEADER.size)) == HEADER.size:
            stream, length = HEADER.unpack(header)
            if len(data := read(length)) < length:
                return
            self._output_until = time.time()
            sink(stream, data)
        if not header:
            self._stream_ended_at = time.time()

    def _has_engine_restarted(self, since: float) -> bool:
        """The engine makes its socket anew at each start, or where systemd owns that, the PID file beside it."""
        socket_path = self._client.endpoint.socket_path
        files = [socket_path, f"{os.path.splitext(socket_path)[0]}.pid"] if socket_path else []
        is_newer = any(os.path.exists(file) and os.path.getmtime(file) > since for file in files)
        return not self._outlives_engine and (self._engine_was_down or is_newer)
