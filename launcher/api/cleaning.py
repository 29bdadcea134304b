"""Removes old runs."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.api.records import stream_records
from launcher.errors import Exit, LaunchError, logger, suppress_and_log
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record, root_of
from launcher.runs.store import History
from launcher.runtime.docker import DockerRuntime
from launcher.settings.load import load_settings


@dataclass(frozen=True)
class OldRun:
    """A job or a sweep that can be removed, with its folders and their size."""

    id: str
    name: str
    finished_at: float
    folders: tuple[str, ...]
    bytes: int


def old_runs(age: float) -> list[OldRun]:
    """Return the jobs that ended more than `age` seconds ago, except those that another job or a container needs."""
    state_dir, cutoff = load_settings().state_dir, time.time() - age
    old: list[tuple[str, str, float, list[Path]]] = []
    paths_in_use = _mounted_paths()
    for record, runs in stream_records():
        if record.active or record.supervisor_pid or (record.finished_at or 0) > cutoff:
            paths_in_use.update(_paths_needed_by(record, state_dir))
        else:
            folders = [RunFolder(state_dir, each.id).path for each in (record, *(runs or ()))]
            old.append((record.id, record.name, record.finished_at or 0, folders))
    in_use = {folder for path in map(Path, map(os.path.realpath, paths_in_use)) for folder in (path, *path.parents)}
    return [
        OldRun(job_id, name, finished_at, tuple(map(str, folders)), sum(map(_size, folders)))
        for job_id, name, finished_at, folders in old
        if in_use.isdisjoint(folder.resolve() for folder in folders)
    ]


def remove(runs: Sequence[OldRun]) -> None:
    """Remove these jobs' records, logs, snapshots and output folders. A folder that was given with --output stays."""
    removed, failure = [], None
    # All folders go first: on a full disk, the history cannot even delete a record.
    for run in runs:
        try:
            for folder in filter(os.path.lexists, run.folders):
                shutil.rmtree(folder)
            removed.append(run.id)
        except OSError as error:
            logger.warning("cannot remove %s: %s", folder, error)
            hint = "A job with `user: root` leaves files that only root can remove."
            failure = failure or LaunchError(
                Exit.UNAVAILABLE, "folder", f"cannot remove {folder}: {error.strerror}", hint
            )
    History(load_settings().state_dir).forget(*removed)
    if failure:
        raise failure


def _paths_needed_by(record: Record, state_dir: str) -> Iterator[str]:
    yield record.output_dir  # It may have resumed an older job's.
    if record.active:
        yield from (record.job.code, *(mount.source for mount in record.job.mounts))
        yield from (str(RunFolder(state_dir, root_of(other)).path) for other in record.after)


def _mounted_paths() -> set[str]:
    with suppress_and_log("see what running containers mount", LaunchError):
        return DockerRuntime().mounted_paths()
    return set()


def _size(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress_and_log("measure a file", OSError):
                size += os.lstat(os.path.join(parent, name)).st_size
    return size
