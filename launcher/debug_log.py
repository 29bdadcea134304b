"""Handlers that write the launcher's own `logging` records to a file or pass them to a function."""

import logging
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path

FORMATTER = logging.Formatter("%(asctime)s %(process)d %(levelname)s %(module)s: %(message)s")

_REPEAT_AFTER_S = 600.0
_MESSAGES_REMEMBERED = 256
_FLUSH_TIMEOUT_S = 2.0


class CallbackHandler(logging.Handler):
    """Passes each formatted record to a function. A message that keeps coming is passed once in ten minutes."""

    def __init__(self, write: Callable[[str], object], level: int, formatter: logging.Formatter | None = None) -> None:
        super().__init__(level)
        self.setFormatter(formatter)
        self._write = write
        self._last_seen: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        """Write the record, unless it repeats a recent one. DEBUG records are always written."""
        message = record.getMessage()
        is_repeat = record.created < self._last_seen.get(message, 0) + _REPEAT_AFTER_S
        if is_repeat and record.levelno > logging.DEBUG:
            return
        self._last_seen[message] = record.created
        if len(self._last_seen) > _MESSAGES_REMEMBERED:
            del self._last_seen[next(iter(self._last_seen))]
        self._write(self.format(record))


class BackgroundFile:
    """Collects lines in memory and, once it has a file, appends them from a thread. Writing never blocks."""

    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self.file: Path | None = None

    def write(self, line: str) -> None:
        """Add a line."""
        self._lines.put(line)

    def open(self, file: Path) -> None:
        """Start writing to the file, beginning with what has been collected."""
        self.file = file
        threading.Thread(target=self._write_forever, args=[file], daemon=True).start()

    def take(self) -> list[str]:
        """Return the lines that were collected while there was no file."""
        collected = (self._lines.get() for _ in range(0 if self.file else self._lines.qsize()))
        return [line for line in collected if isinstance(line, str)]

    def flush(self) -> None:
        """Wait, for a short time at most, until the file has every line."""
        if self.file:
            self._lines.put(written := threading.Event())
            written.wait(_FLUSH_TIMEOUT_S)

    def _write_forever(self, file: Path) -> None:
        while True:
            item = self._lines.get()
            if isinstance(item, str):
                append_line(file, item)
            else:
                item.set()


def append_line(file: Path, line: str) -> bool:
    """Append to a private file, and tell whether that worked. A failure has no other log to go to."""
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        with open(descriptor, "w", encoding="utf-8", errors="replace") as stream:
            stream.write(line + "\n")
    except OSError:
        return False
    return True
