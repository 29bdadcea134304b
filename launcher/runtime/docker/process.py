"""A further process in a running container, through Docker's `exec`."""

import socket
import time
from collections.abc import Callable, Sequence

from launcher.errors import Exit, suppress_and_log
from launcher.runs.log import HEADER, Stream
from launcher.runtime.docker.client import Client, translate_errors
from launcher.runtime.interface import OutputSink

_POLL_S = 0.05


class Process:
    """A further process in a container. One thread may write to it while another follows it."""

    def __init__(self, client: Client, container_id: str, command: Sequence[str], terminal: bool) -> None:
        self._client = client
        self._terminal = terminal
        streams = dict.fromkeys(("AttachStdin", "AttachStdout", "AttachStderr"), True)
        with translate_errors("start a process in the container"):
            body = {"Cmd": list(command), "Tty": terminal, **streams}
            self._path = f"/exec/{client.call('POST', f'/containers/{container_id}/exec', body=body)['Id']}"
            self._response = client.open("POST", f"{self._path}/start", body={"Tty": terminal}, upgrade=True)
        self._response.socket.settimeout(None)

    def write(self, data: bytes) -> None:
        """Write to its stdin. No data ends that."""
        with translate_errors("write to the process", is_prompt=False):
            if data:
                self._response.socket.sendall(data)
            else:
                self._response.socket.shutdown(socket.SHUT_WR)

    def resize(self, columns: int, lines: int) -> None:
        """Set the size of its terminal."""
        with translate_errors("resize the terminal"):
            self._client.call("POST", f"{self._path}/resize", {"h": lines, "w": columns})

    def follow(self, sink: OutputSink) -> int:
        """Pass on its output until it exits, and return its exit code."""
        stream = self._response.body.fp  # It may have read output together with the headers.
        while data := self._read(stream.read1, 65536) if self._terminal else self._read(stream.read, HEADER.size):
            if self._terminal:
                sink(Stream.STDOUT, data)
            elif len(data) == HEADER.size:
                number, length = HEADER.unpack(data)
                sink(number, self._read(stream.read, length))
        with translate_errors("read the process's exit code"):
            while (found := self._client.call("GET", f"{self._path}/json"))["Running"]:
                time.sleep(_POLL_S)
        return int(Exit.NO_RESULT if found["ExitCode"] is None else found["ExitCode"])

    @staticmethod
    def _read(read: Callable[[int], bytes], size: int) -> bytes:
        # The engine resets the connection if the process has left some of its input unread.
        with translate_errors("follow the process", is_prompt=False), suppress_and_log("read on", ConnectionResetError):
            return read(size)
        return b""
