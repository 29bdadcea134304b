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
    """Return the last value of each metric, nested ones under dotted names. Raise ValueError for another format."""
    with open(file, "rb") as stream:
        header, size = stream.readline(MAX_BYTES), os.fstat(stream.fileno()).st_size
        end, is_whole = _last_lines(stream, size), size <= MAX_BYTES
    if delimiter := _delimiter(file):
        rows = _table_rows(header, end.splitlines(keepends=True)[is_whole:], delimiter)
    elif is_whole:
        rows = _flat_rows(_json(header, end))
    else:
        rows = _flat_rows(_json_lines(header, end, f"it is over {MAX_BYTES // 1024} KiB"))
    # Loggers leave a cell empty where a step has no such value, so each column's last filled one counts.
    return {name: value for row in rows for name, value in row.items()}


def rows_in(file: str, start: int = 0) -> Iterator[dict[str, Any]]:
    """Yield the values of each row from that byte on. Raise ValueError for another format."""
    with open(file, "rb") as stream:
        header, delimiter = stream.readline(MAX_BYTES), _delimiter(file)
        stream.seek(max(start, len(header) if delimiter else 0))
        lines = iter(lambda: stream.readline(MAX_BYTES), b"")
        if delimiter:
            yield from filter(None, _table_rows(header, lines, delimiter))
        elif _json_object(header) is not None:
            yield from filter(None, (_flatten(_json_object(line), "") for line in lines))
        else:
            yield from _flat_rows(_json(header, stream.read(MAX_BYTES)))


def _delimiter(file: str) -> str | None:
    return {"csv": ",", "tsv": "\t"}.get(file.rpartition(".")[2])


def _flat_rows(document: Any) -> Iterator[dict[str, Any]]:
    return (_flatten(each, "") for each in (document if isinstance(document, list) else [document]))


def _last_lines(stream: BinaryIO, size: int) -> bytes:
    stream.seek(max(size - MAX_BYTES, 0))
    end = stream.read(MAX_BYTES)
    return end if size <= MAX_BYTES else end.partition(b"\n")[2]


def _json(first_line: bytes, text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        return _json_lines(first_line, text, f"it is not JSON ({error})")


def _json_lines(first_line: bytes, text: bytes, otherwise: str) -> list[Any]:
    """Parse a line for each object. Any but the first may be half written, as by an attempt that was killed."""
    if _json_object(first_line) is None:
        raise ValueError(f"{otherwise}, and has not one JSON object a line")
    objects = [_json_object(line) for line in text.split(b"\n") if line.strip()]
    if None in objects:
        logger.debug("left out %d lines of metrics that are not JSON objects", objects.count(None))
    return objects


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


def _flatten(value: Any, prefix: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, each in value.items() if isinstance(value, dict) else ():
        if isinstance(each, dict):
            values |= _flatten(each, f"{prefix}{key}.")
        elif not isinstance(each, list):
            values[prefix + key] = as_value(each)
    return values
