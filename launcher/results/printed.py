"""Finds every match of a job's patterns in its log, line by line."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from launcher.job.patterns import asks_for_a_number, compile_pattern, value_group, whole_number
from launcher.results.latest import ESCAPE_CODES
from launcher.results.series import Break, Report
from launcher.results.values import parse_value
from launcher.runs.log import Stream

_BLOCK_BYTES = 64 * 1024
_BEFORE_AN_ATTEMPT = (b"starting ", b"Slurm job ")
_AFTER_A_TAKEOVER = b"its supervisor ended"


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
    block = ESCAPE_CODES.sub(b"", block) if b"\x1b" in block else block
    by_line: dict[int, Report] = {}
    for name, (pattern, is_numeric) in patterns.items():
        for match in pattern.finditer(block):
            if group := value_group(pattern, match):
                start, end = match.span(group)
                line = block.rfind(b"\n", 0, start) + 1
                text = whole_number(block[line:start], block[start:end]) if is_numeric else block[start:end]
                by_line.setdefault(line, {})[name] = parse_value(text.decode(errors="replace"))
    yield from (by_line[line] for line in sorted(by_line))
