"""A run's log: the job's stdout and stderr and the launcher's messages, in order and byte for byte.

The file is a series of frames as in the engine's attach stream: a byte for the stream, three zero bytes,
the length as four big-endian bytes, then the data. Readers skip streams that they do not know.

Under a `log_limit`, the file takes the first half of that. The rest goes into parts beside it, of which the newest
are kept. A part is named `log.N`, where N is its position in the log as it would be without a limit.
"""

import os
import re
import shutil
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from pathlib import Path

from launcher.errors import suppress_and_log
from launcher.units import format_size

HEADER = struct.Struct(">B3xI")

_READ_BYTES = 1024 * 1024
_HEAD_BYTES = 64 * 1024
_TAIL_BYTES = 256 * 1024
_UNFINISHED_BYTES = 32 * 1024
_FINISHED = re.compile(rb"(?s)(?:.*[\n\r])?(?![ \t]|Traceback )[^\n\r]*[\n\r]")
"""Up to the last whole line that is neither a traceback's heading nor one of its frames."""
_PARTS_KEPT = 4
_MOST_HELD = 256
_PAUSE_AFTER_ERROR_S = 10.0


class Stream(IntEnum):
    """What a piece of a log is: the job's output, or one of the launcher's messages."""

    STDOUT = 1
    STDERR = 2
    MESSAGE = 16
    WARNING = 17
    PROGRESS = 18
    """A line that replaces the one before it on a terminal, and is left out elsewhere."""


_STREAMS = {stream.value: stream for stream in Stream}


