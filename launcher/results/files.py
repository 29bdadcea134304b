"""Reads metrics from JSON, JSON Lines or CSV: the latest values from a file's end, or all of its rows."""

import csv
import glob
import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, BinaryIO

from launcher.errors import logger, suppress_and_log
from launcher.job.command import fill
from launcher.results.values import as_value, parse_value
from launcher.runs.files import provenance
from launcher.runs.record import Record

DEFAULT_FILE = "metrics.json"
MAX_BYTES = 64 * 1024

_MAX_MATCHES = 1000
_DELIMITERS = {"csv": ",", "tsv": "\t"}


def name_for(run: Record) -> str:
    """Return the name of a run's file of metrics, which may have a `*`."""
    wanted = run.job.metrics
    return fill(wanted, run.parameters | {"job.id": run.id}) if isinstance(wanted, str) else DEFAULT_FILE


def find_files(folder: str, name: str, written_since: float) -> list[str]:
    """Return the files of that name in the folder, the latest last. A `*` stands for any part of one name."""
    pattern = "*".join(map(glob.escape, name.lstrip("/").split("*")))
    files = islice(glob.iglob(os.path.join(glob.escape(folder), pattern)), _MAX_MATCHES)
    written = {}
    for file in filter(os.path.isfile, files):
        with suppress_and_log(f"look at {file}", OSError):
            if not provenance.is_ours(file):
                written[file] = os.path.getmtime(file)
    return sorted((file for file, at in written.items() if at >= written_since), key=written.__getitem__)


def read_file(file: str) -> dict[str, Any]:
    """Return the last value of each metric near a file's end. Raise ValueError for another format."""
    with open(file, "rb") as stream:
        if stream.seek(max(os.fstat(stream.fileno()).st_size - MAX_BYTES, 0)):
            stream.readline(MAX_BYTES)  # The rest of a line.
        start = stream.tell()
    # Loggers leave a cell empty where a step has no such value, so each column's last filled one counts.
    return {name: value for row in rows_in(file, start) for name, value in row.items()}


def rows_in(file: str, start: int = 0) -> Iterator[dict[str, Any]]:
    """Yield each row's values from that byte on, nested ones under dotted names. Raise ValueError for other formats."""
    with open(file, "rb") as stream:
        header, delimiter = stream.readline(MAX_BYTES), _DELIMITERS.get(file.rpartition(".")[2])
        stream.seek(max(start, len(header) if delimiter else 0))
        lines = iter(lambda: stream.readline(MAX_BYTES), b"")
        if delimiter:
            rows = _table_rows(header, (each for line in lines for each in line.splitlines(keepends=True)), delimiter)
        else:
            rows = map(_flatten, _json_document(stream) if _json_object(header) is None else _json_lines(lines))
        yield from filter(None, rows)


def _json_document(stream: BinaryIO) -> list[Any]:
    """Parse the rest of a file, which is one row or a list of rows."""
    try:
        document = json.loads(stream.read(MAX_BYTES))
    except ValueError as error:
        is_too_large = os.fstat(stream.fileno()).st_size > MAX_BYTES
        why = f"over {MAX_BYTES // 1024} KiB" if is_too_large else f"not JSON ({error})"
        raise ValueError(f"it is {why}, and has not one JSON object a line") from None
    return document if isinstance(document, list) else [document]


def _json_lines(lines: Iterable[bytes]) -> Iterator[dict[str, Any] | None]:
    """Parse a line for each object. Any but the first may be half written, as by an attempt that was killed."""
    left_out = 0
    for line in filter(bytes.strip, lines):
        yield (found := _json_object(line))
        left_out += found is None
    if left_out:
        logger.debug("left out %d lines of metrics that are not JSON objects", left_out)


def _json_object(line: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _table_rows(header: bytes, lines: Iterable[bytes], delimiter: str) -> Iterator[dict[str, Any]]:
    last_line = ""

    def texts() -> Iterator[str]:
        nonlocal last_line
        for line in chain([header], lines):
            yield (last_line := line.decode("utf-8-sig", errors="replace"))

    try:
        rows = csv.reader(texts(), delimiter=delimiter, skipinitialspace=True)
        names = next(rows, [])
        for row in rows:
            is_half_written = len(row) < len(names) and not last_line.endswith(("\n", "\r"))
            if not is_half_written and not any(row[len(names) :]) and row != names:
                yield {name: parse_value(text) for name, text in zip(names, row, strict=False) if name and text}
    except csv.Error as error:
        raise ValueError(f"it is not CSV ({error})") from None


def _flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, each in value.items() if isinstance(value, dict) else ():
        if isinstance(each, dict):
            values |= _flatten(each, f"{prefix}{key}.")
        elif not isinstance(each, list):
            values[prefix + key] = as_value(each)
    return values
