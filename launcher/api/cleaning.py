"""Removing old runs."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.api.handle import records
from launcher.errors import Exit, LaunchError
from launcher.runs.paths import RunFolder
from launcher.runs.store import History
from launcher.settings.load import load_settings


@dataclass(frozen=True)
class OldRun:
    id: str
    name: str
    finished_at: float
    folders: tuple[str, ...]
    bytes: int


def old_runs(age: float) -> list[OldRun]:
    """Jobs that ended more than `age` seconds ago, but not one whose output folder a later job has resumed."""
    state_dir, cutoff = load_settings().state_dir, time.time() - age
    everything = records()
    old = [r for r in everything if not r.active and not r.supervisor_pid and (r.finished_at or 0) <= cutoff]
    old_ids = {record.id for record in old}
    in_use = {folder for r in everything if r.id not in old_ids for folder in Path(r.output_dir).parents}
    found = []
    for record in old:
        folders = [RunFolder(state_dir, run.id).path for run in (record, *(record.runs or ()))]
        if folders[0].resolve() not in in_use and folders[0] not in in_use:
            size = sum(map(_size, folders))
            found.append(OldRun(record.id, record.name, record.finished_at or 0, tuple(map(str, folders)), size))
    return found


def remove(run: OldRun) -> None:
    """Its record, log, snapshot and output folder. A folder that was given with --output stays."""
    for folder in run.folders:
        try:
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)
        except OSError as error:
            hint = "A job with `user: root` leaves files that only root can remove."
            message = f"cannot remove {folder}: {error.strerror}"
            raise LaunchError(Exit.UNAVAILABLE, "folder", message, hint) from None
    History(load_settings().state_dir).forget(run.id)


def _size(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                size += os.lstat(os.path.join(parent, name)).st_size
    return size
