"""Moves what a job's runs wrote in their views into the project.

The steps are saved before the first is taken, and each can be taken twice. A run's file is deleted only once its
content is elsewhere. So whoever goes on after a kill comes to the same end, and a full disk loses nothing.
"""

import filecmp
import os
import re
import stat
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum
from pathlib import Path

from msgspec import Struct

from launcher.errors import logger, suppress_and_log
from launcher.project import storage
from launcher.project.view import View, ViewState

_MAX_APPENDED_BYTES = 256 * 2**20
_MAX_HEADER_BYTES = 2**20


class Action(Enum):
    """What is done with one run's version of a file. The values are stored."""

    MOVE = "move"
    APPEND = "append"
    KEEP_SEVERAL = "several"
    """It stays with the run's output, since several runs wrote it."""
    KEEP_CHANGED = "changed"
    """It stays there, since somebody else has written the project's."""
    KEEP_RESUMED = "resumed"
    """It stays there, where the run found it."""


def lines_to_append(name: str, added: bytes, starts_file: bool, first_line: bytes, last_byte: bytes) -> bytes:
    """Return what goes after a file with that first line and last byte, of the bytes that a run has added.

    A run that found no file has written a table's header, which it would have left out after another run.
    """
    header, _, rows = added.partition(b"\n")
    has_number = re.search(rb"(?:^|[,;\t])\s*[-+]?\.?\d[\d.eE+-]*\s*(?:$|[,;\t])", header)
    if starts_file and rows and name.endswith((".csv", ".tsv")) and header + b"\n" == first_line and not has_number:
        added = rows
    needs_line_end = last_byte not in (b"", b"\n") and not added.startswith((b"\n", b"\r")) and added.endswith(b"\n")
    return b"\n" + added if needs_line_end else added


class Source(Struct, frozen=True):
    """One run's view, and the folder for those of its files that cannot move."""

    view: View
    kept: Path


class Outcome(Struct):
    """The names of the files that have moved, and by run and reason of those that have not."""

    moved: dict[str, list[str]] = {}
    """Each with the runs that wrote it."""
    kept: dict[Action | str, dict[str, list[str]]] = {}
    """A reason is an action, or the words of an error."""
    stuck: dict[str, str] = {}
    """By run: why some files are still in its view."""


class _Step(Struct, frozen=True, array_like=True):
    run_id: str
    name: str
    action: Action
    appended_from: int
    target_changed_ns: int | None
    """Of the project's file when the step was decided; None if there was none."""


class _Append(Struct, frozen=True):
    """An append that has begun."""

    step: _Step
    size_before: int


