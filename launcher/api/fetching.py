"""Copies a job's outputs and logs into a folder, from this machine or from the job's host."""

import json
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from launcher.api.finding import find
from launcher.api.handle import find_within
from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.host.files import DRAFT_PREFIX, file_lock, remove_tree
from launcher.project import manifest, rules, storage
from launcher.remote.calls import on, remote_callable
from launcher.remote.connection import Retry, UnreachableError
from launcher.runs.log import Stream, last_written
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record
from launcher.settings.load import settings_to_follow_jobs

LOG_NAME = "launch.log"

_OWN_FOLDER = ".launch-fetch"
"""Has the unfinished copies, and a journal of the files that are ours to replace as long as nobody changes them."""
_Version = tuple[int, int]
"""A file's size, and the time of its last change in nanoseconds."""
_UNREADABLE = (-1, -1)
_OTHER_FOLDER = "Fetch into another folder."
_MOST_READS = 3
"""Of a file that changes while it is read."""


class Fetched(Struct):
    """What has become of a job's files."""

    id: str
    folder: str
    copied: list[str] = []
    unchanged: list[str] = []
    kept: list[str] = []
    """The user's files of the same names, which stay as they are."""
    left_out: list[str] = []
    """Links, and files that cannot be read or keep changing."""


def fetch(
    name_or_id: str, folder: str | os.PathLike[str] | None = None, on_progress: Callable[[int, int], None] | None = None
) -> Fetched:
    """Copy a job's outputs into a folder, by default one named after its id. A copy that was cut short goes on.

    It replaces only what an earlier fetch has written. `on_progress` gets the bytes that are done, and those in all.
    """
    handle = find(name_or_id)
    target, listed = Path(os.path.realpath(folder or handle.id)), on(handle.host, _list)(handle.id)
    result, own = Fetched(handle.id, str(target)), target / _OWN_FOLDER
    paths = {name: _inside(target, name) for name in listed}
    try:
        if not target.exists():  # It may lie in the project, and must not count as code or travel with that.
            target.mkdir(parents=True, exist_ok=True)
            (target / rules.FETCHED_MARK).touch()
        own.mkdir(exist_ok=True)
        with file_lock(own / "lock"), open(own / "journal", "a+", buffering=1) as journal:
            journal.seek(0)
            ours, wanted = _written_for(handle.id, journal), dict[str, _Version]()

            def is_users(name: str) -> bool:
                if here := _version(paths[name]):
                    return (name, here) not in ours
                return not next(each for each in paths[name].parents if os.path.lexists(each)).is_dir()

            for name, version in listed.items():
                here = _version(paths[name])
                if version is None:
                    result.left_out.append(name)
                elif version in (here, ours.get((name, here))):
                    result.unchanged.append(name)
                elif is_users(name):
                    result.kept.append(name)
                else:
                    wanted[name] = version
            progress = on_progress or (lambda *_: None)
            for name, draft in _download(handle.host, handle.id, own / "drafts", wanted, progress):
                if draft is None:
                    result.left_out.append(name)
                elif is_users(name):
                    result.kept.append(name)
                else:
                    journal.write(f"\n{json.dumps([handle.id, name, _version(draft), wanted[name]])}\n")
                    storage.move(draft, paths[name])
                    result.copied.append(name)
            remove_tree(own / "drafts")
    except OSError as error:
        raise LaunchError(Exit.UNAVAILABLE, "folder", f"cannot fetch into {target}: {error}", _OTHER_FOLDER) from None
    return result


def _written_for(job_id: str, journal: Iterable[str]) -> dict[tuple[str, _Version | None], _Version]:
    """Return the version on the host of each file that has been fetched, by its name and its version here."""
    found: dict[tuple[str, _Version | None], _Version] = {}
    for line in filter(str.strip, journal):
        with suppress_and_log("read a line of the journal", ValueError):
            job, name, here, there = json.loads(line)
            if job == job_id:
                found[name, tuple(here)] = tuple(there)
    return found