class LogWriter:
    """Appends to a log, from any thread. It never raises: on a full disk, output is dropped and counted."""

    def __init__(self, file: Path, limit_mib: int | None = None, on_write: Callable[[], None] = lambda: None) -> None:
        self._file = file
        self._limit_mib = limit_mib
        self._on_write = on_write
        self._lock = threading.Lock()
        self._pending: deque[tuple[int, bytes]] = deque()
        self._descriptor: int | None = None
        self._part_start = 0
        self._size = 0
        self._paused_until = 0.0
        self._dropped_bytes = 0
        self._was_cut = False

    def write(self, stream: int, data: bytes) -> None:
        """Append a frame, after any messages that are pending."""
        self._pending.append((stream, data))
        self.flush()

    def say(self, text: str, stream: Stream = Stream.MESSAGE) -> None:
        """Append one of the launcher's messages."""
        self.write(stream, text.encode(errors="replace"))

    def say_later(self, text: str, stream: Stream = Stream.MESSAGE) -> None:
        """Give a message its place in the log without blocking. The next `write` or `flush` writes it."""
        self._pending.append((stream, text.encode(errors="replace")))

    @property
    def has_pending(self) -> bool:
        """Whether a message is yet to be written."""
        return bool(self._pending)

    def flush(self) -> None:
        """Write what is pending."""
        with self._lock:
            while self._pending:
                stream, data = self._pending.popleft()
                if not self._append(HEADER.pack(stream, len(data)) + data) and stream <= Stream.STDERR:
                    self._dropped_bytes += len(data)
        self._on_write()

    def restore(self) -> None:
        """If somebody has deleted the file that is being written, write it again from the open descriptor."""
        with self._lock, suppress_and_log(f"restore {self._file}", OSError):
            file = _part(self._file, self._part_start)
            if self._descriptor is None or file.exists():
                return
            file.parent.mkdir(parents=True, exist_ok=True)
            deleted, self._descriptor = self._descriptor, os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
            with open(deleted, "rb") as source, open(self._descriptor, "wb", closefd=False) as target:
                source.seek(0)
                shutil.copyfileobj(source, target)

    def close(self) -> None:
        """Write what is pending and close the file. A later write opens it again."""
        self.flush()
        self.restore()
        with self._lock:
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None

    def losses(self) -> list[str]:
        """Return a warning for each way in which output has been lost."""
        found = [f"{self._dropped_bytes} bytes of output are lost: the disk was full"] if self._dropped_bytes else []
        if self._was_cut:
            found.append(f"the log keeps only its start and its end: log_limit is {format_size(self._limit_mib or 0)}")
        return found

    def _append(self, frame: bytes) -> bool:
        if self._paused_until and time.monotonic() < self._paused_until:
            return False
        with suppress_and_log(f"write to {self._file}", OSError):
            descriptor = self._descriptor_for(len(frame))
            if os.pwrite(descriptor, frame, self._size) == len(frame):
                self._size += len(frame)
                return True
            os.ftruncate(descriptor, self._size)
        self._paused_until = time.monotonic() + _PAUSE_AFTER_ERROR_S
        return False

    def _descriptor_for(self, length: int) -> int:
        """Open the part that takes a frame of that length, and delete the parts that the limit has no room for."""
        if self._descriptor is None:
            self._descriptor = self._open(max(_part_starts(self._file), default=0))
        half = (self._limit_mib or 0) * 2**19
        if half and self._size and self._size + length > (half // _PARTS_KEPT if self._part_start else half):
            full, self._descriptor = self._descriptor, self._open(self._part_start + self._size)
            os.close(full)
            for start in [start for start in _part_starts(self._file) if start][:-_PARTS_KEPT]:
                _part(self._file, start).unlink()
                self._was_cut = True
        return self._descriptor

    def _open(self, start: int) -> int:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(_part(self._file, start), os.O_RDWR | os.O_CREAT, 0o600)
        end, self._part_start, self._size = os.fstat(descriptor).st_size, start, 0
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
    """Reads a log, also while it is being written."""

    def __init__(self, file: Path, position: int = 0) -> None:
        self._file = file
        self.position = position
        """After the last frame that was read."""

    def tail(self, lines: int) -> Iterator[tuple[Stream, bytes]]:
        """Yield what `frames` would, but only from the job's last so many lines on. Memory does not grow with them.

        Of a line that was written over after a carriage return, as a progress bar is, only the last state is left.
        """
        return _last_states(self._last_lines(lines))

    def _last_lines(self, lines: int) -> Iterator[tuple[Stream, bytes]]:
        line_ends: deque[tuple[int, int]] = deque(maxlen=lines + 1)  # A frame's position, and its count of them.
        start, is_line_open = self.position, False
        for stream, data in self.frames():
            if stream <= Stream.STDERR and data:
                is_line_open = not data.endswith(b"\n")
                if count := data.count(b"\n"):
                    line_ends.append((self.position - HEADER.size - len(data), count))
        if not lines:
            return
        wanted = lines - is_line_open
        while line_ends and line_ends[-1][1] <= wanted:
            wanted -= line_ends.pop()[1]
        self.position = line_ends[-1][0] if line_ends else start
        for number, (stream, data) in enumerate(self.frames()):
            is_cut = line_ends and number == 0 and stream <= Stream.STDERR
            yield stream, data.split(b"\n", line_ends[-1][1] - wanted)[-1] if is_cut else data

    def frames(self) -> Iterator[tuple[Stream, bytes]]:
        """Yield the whole frames that were written since the last call."""
        for start in _part_starts(self._file):
            try:
                file = _part(self._file, start).open("rb", buffering=_READ_BYTES)
            except FileNotFoundError:  # The writer has just deleted it. The next part shows the gap.
                continue
            with file:
                if start > self.position:
                    missing, self.position = start - self.position, start
                    yield Stream.MESSAGE, f"about {missing:,} bytes of the log are missing here".encode()
                file.seek(self.position - start)
                while len(header := file.read(HEADER.size)) == HEADER.size:
                    stream, length = HEADER.unpack(header)
                    if len(data := file.read(length)) < length:
                        break
                    self.position += HEADER.size + length
                    if stream in _STREAMS:
                        yield _STREAMS[stream], data


def _last_states(frames: Iterable[tuple[Stream, bytes]]) -> Iterator[tuple[Stream, bytes]]:
    """Leave out what a stream has written over. Frames are held back until a line ends, or too many are held."""
    held: list[tuple[Stream, bytes]] = []
    has_returned = dict.fromkeys(Stream, False)
    for stream, data in frames:
        for piece in re.findall(rb"[^\r\n]*\r*\n|[^\r\n]+|\r+", data) if stream <= Stream.STDERR else [data]:
            if stream <= Stream.STDERR:
                if has_returned[stream] and piece.strip(b"\r\n"):
                    held = [frame for frame in held if frame[0] is not stream]
                has_returned[stream] = piece.endswith(b"\r")
            held.append((stream, piece))
            if (stream <= Stream.STDERR and piece.endswith(b"\n")) or len(held) >= _MOST_HELD:
                yield from held
                held = []
    yield from held


def last_written(file: Path) -> float:
    """Return when a log was last written to, or 0 if there is none."""
    return max((_part(file, start).stat().st_mtime for start in _part_starts(file)), default=0.0)


def _part(file: Path, start: int) -> Path:
    return file.with_name(f"{file.name}.{start}") if start else file


def _part_starts(file: Path) -> list[int]:
    try:
        names = [name.partition(".") for name in os.listdir(file.parent)]
    except FileNotFoundError:  # A run gets its folder when it first needs it.
        return []
    return sorted(int(start or 0) for name, _, start in names if name == file.name and (start or "0").isdecimal())


class Excerpt:
    """The beginning and the end of a job's output, which is where failures show.

    The two streams overtake each other on their way. So stderr is held back until its line, or its traceback, is whole.
    """

    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self._cut = False
        self._unfinished = b""
        self._is_within_stdout_line = False

    def add(self, stream: int, data: bytes) -> None:
        """Add a piece of output. Memory stays bounded however much is added."""
        if stream == Stream.STDOUT:
            self._keep(data)
            self._is_within_stdout_line = not data.endswith(b"\n")
            return
        text, line_start = self._unfinished + data, self._unfinished.rfind(b"\n") + 1
        found = _FINISHED.match(text, line_start) if b"\n" in data or b"\r" in data else None
        end = found.end() if found else 0
        if len(text) - end > _UNFINISHED_BYTES:
            end = len(text)
        if end:
            self._keep(self._line_end() + text[:end])
            self._is_within_stdout_line = False
        self._unfinished = text[end:]

    def __str__(self) -> str:
        rest = self._unfinished and self._line_end() + self._unfinished
        return (self._head + b"\n" * self._cut + self._tail + rest).decode(errors="replace")

    def _line_end(self) -> bytes:
        return b"\n" if self._is_within_stdout_line else b""

    def _keep(self, data: bytes) -> None:
        (self._head if len(self._head) < _HEAD_BYTES else self._tail).extend(data)
        if len(self._tail) > _TAIL_BYTES:
            del self._tail[:-_TAIL_BYTES]
            self._cut = True
