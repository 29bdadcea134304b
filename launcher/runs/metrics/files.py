"""Reads metrics from a JSON file, or from the last lines of JSON Lines or CSV. Only so much of a file is read."""

import csv
import glob
import json
import os
from itertools import islice
from typing import Any, BinaryIO

from launcher.errors import logger, suppress_and_log
from launcher.runs.metrics.values import as_value, parse_value

MAX_BYTES = 64 * 1024

_MAX_MATCHES = 1000


def find_files(folder: str, name: str, written_since: float) -> list[str]:
    """Return the files of that name in the folder, the latest last. A `*` stands for any part of one name."""
    pattern = "*".join(map(glob.escape, name.lstrip("/").split("*")))
    files = islice(glob.iglob(os.path.join(glob.escape(folder), pattern)), _MAX_MATCHES)
    written = {}
    for file in filter(os.path.isfile, files):
        with suppress_and_log(f"look at {file}", OSError):
            written[file] = os.path.getmtime(file)
    return sorted((file for file, at in written.items() if at >= written_since), key=written.__getitem__)


def read_file(file: str) -> dict[str, Any]:
    """Return the last value of each metric, nested ones under dotted names. Raise ValueError for another format."""
    with open(file, "rb") as stream:
        header, size = stream.readline(MAX_BYTES), os.fstat(stream.fileno()).st_size
        end, is_whole = _last_lines(stream, size), size <= MAX_BYTES
    if file.endswith((".csv", ".tsv")):
        return _from_table(header, end.splitlines(keepends=True)[is_whole:], "\t" if file.endswith(".tsv") else ",")
    documents = _json(header, end) if is_whole else _json_lines(header, end, f"it is over {MAX_BYTES // 1024} KiB")
    values: dict[str, Any] = {}
    for document in documents if isinstance(documents, list) else [documents]:
        values |= _flatten(document, "")
    return values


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


def _from_table(header: bytes, lines: list[bytes], delimiter: str) -> dict[str, Any]:
    """Loggers leave a cell empty where a step has no such value, so each column's last filled one counts."""
    texts = [line.decode("utf-8-sig", errors="replace") for line in (header, *lines)]
    try:
        names, *rows = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        raise ValueError(f"it is not CSV ({error})") from None
    if rows and len(rows[-1]) < len(names) and not texts[-1].endswith(("\n", "\r")):
        rows.pop()  # It is half written.
    cells = (cell for row in rows if not any(row[len(names) :]) for cell in zip(names, row, strict=False))
    return {name: parse_value(text) for name, text in cells if name and text}


def _flatten(value: Any, prefix: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, each in value.items() if isinstance(value, dict) else ():
        if isinstance(each, dict):
            values |= _flatten(each, f"{prefix}{key}.")
        elif not isinstance(each, list):
            values[prefix + key] = as_value(each)
    return values
