"""Which jobs are at work in a project, and which of its files were written by runs."""

import fcntl
import os
from collections.abc import Container, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from msgspec import Struct

from launcher.errors import suppress_and_log
from launcher.host.files import file_lock, try_lock
from launcher.project import storage


class Presence(Struct, frozen=True):
    """A job that has started in a project, and whose results have not moved back yet."""

    in_place: bool
    since_ns: int
    """A file that has changed after this is somebody else's work, which the job's results must not replace."""


class Written(Struct, frozen=True, array_like=True):
    """The state in which a run has left a file."""

    job_id: str
    size: int
    modified_ns: int
    was_code: bool = False
    """It was code before the run changed it, and is frozen with later jobs too."""

    def holds_for(self, status: os.stat_result | None) -> bool:
        """Tell whether a file with that status is still as the run left it."""
        return status is not None and (status.st_size, status.st_mtime_ns) == (self.size, self.modified_ns)


class ProjectActivity:
    """One project's folder under the state folder. Hold `lock` to change anything, there or in the project."""

    def __init__(self, state_dir: str, project: str) -> None:
        self._runs = Path(state_dir, "runs")
        self._project = project
        self._folder = Path(state_dir, "projects", storage.digest(os.fsencode(os.path.realpath(project)))[:16])
        self._project_descriptor: int | None = None

    def lock(self, name: str = "jobs") -> AbstractContextManager[None]:
        """Return the lock on the list of jobs, or another of the project's locks."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return file_lock(self._folder / f"{name}.lock")

    def jobs(self) -> dict[str, Presence]:
        """Return the user's jobs that are at work in the project."""
        found = {file.stem: storage.load(file, Presence) for file in self._folder.glob("*.job")}
        return {job_id: each for job_id, each in found.items() if each and (self._runs / job_id).exists()}

    def enter(self, job_id: str, wants_place: bool, insists: bool = False) -> Presence:
        """Note that one of a job's runs starts. It works in place if it wants to and is alone, or if it insists."""
        with self.lock():
            others = self.jobs()
            own = others.pop(job_id, None)
            is_alone = self._join_other_users() and not others
            in_place = insists or (wants_place and is_alone)
            if own and own.in_place == in_place:
                return own
            file = self._folder / f"{job_id}.job"
            os.utime(self._folder)  # The files' own clock, which on NFS is the server's.
            starts = [self._folder.stat().st_mtime_ns, *(each.since_ns for each in others.values() if each.in_place)]
            storage.save(file, presence := Presence(in_place, starts[0] if in_place else min(starts)))
            return presence

    def make_folder(self, name: str) -> None:
        """Make a folder at the project's top, which goes with the last job if it has stayed empty."""
        (self._folder / f"{name}.made").touch()
        Path(self._project, name).mkdir(exist_ok=True)

    def leave(self, job_id: str) -> list[str]:
        """Note that a job has ended, and that its results have moved. Return the folders that went with it."""
        removed = []
        with self.lock():
            (self._folder / f"{job_id}.job").unlink(missing_ok=True)
            if (made := list(self._folder.glob("*.made"))) and not self.jobs() and self._join_other_users():
                for mark in made:
                    mark.unlink()
                    with suppress_and_log(f"remove the folder {mark.stem}", OSError):
                        Path(self._project, mark.stem).rmdir()
                        removed.append(mark.stem)
        if self._project_descriptor is not None:
            os.close(self._project_descriptor)
            self._project_descriptor = None
        return removed

    def written(self) -> Mapping[str, Written]:
        """Return the files that are named like code, and that runs have written."""
        with suppress_and_log("read which files runs have written", ValueError):
            return storage.load(self._folder / "written.json", dict[str, Written]) or {}
        return {}

    def note_written(self, job_id: str, names: Iterable[str], code: Container[str]) -> None:
        """Note that a job has written these files as they are now."""
        if new := storage.statuses_of(self._project, names):
            with self.lock():
                old = self.written()
                now = storage.statuses_of(self._project, old)
                written = {name: each for name, each in old.items() if each.holds_for(now.get(name))}
                for name, status in new.items():
                    written[name] = Written(job_id, status.st_size, status.st_mtime_ns, name in code)
                storage.save(self._folder / "written.json", written)

    def _join_other_users(self) -> bool:
        """Take a shared lock on the project's folder, which other users' jobs see. Tell whether nobody else has one."""
        with suppress_and_log("look for other users' jobs in the project", OSError):
            if self._project_descriptor is None:
                self._project_descriptor = os.open(self._project, os.O_RDONLY)
            is_alone = try_lock(self._project_descriptor)
            try_lock(self._project_descriptor, fcntl.LOCK_SH, timeout=1)
            return is_alone
        return True