def _download(
    host: str | None, job_id: str, drafts: Path, wanted: dict[str, _Version], on_progress: Callable[[int, int], None]
) -> Iterator[tuple[str, Path | None]]:
    """Yield each name with its whole copy, if one can be had. A file that has changed gets its version in `wanted`."""

    def draft_of(name: str) -> Path:
        return drafts / storage.digest(ascii((job_id, name, wanted[name])).encode())

    drafts.mkdir(exist_ok=True)
    reads_left, retry = dict.fromkeys(wanted, _MOST_READS), Retry(60)
    while reads_left:
        offsets = {name: (_version(draft_of(name)) or (0, 0))[0] for name in reads_left}
        total = sum(size for size, _ in wanted.values())
        done = total - sum(wanted[name][0] - offset for name, offset in offsets.items())
        try:
            for name, data, end in on(host, _read)(job_id, offsets):
                retry.reset()
                if name not in reads_left:
                    raise _untrusted(name)
                with open(draft := draft_of(name), "ab") as stream:
                    done += stream.write(data)
                on_progress(min(done, total), total)
                if end is None:
                    continue
                reads = reads_left.pop(name) - 1
                # A log only grows, so any start of it is true.
                if end != _UNREADABLE and (end == wanted[name] or os.path.basename(name) == LOG_NAME):
                    os.utime(draft, ns=(end[1], end[1]))
                    yield name, draft
                elif reads and end != _UNREADABLE:
                    draft.unlink()
                    wanted[name], reads_left[name] = end, reads
                else:
                    yield name, None
        except UnreachableError as error:
            retry.wait(error)


def _inside(target: Path, name: str) -> Path:
    """A host's names are only data, and a link in the folder must not lead one elsewhere."""
    path = target / name
    if "\0" in name or {"", ".", "..", _OWN_FOLDER} & set(name.split("/")) or path.parent.resolve() != path.parent:
        raise _untrusted(name)
    return path


def _untrusted(name: str) -> LaunchError:
    return LaunchError(Exit.UNAVAILABLE, "fetch", f"{name!r} would not lie in the folder", _OTHER_FOLDER)


def _version(file: Path) -> _Version | None:
    return (status.st_size, status.st_mtime_ns) if (status := storage.status_of(file)) else None


def _sources(job_id: str) -> dict[str, Path | Record]:
    """Return each file of a job's outputs by its name, and for a log its run."""
    record = find_within(job_id).record()
    output = Path(record.output_dir)
    logs = {f"{run.number}/{LOG_NAME}": run for run in record.runs or () if run.attempts} | {LOG_NAME: record}
    names = (name for name in storage.files_in(output) if DRAFT_PREFIX not in name and _OWN_FOLDER not in name)
    return logs | {name: output / name for name in names}


def _version_there(source: Path | Record) -> _Version | None:
    if isinstance(source, Path):
        status = storage.status_of(source)
        return _version(source) if status and stat.S_ISREG(status.st_mode) else None
    log = RunFolder(settings_to_follow_jobs().state_dir, source.id).log
    return (_version(log) or (0, 0))[0], int(last_written(log) * 10**9)


@remote_callable
def _list(job_id: str) -> dict[str, _Version | None]:
    return {name: _version_there(source) for name, source in _sources(job_id).items()}


@remote_callable
def _read(job_id: str, offsets: dict[str, int]) -> Iterator[tuple[str, bytes, _Version | None]]:
    """Yield the pieces of files from these offsets on. The last of each has the version that the file then has."""
    sources = _sources(job_id)
    for name, offset in offsets.items():
        end = None
        with suppress_and_log(f"read {name}", OSError):
            if source := sources.get(name):
                pieces = (
                    manifest.pieces_of(source, offset) if isinstance(source, Path) else _log_text(source.id, offset)
                )
                yield from ((name, data, None) for data in pieces)
                end = _version_there(source)
        yield name, b"", end or _UNREADABLE


def _log_text(run_id: str, offset: int) -> Iterator[bytes]:
    text = bytearray()
    for stream, data in find_within(run_id).logs():
        if stream is not Stream.PROGRESS:
            line = data if stream <= Stream.STDERR else b"launch: " + data + b"\n"
            text += line[offset:]
            offset = max(offset - len(line), 0)
        if len(text) >= 2**20:
            yield bytes(text)
            text.clear()
    yield bytes(text)
