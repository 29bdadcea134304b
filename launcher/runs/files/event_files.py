"""Finds the TensorBoard event files that a run has written, wherever they are by now."""

import os
from collections.abc import Iterable
from pathlib import Path

from launcher.project import rules, storage
from launcher.runs.files.run_files import RunFiles, event_files_among
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record


def of_run(run: Record, state_dir: str) -> dict[str, Path]:
    """Return a run's event files, each under a relative path that stays the same when the file moves."""
    folder = RunFolder(state_dir, run.id)
    files, output = RunFiles(run, folder), Path(run.output_dir)
    found = {
        name.removeprefix(f"{files.kept.name}/"): output / name for name in event_files_among(storage.files_in(output))
    }
    found |= {f"home/{name}": folder.home / name for name in event_files_among(storage.files_in(folder.home))}
    resumed = (RunFiles(run, RunFolder(state_dir, each)).event_files() for each in run.resumes)
    for name in files.event_files().union(*resumed):
        places = (files.view.folder / name, files.kept / name, Path(run.job.code, name))
        if file := next((place for place in places if place.is_file()), None):
            found[name] = file
    return {name: file for name, file in found.items() if file.is_file()}


def in_project(project: str) -> list[str]:
    """Return the relative paths of a project's event files, apart from those in datasets and environments."""
    found: list[str] = []
    for parent, folders, names in os.walk(project):
        skipped = rules.DATASET_FOLDERS if parent == project else ()
        is_generated = rules.is_generated([*folders, *names])
        folders[:] = [each for each in folders if not (is_generated or each.startswith(".") or each in skipped)]
        found += (os.path.relpath(f"{parent}/{name}", project) for name in event_files_among(names))
    return found


def named_after(run: Record, in_project: Iterable[str]) -> dict[str, Path]:
    """Return those of the project's event files whose names have the host name of one of a run's containers.

    This finds what no guard has reported, as with `guard: false`, or where TensorFlow does the writing.
    """
    containers = filter(None, [run.container, *(each.container for each in run.attempt_results)])
    hosts = {container[:12] for container in containers}
    return {name: Path(run.job.code, name) for name in in_project if hosts & {*os.path.basename(name).split(".")}}
