"""Copies a job's outputs and logs into a folder, from this machine or from the job's host."""

import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct

from launcher.api.finding import find
from launcher.api.handle import find_within
from launcher.errors import Exit, LaunchError, folder_error
from launcher.host.files import DRAFT_PREFIX
from launcher.project import manifest, storage
from launcher.remote.calls import on, remote_callable
from launcher.remote.connection import Retry, UnreachableError
from launcher.runs.log import Stream, last_written
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record
from launcher.settings.load import settings_to_follow_jobs

LOG_NAME = "launch.log"

_FETCHED = ".launch-fetched.json"
"""Lists the files that are ours to replace, as long as nobody has changed them."""
_Version = tuple[int, int]
"""A file's size, and the whole seconds of its last change."""


class Fetched(Struct):
    """What has become of a job's files."""

    id: str
    folder: str
    copied: list[str] = []
    unchanged: list[str] = []
    kept: list[str] = []
    """The user's files of the same names, which stay as they are."""
    left_out: list[str] = []
    """Links, and files that changed while they were read."""


def fetch(
    name_or_id: str, folder: str | os.PathLike[str] | None = None, on_progress: Callable[[int, int], None] | None = None
) -> Fetched:
    """Copy a job's outputs into a folder, by default one named after its id. A copy that was cut short goes on.

    It replaces only what an earlier fetch has written. `on_progress` gets the bytes that are done, and those in all.
    """
    handle = find(name_or_id)
    target, listed = Path(os.path.realpath(folder or handle.id)), on(handle.host, _list)(handle.id)
    result, wanted = Fetched(handle.id, str(target)), dict[str, _Version]()
    try:
        target.mkdir(parents=True, exist_ok=True)
        ours = storage.load(target / _FETCHED, dict[str, tuple[str, _Version, _Version]]) or {}
        for name, version in listed.items():
            here = _version(_inside(target, name))
            is_ours = name in ours and ours[name][::2] == (handle.id, here)
            if version is None:
                result.left_out.append(name)
            elif here == version or (is_ours and ours[name][1] == version):
                result.unchanged.append(name)
            elif here and not is_ours:
                result.kept.append(name)
            else:
                wanted[name] = version
        try:
            for name, is_whole in _download(handle.host, handle.id, target, wanted, on_progress or (lambda *_: None)):
                (result.copied if is_whole else result.left_out).append(name)
                if is_whole and (here := _version(target / name)):
                    ours[name] = handle.id, wanted[name], here
        finally:
            storage.save(target / _FETCHED, ours)
    except OSError as error:
        raise folder_error(error) from None
    return result


def _download(
    host: str | None, job_id: str, target: Path, wanted: dict[str, _Version], on_progress: Callable[[int, int], None]
) -> Iterator[tuple[str, bool]]:
    """Yield each file once it is in place, or has proved to change. Until then it has a hidden name."""

    def draft_of(name: str) -> Path:
        return (target / name).with_name(
            DRAFT_PREFIX + storage.digest(ascii((job_id, name, wanted[name])).encode())[:16]
        )

    left, retry, total = dict(wanted), Retry(60), sum(size for size, _ in wanted.values())
    while left:
        offsets = {name: (_version(draft_of(name)) or (0, 0))[0] for name in left}
        done = total - sum(size - offsets[name] for name, (size, _) in left.items())
        try:
            for name, data, end in on(host, _read)(job_id, offsets):
                retry.reset()
                if name not in left:
                    raise _untrusted(name)
                (draft := draft_of(name)).parent.mkdir(parents=True, exist_ok=True)
                with open(draft, "ab") as stream:
                    done += stream.write(data)
                on_progress(min(done, total), total)
                if end:
                    if is_whole := left.pop(name) == end or name.endswith(LOG_NAME):
                        os.utime(draft, (end[1], end[1]))
                        draft.replace(target / name)
                    draft.unlink(missing_ok=True)
                    yield name, is_whole
        except UnreachableError as error:
            retry.wait(error)


def _inside(target: Path, name: str) -> Path:
    """A host's names are only data, and a link in the folder must not lead one elsewhere."""
    path = target / name
    if "\0" in name or {"", ".", ".."} & set(name.split("/")) or path.parent.resolve() != path.parent:
        raise _untrusted(name)
    return path


def _untrusted(name: str) -> LaunchError:
    return LaunchError(Exit.UNAVAILABLE, "fetch", f"{name!r} would not lie in the folder", "Fetch into a new folder.")


def _version(file: Path) -> _Version | None:
    return (status.st_size, int(status.st_mtime)) if (status := storage.status_of(file)) else None


def _sources(job_id: str) -> dict[str, Path | Record]:
    """Return each file of a job's outputs by its name, and for a log its run."""
    record = find_within(job_id).record()
    output = Path(record.output_dir)
    logs = {f"{run.number}/{LOG_NAME}": run for run in record.runs or () if run.attempts} | {LOG_NAME: record}
    return {name: output / name for name in storage.files_in(output) if DRAFT_PREFIX not in name} | logs


def _version_there(source: Path | Record) -> _Version | None:
    if isinstance(source, Path):
        status = storage.status_of(source)
        return _version(source) if status and stat.S_ISREG(status.st_mode) else None
    log = RunFolder(settings_to_follow_jobs().state_dir, source.id).log
    return (_version(log) or (0, 0))[0], int(last_written(log))


@remote_callable
def _list(job_id: str) -> dict[str, _Version | None]:
    return {name: _version_there(source) for name, source in _sources(job_id).items()}


@remote_callable
def _read(job_id: str, offsets: dict[str, int]) -> Iterator[tuple[str, bytes, _Version | None]]:
    """Yield the pieces of files from these offsets on. The last of each has the version that the file then has."""
    sources = _sources(job_id)
    for name, offset in offsets.items():
        if isinstance(source := sources.get(name), Path):
            yield from ((name, data, None) for data in manifest.pieces_of(source, offset))
        elif source:
            yield from ((name, data, None) for data in _log_text(source.id, offset))
        yield name, b"", (source and _version_there(source)) or (0, 0)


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
