"""A run's series on disk: made from its log and files when an attempt ends, and read for tables and curves."""

import os
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path

import msgspec

from launcher.errors import suppress_and_log
from launcher.host.files import atomic_write
from launcher.results import files
from launcher.results.printed import reports_in
from launcher.results.series import PRINTED, Break, Report, Segment, segments_of, step_name
from launcher.results.values import masked
from launcher.runs.log import LogReader, Stream
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record

_LENGTH = struct.Struct(">I")
_DECODER = msgspec.msgpack.Decoder(Segment)
_ROWS_TO_FIND_THE_STEP = 100


class SeriesFile:
    """The segments of one run, each as its length and its MessagePack. Each pass over them reads the file again."""

    def __init__(self, run: Record, state_dir: str) -> None:
        self.path = RunFolder(state_dir, run.id).series

    def __iter__(self) -> Iterator[Segment]:
        with open(self.path, "rb") as file:
            while header := file.read(_LENGTH.size):
                yield _DECODER.decode(file.read(_LENGTH.unpack(header)[0]))

    def write(self, segments: Iterable[Segment]) -> None:
        """Replace the file, whole or not at all."""
        with atomic_write(self.path) as file:
            for data in map(msgspec.msgpack.encode, segments):
                file.write(_LENGTH.pack(len(data)) + data)


def series_of(run: Record, state_dir: str, more_patterns: Mapping[str, str] = {}) -> list[Segment]:
    """Return a run's series. Without stored ones, as of a run that is under way, they come from its log and files."""
    stored = None
    if not run.active:
        with suppress_and_log(f"read the series of {run.id}", OSError, struct.error, msgspec.DecodeError):
            stored = list(SeriesFile(run, state_dir))
    if stored is None:
        name = files.name_for(run)
        found = files.find_files(run.output_dir, name, run.submitted_at)
        stored = list(from_files(run, {os.path.relpath(file, run.output_dir): (file, 0) for file in found}))
    elif not more_patterns:
        return stored
    return [*(each for each in stored if each.source != PRINTED), *from_log(run, state_dir, more_patterns)]


def from_log(run: Record, state_dir: str, more_patterns: Mapping[str, str] = {}) -> Iterator[Segment]:
    """Yield the series of what a run has printed, after that of the runs that it resumes."""
    patterns = {**(run.job.metrics if isinstance(run.job.metrics, dict) else {}), **more_patterns}
    logs = (LogReader(RunFolder(state_dir, each).log).frames() for each in (*run.resumes, run.id))
    frames: Iterable[tuple[Stream, bytes]] = chain.from_iterable(logs)
    if patterns:
        yield from segments_of(reports_in(frames, patterns), PRINTED, step_name(patterns))


def from_files(run: Record, found: Mapping[str, tuple[str, int]], secrets: Collection[bytes] = ()) -> Iterator[Segment]:
    """Yield the series of these files, each given as its path and the byte at which the run's part begins."""
    for name, (path, start) in sorted(found.items()):
        with suppress_and_log(f"read the series in {path}", OSError, ValueError, RecursionError):
            rows = (
                {masked(key, secrets): masked(value, secrets) for key, value in row.items()}
                for row in files.rows_in(path, start)
            )
            first = list(islice(rows, _ROWS_TO_FIND_THE_STEP))
            reports: Iterable[Report | Break] = chain(first, rows)
            # One file takes the rows of all attempts.
            yield from segments_of(reports, name, step_name(chain(*first)), run.attempts > 1 or bool(run.resumes))


def log_bytes(run: Record, state_dir: str) -> int:
    """Return the size of a run's log."""
    return sum(map(os.path.getsize, Path(RunFolder(state_dir, run.id).path).glob("log*")))
