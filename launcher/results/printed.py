"""Finds a job's patterns in its output: the last match of each while it runs, and every match in its log afterwards.

The former takes bounded memory and a bounded part of the time.
"""

import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from launcher.job.patterns import asks_for_a_number, compile_pattern, value_group, whole_number
from launcher.results.series import Break, Report
from launcher.results.values import parse_value
from launcher.runs.log import Stream

_BLOCK_BYTES = 64 * 1024
_BEFORE_AN_ATTEMPT = (b"starting ", b"Slurm job ")
_AFTER_A_TAKEOVER = b"its supervisor ended"

_OVERLAP_BYTES = 1024
"""A line longer than a block is searched in pieces, which share this much."""
_SPARE_CPU_S, _CPU_SHARE = 5.0, 0.2
"""Searching may take that part of a core, and save up so many seconds for a burst of output."""
_MIN_SPARE_CPU_S = 1.0
"""No search begins with less, since one that runs out of time loses its block."""
_ESCAPE_CODES = re.compile(rb"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_REST_OF_A_BAR = re.compile(rb"(?:%(?:\|[^|\n]{0,4000}\|)? [0-9.]+[kMG]?/[0-9.]+[kMG]?|it) \[[0-9:]+[<,]")
"""What follows the progress in tqdm's `Epoch:  50%|##  | 1/2 [00:01<00:01, …` and `Epoch: 3it [00:01, …`."""


class _Text(Struct, frozen=True):
    """Some of the output, and the number of its first line among those of both streams."""

    data: bytes = b""
    line: float = 0
    """A line that has not ended lies halfway between those that ended before and after its last byte."""


class OutputMatcher:
    """Searches whole lines, a block at a time. One thread may add output while another asks for the values.

    Once the time for searching is used up, blocks are left out, except for the latest.
    """

    def __init__(self, patterns: Mapping[str, str]) -> None:
        self.skipped_bytes = 0
        self._texts = patterns
        self._patterns: dict[str, Any] = {}
        self._matches: dict[str, _Text] = {}
        self._open_lines: dict[int, _Text] = {}
        """By stream. The one that was last written to comes last."""
        self._line_count = 0
        self._pending = bytearray()
        self._lock = threading.Lock()
        self._spare_s, self._spare_at = _SPARE_CPU_S, time.monotonic()

    def add(self, stream: int, data: bytes) -> None:
        """Take in a piece of stdout or stderr."""
        if not self._texts:
            return
        with self._lock:
            for start in range(0, len(data), _BLOCK_BYTES):
                self._add_block(stream, data[start : start + _BLOCK_BYTES])

    def values(self, is_final: bool) -> dict[str, Any]:
        """Return the values so far, in the patterns' order. A line that has not ended counts only at the very end."""
        with self._lock:
            if is_final:
                self._spare_s = _SPARE_CPU_S
                for line in self._open_lines.values():
                    self._search(line)
                self._open_lines.clear()
            if is_final or self._has_time():
                self._search_pending()
            found = ((name, self._matches[name].data) for name in self._texts if name in self._matches)
            return {name: parse_value(data.decode(errors="replace")) for name, data in found}

    def unmatched(self) -> list[str]:
        """Return the names of the patterns that have not matched."""
        return [name for name in self._texts if name not in self._matches]

    def _add_block(self, stream: int, data: bytes) -> None:
        # A progress bar ends its lines with a carriage return.
        text = self._open_lines.pop(stream, _Text()).data + data.replace(b"\r", b"\n")
        lines, end, rest = text.rpartition(b"\n")
        lines += end
        if len(rest) > _BLOCK_BYTES:
            lines += rest + b"\n"
            rest = rest[-_OVERLAP_BYTES:]
        self._pending += lines
        self._line_count += lines.count(b"\n")
        self._open_lines[stream] = _Text(rest, self._line_count - 0.5)
        if len(self._pending) >= _BLOCK_BYTES and self._has_time():
            self._search_pending()
        elif len(self._pending) >= 4 * _BLOCK_BYTES:
            cut = self._pending.index(b"\n", _BLOCK_BYTES) + 1
            self.skipped_bytes += cut
            del self._pending[:cut]

    def _has_time(self) -> bool:
        now = time.monotonic()
        self._spare_s, self._spare_at = min(self._spare_s + _CPU_SHARE * (now - self._spare_at), _SPARE_CPU_S), now
        return self._spare_s >= _MIN_SPARE_CPU_S

    def _search_pending(self) -> None:
        self._search(_Text(bytes(self._pending), self._line_count - self._pending.count(b"\n")))
        self._pending.clear()

    def _search(self, text: _Text) -> None:
        if not text.data:
            return
        began = time.thread_time()
        self._patterns = self._patterns or {name: compile_pattern(each) for name, each in self._texts.items()}
        block = _ESCAPE_CODES.sub(b"", text.data) if b"\x1b" in text.data else text.data
        try:
            for name, pattern in self._patterns.items():
                if found := _last_value(pattern, block, give_up_at=began + self._spare_s):
                    value, position = found
                    if asks_for_a_number(self._texts[name]):
                        value = whole_number(block[max(position - _OVERLAP_BYTES, 0) : position], value)
                    match = _Text(value, text.line + block.count(b"\n", 0, position))
                    self._matches[name] = max(match, self._matches.get(name, match), key=lambda each: each.line)
        except TimeoutError:
            self.skipped_bytes += len(block)
        self._spare_s -= time.thread_time() - began


def _last_value(pattern: Any, block: bytes, give_up_at: float) -> tuple[bytes, int] | None:
    """Return the last match's value, and where that begins.

    Searches ever larger parts of the block from its end, since a call into RE2 for every match would be slow.
    """
    end, length = len(block), 256
    while end > 0:
        start, found = block.rfind(b"\n", 0, max(end - length, 0)) + 1, None
        _check_time(give_up_at)
        for match in pattern.finditer(part := block[start:end]):
            if group := _metric_group(pattern, match, part):
                found = bytes(match[group]), start + match.start(group)
            _check_time(give_up_at)
        if found:
            return found
        end, length = start, 8 * length
    return None


def _metric_group(pattern: Any, match: Any, text: bytes) -> int | None:
    """Return the group with a match's value, unless that is only the progress of a bar that has the metric's name."""
    return None if _REST_OF_A_BAR.match(text, match.end()) else value_group(pattern, match)


def _check_time(give_up_at: float) -> None:
    if time.thread_time() > give_up_at:
        raise TimeoutError


def reports_in(frames: Iterable[tuple[Stream, bytes]], patterns: Mapping[str, str]) -> Iterator[Report | Break]:
    """Yield the values of each line of a log that has any, and the breaks between them."""
    compiled = {name: (compile_pattern(text), asks_for_a_number(text)) for name, text in patterns.items()}
    open_lines: dict[Stream, bytes] = {}
    block = bytearray()
    for stream, data in frames:
        if stream <= Stream.STDERR:
            # A progress bar ends its lines with a carriage return.
            lines, end, rest = (open_lines.pop(stream, b"") + data.replace(b"\r", b"\n")).rpartition(b"\n")
            block += lines + end
            open_lines[stream] = rest[-_BLOCK_BYTES:]
        is_attempt = stream is Stream.MESSAGE and data.startswith(_BEFORE_AN_ATTEMPT)
        is_takeover = stream is Stream.WARNING and data.startswith(_AFTER_A_TAKEOVER)
        if is_attempt:
            block += b"\n".join(open_lines.values())
            open_lines.clear()
        if is_attempt or is_takeover or len(block) >= _BLOCK_BYTES:
            yield from _reports(bytes(block), compiled)
            block.clear()
        if is_attempt or is_takeover:
            yield Break.NEW_ATTEMPT if is_attempt else Break.MAY_REPEAT
    yield from _reports(bytes(block) + b"\n".join(open_lines.values()), compiled)


def _reports(block: bytes, patterns: Mapping[str, tuple[Any, bool]]) -> Iterator[Report]:
    block = _ESCAPE_CODES.sub(b"", block) if b"\x1b" in block else block
    by_line: dict[int, Report] = {}
    for name, (pattern, is_numeric) in patterns.items():
        for match in pattern.finditer(block):
            if group := _metric_group(pattern, match, block):
                start, end = match.span(group)
                line = block.rfind(b"\n", 0, start) + 1
                text = whole_number(block[line:start], block[start:end]) if is_numeric else block[start:end]
                by_line.setdefault(line, {})[name] = parse_value(text.decode(errors="replace"))
    yield from (by_line[line] for line in sorted(by_line))
