"""Keeps the runs of a sweep from finding each other's files when some of them run again.

A file that one run wrote moves into the project, although an unfinished run may just not have come so far.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.project import rules, storage
from launcher.project.activity import Written
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record

_Owners = dict[str, tuple[dict[str, str], Written]]
"""By file: the parameters of the run that wrote it, and how it left it."""


def note_owners(root: Record, runs: Sequence[Record], moved: Mapping[str, Sequence[str]], state_dir: str) -> None:
    """If some of a sweep's runs have not succeeded, note whose each file is that has moved into the project."""
    if (
        root.job.sweep
        and any(run.state != "succeeded" for run in runs)
        and (file := _file(root, state_dir)).parent.exists()
    ):
        owners, parameters = storage.load(file, _Owners) or {}, {run.id: run.parameters for run in runs}
        for name, (writer, *others) in moved.items():
            status = storage.status_of(Path(root.job.code, name))
            if status and not others and not name.endswith(rules.LINE_SUFFIXES):
                owners[name] = parameters[writer], Written(writer, status.st_size, status.st_mtime_ns)
        storage.save(file, owners)


def files_of_other_runs(run: Record, state_dir: str) -> list[str]:
    """Return the project's files that a rerun must not see."""
    owners = storage.load(_file(run, state_dir), _Owners) if run.rerun_of else None
    others = ((name, written) for name, (parameters, written) in (owners or {}).items() if parameters != run.parameters)
    return [name for name, written in others if written.holds_for(storage.status_of(Path(run.job.code, name)))]


def _file(record: Record, state_dir: str) -> Path:
    return RunFolder(state_dir, record.rerun_of or record.root).owners