class Merge:
    """The way of one job's files into its project. Hold the project's lock for results meanwhile."""

    def __init__(self, project: str, sources: Mapping[str, Source], journal: Path) -> None:
        self._project = Path(os.path.realpath(project))
        self._sources = sources
        self._steps_file = journal
        self._append_file = journal.with_suffix(".append")

    def run(self, since_ns: int, leave_copies: bool) -> Outcome:
        """Move the files. With `leave_copies`, each run keeps its own too: a job may yet overwrite the project's."""
        steps = storage.load(self._steps_file, list[_Step]) or []
        if not steps and (steps := self._plan(since_ns)):
            with suppress_and_log("save the steps, so they could not be taken up after a kill", OSError):
                storage.save(self._steps_file, steps)
        outcome = Outcome()
        for step in (each for each in steps if each.run_id in self._sources):  # A view goes once its steps are taken.
            source = self._sources[step.run_id]
            file, kept = source.view.folder / step.name, source.kept / step.name
            try:
                reason: Action | str | None = self._take(step, file, leave_copies)
            except OSError as error:
                logger.warning("cannot move %s into the project: %s", step.name, error)
                reason = error.strerror or str(error)
            if reason:
                outcome.kept.setdefault(reason, {}).setdefault(step.run_id, []).append(step.name)
            else:
                outcome.moved.setdefault(step.name, []).append(step.run_id)
            try:
                if os.path.lexists(file) and (reason or leave_copies) and source.kept.resolve() != self._project:
                    storage.move(file, kept)
            except OSError as error:
                outcome.stuck[step.run_id] = error.strerror or str(error)
        return outcome

    def _plan(self, since_ns: int) -> list[_Step]:
        states = {run_id: source.view.state() for run_id, source in self._sources.items()}
        resumed = {run_id: set(state.resumed) for run_id, state in states.items()}
        writers = defaultdict(list)
        for run_id, source in self._sources.items():
            for name in storage.files_in(source.view.folder):
                writers[name].append(run_id)
        steps: list[_Step] = []
        for name, runs in writers.items():
            files = {run_id: self._sources[run_id].view.folder / name for run_id in runs}
            action, starts, target = Action.KEEP_CHANGED, dict[str, int | None](), None
            with suppress_and_log(f"compare the versions of {name}", OSError):
                target = storage.status_of(self._project / name)
                is_changed = self._is_changed(name, target, since_ns, states[runs[0]])
                starts = {run: self._appended_from(name, file, states[run], is_changed) for run, file in files.items()}
                if any(name in resumed[run_id] for run_id in runs):
                    action = Action.KEEP_RESUMED
                elif None not in starts.values():
                    action = Action.APPEND
                elif not all(_are_equal(files[runs[0]], files[other]) for other in runs[1:]):
                    action = Action.KEEP_SEVERAL
                elif not is_changed:
                    action = Action.MOVE
            changed_ns = target.st_ctime_ns if target else None
            steps += (_Step(run_id, name, action, starts.get(run_id) or 0, changed_ns) for run_id in runs)
        return steps

    def _is_changed(self, name: str, target: os.stat_result | None, since_ns: int, state: ViewState) -> bool:
        """Tell whether the project's file is another than the runs were given. Frozen code may be far older."""
        if target is None:
            return False
        if stat.S_ISDIR(target.st_mode) or target.st_ctime_ns > since_ns or name in state.hidden:
            return True
        given = state.originals[name].digest if name in state.originals else None
        return given is not None and given != storage.digest(storage.content_of(self._project / name))

    def _appended_from(self, name: str, file: Path, state: ViewState, is_changed: bool) -> int | None:
        """Return the size of what a run's file began as, if the run has only added to that."""
        size, target, original = file.lstat().st_size, self._project / name, state.originals.get(name)
        if file.is_symlink() or size > _MAX_APPENDED_BYTES or b"\0" in _start_of(file, 4096):
            return None
        if original and original.digest and original.size:
            start = _start_of(file, original.size)
            has_grown = size > original.size and storage.digest(start) == original.digest
            return original.size if has_grown and (name in state.appended or start.endswith(b"\n")) else None
        if (seen := state.appended.get(name)) is not None:
            is_continued = not target.exists() or _start_of(target, seen) == _start_of(file, seen)
            return seen if seen <= size and is_continued else None
        before = target.stat().st_size if target.is_file() and not is_changed else 0
        start = _start_of(target, before) if 0 < before < size else b""
        return before if start.endswith(b"\n") and start == _start_of(file, before) else None

    def _take(self, step: _Step, file: Path, leave_copy: bool) -> Action | None:
        """Take a step, unless that has been done. Return why the run's file must stay, if it must."""
        target = self._project / step.name
        if not os.path.lexists(file):
            return None if step.action in (Action.MOVE, Action.APPEND) else step.action
        if not self._project.is_dir() or target.parent.resolve() != target.parent:  # A link may lead anywhere.
            return Action.KEEP_CHANGED
        if step.action is Action.APPEND:
            if target.is_symlink():
                return Action.KEEP_CHANGED
            self._append(step, file, target)
        elif step.action in (Action.KEEP_SEVERAL, Action.KEEP_RESUMED):
            return step.action
        elif not _are_equal(file, target):
            now = storage.status_of(target)
            if step.action is Action.KEEP_CHANGED or (now and now.st_ctime_ns != step.target_changed_ns):
                return Action.KEEP_CHANGED
            (storage.copy if leave_copy else storage.move)(file, target)
        if step.action is Action.APPEND or not leave_copy:
            with suppress_and_log("remove a file that the job's `user` owns", PermissionError):
                file.unlink(missing_ok=True)
        return None

    def _append(self, step: _Step, file: Path, target: Path) -> None:
        """Append in place, since a job that works in the project may have the file open."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(target, "a+b", buffering=0) as stream:
            descriptor, begun = stream.fileno(), storage.load(self._append_file, _Append)
            end = os.fstat(descriptor).st_size
            before = begun.size_before if begun and begun.step == step else end
            first_line = b"".join(os.pread(descriptor, min(before, _MAX_HEADER_BYTES), 0).partition(b"\n")[:2])
            last_byte = os.pread(descriptor, 1, before - 1) if before else b""
            start = step.appended_from if before else 0
            lines = lines_to_append(step.name, file.read_bytes()[start:], not start, first_line, last_byte)
            arrived = os.pread(descriptor, max(end - before, 0), before)
            if lines in arrived:
                return
            with suppress_and_log("save that an append has begun", OSError):
                storage.save(self._append_file, _Append(step, before))
            rest = memoryview(lines.removeprefix(arrived))
            try:
                while rest:
                    rest = rest[stream.write(rest) :]
                os.fsync(descriptor)
            except OSError:
                if lines.startswith(os.pread(descriptor, len(lines) + 1, before)):  # Nobody else has appended.
                    os.ftruncate(descriptor, before)
                raise


def forget_steps(journal: Path) -> None:
    """Remove the saved steps of a merge that has ended."""
    journal.unlink(missing_ok=True)
    journal.with_suffix(".append").unlink(missing_ok=True)


def _start_of(file: Path, size: int) -> bytes:
    with open(file, "rb") as stream:
        return stream.read(size)


def _are_equal(file: Path, other: Path) -> bool:
    if file.is_symlink() or other.is_symlink():
        return file.is_symlink() and other.is_symlink() and os.readlink(file) == os.readlink(other)
    filecmp.clear_cache()
    return other.is_file() and filecmp.cmp(file, other, shallow=False)
