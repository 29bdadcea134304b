"""A run's log: the job's stdout and stderr and the launcher's messages, in order and byte for byte.

The file is a series of frames as in the engine's attach stream: a byte for the stream, three zero bytes,
the length as four big-endian bytes, then the data. Readers skip streams that they do not know.
"""

import os
import struct
import threading
import time
from collections.abc import Callable, Iterator
from enum import IntEnum
from pathlib import Path

HEADER = struct.Struct(">B3xI")

_READ_BYTES = 1024 * 1024
_HEAD_BYTES = 64 * 1024
_TAIL_BYTES = 256 * 1024
_PAUSE_AFTER_ERROR = 10.0


class Stream(IntEnum):
    STDOUT = 1
    STDERR = 2
    MESSAGE = 16
    WARNING = 17
    PROGRESS = 18
    """A line that replaces the one before it on a terminal, and is left out elsewhere."""


class LogWriter:
    """Never raises and never blocks the job: on a full disk, output is dropped and counted."""

    def __init__(self, file: Path, on_write: Callable[[], None] = lambda: None) -> None:
        self.dropped_bytes = 0
        self._file = file
        self._on_write = on_write
        self._lock = threading.Lock()
        self._descriptor: int | None = None
        self._size = 0
        self._paused_until = 0.0

    def write(self, stream: int, data: bytes) -> None:
        with self._lock:
            if not self._append(HEADER.pack(stream, len(data)) + data) and stream <= Stream.STDERR:
                self.dropped_bytes += len(data)
        self._on_write()

    def say(self, text: str, stream: Stream = Stream.MESSAGE) -> None:
        self.write(stream, text.encode(errors="replace"))

    @property
    def loss(self) -> str | None:
        return f"{self.dropped_bytes} bytes of output are lost: the disk was full" if self.dropped_bytes else None

    def close(self) -> None:
        with self._lock:
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None

    def _append(self, frame: bytes) -> bool:
        if self._paused_until and time.monotonic() < self._paused_until:
            return False
        try:
            if self._descriptor is None:
                self._descriptor = self._open()
            if os.pwrite(self._descriptor, frame, self._size) == len(frame):
                self._size += len(frame)
                return True
            os.ftruncate(self._descriptor, self._size)
        except OSError:
            pass
        self._paused_until = time.monotonic() + _PAUSE_AFTER_ERROR
        return False

    def _open(self) -> int:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o600)
        end, self._size = os.fstat(descriptor).st_size, 0
        # A writer that was killed may have left half a frame.
        while self._size + HEADER.size <= end:
            after = self._size + HEADER.size + HEADER.unpack(os.pread(descriptor, HEADER.size, self._size))[1]
            if after > end:
                break
            self._size = after
        if self._size < end:
            os.ftruncate(descriptor, self._size)
        return descriptor


class LogReader:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._offset = 0

    def frames(self) -> Iterator[tuple[Stream, bytes]]:
        """The whole frames that were written since the last call."""
        try:
            file = self._file.open("rb", buffering=_READ_BYTES)
        except FileNotFoundError:
            return
        with file:
            file.seek(self._offset)
            while len(header := file.read(HEADER.size)) == HEADER.size:
                stream, length = HEADER.unpack(header)
                if len(data := file.read(length)) < length:
                    return
                self._offset += HEADER.size + length
                if stream in _STREAMS:
                    yield _STREAMS[stream], data


class Excerpt:
    """The beginning and the end of a job's output, which is where failures show."""

    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self._cut = False

    def add(self, data: bytes) -> None:
        (self._head if len(self._head) < _HEAD_BYTES else self._tail).extend(data)
        if len(self._tail) > _TAIL_BYTES:
            del self._tail[:-_TAIL_BYTES]
            self._cut = True

    def __str__(self) -> str:
        return (self._head + b"\n" * self._cut + self._tail).decode(errors="replace")


_STREAMS = {stream.value: stream for stream in Stream}
