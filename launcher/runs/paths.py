"""Every path under the user's state folder."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from launcher.errors import suppress_and_log
from launcher.host.files import atomic_write


def host_state(state_dir: str) -> Path:
    """Return the folder for this host's files. Homes are often shared between machines, and SQLite cannot be."""
    return Path(state_dir, "hosts", os.uname().nodename)


def make_host_state(state_dir: str) -> Path:
    """Make the state folder and that for this host's files, both closed to other users, and return the latter.

    Call it before anything is written there. In a state folder that is not the caller's alone, `runs` is closed.
    """
    if not _make_private(Path(state_dir)):
        _make_private(Path(state_dir, "runs"))
    _make_private(folder := host_state(state_dir))
    return folder


def _make_private(folder: Path) -> bool:
    """Make a folder or close an existing one, and tell whether that worked. Another user's, or one like /tmp, stays."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:
        return False
    with suppress_and_log(f"close {folder} to other users", OSError):
        if status.st_mode & 0o077:
            folder.chmod(0o700)
        return True
    return False


def command_log(state_dir: str) -> Path:
    """Return the file for what commands log."""
    return host_state(state_dir) / "commands.log"


def built_images_dir(state_dir: str) -> Path:
    """Return the folder with a file for each image that has been built for the user's jobs."""
    return host_state(state_dir) / "images"


def pending_dir(state_dir: str) -> Path:
    """Return the folder with a file for each submission that has no record yet."""
    return host_state(state_dir) / "pending"


def sent_dir(state_dir: str, make: bool = True) -> Path:
    """Return the folder that says which jobs and files have gone to other machines."""
    if make:
        make_host_state(state_dir)
        Path(state_dir, "sent").mkdir(exist_ok=True)
    return Path(state_dir, "sent")


def job_owning(path: str, state_dir: str) -> str | None:
    """Return the id of the job or the run in whose folder a path lies, if it lies in one."""
    runs, real = os.path.realpath(os.path.join(state_dir, "runs")) + "/", os.path.realpath(path)
    return real.removeprefix(runs).partition("/")[0] if real.startswith(runs) else None


class _Entry:
    """An attribute of `RunFolder` that gives the path of this name in it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "RunFolder", _: type) -> Path:
        return folder.path / self._name


class RunFolder(Struct, frozen=True):
    """The folder of a job, a sweep, or one run of a sweep. Other versions use the same names."""

    state_dir: str
    id: str

    log = _Entry("log")
    """The job's output and the launcher's messages."""
    output = _Entry("output")
    """The default for /workspace/output."""
    view = _Entry("code")
    """The run's view of its project. With `snapshot: true` it stays."""
    frozen_code = _Entry("code.json")
    """The list of the job's code as it was submitted."""
    merge_steps = _Entry("merge.json")
    """What is to become of each file that the job's runs wrote, while those move into the project."""
    owners = _Entry("owners.json")
    """For a sweep that has not succeeded, which of its runs wrote each file that has moved into the project."""
    series = _Entry("series")
    """The run's metrics at each step."""
    event_files = _Entry("events.json")
    """The TensorBoard files that the run has written beside its code."""
    home = _Entry("home")
    """The run's HOME, until the job ends."""
    guard = _Entry("guard")
    """What the run shares with its guard, until the job ends."""
    recipe = _Entry("recipe")
    """The key of the `prepare` recipe whose result the job's runs get."""
    lock = _Entry("lock")
    """The file that the supervisor keeps locked."""
    debug_log = _Entry("debug.log")
    """What the back end has logged about the job, which `--verbose` shows."""
    crashes = _Entry("crashes")
    """A file with a line for each supervisor that has crashed."""

    @property
    def path(self) -> Path:
        """The folder itself."""
        return Path(self.state_dir, "runs", self.id)

    @classmethod
    def all_frozen_code(cls, state_dir: str) -> Iterator[Path]:
        """Yield where each job would have its `frozen_code`, whichever host has its record."""
        yield from (cls(state_dir, folder.name).frozen_code for folder in Path(state_dir, "runs").glob("*/"))

    def step(self, name: str) -> "RunFolder":
        """Return the folder of a step that goes before the job's runs."""
        return RunFolder(self.state_dir, f"{self.id}/{name}")

    @property
    def unsaved(self) -> Path:
        """The job's record, while the history cannot take it."""
        return self.path / f"unsaved-{os.uname().nodename}.json"


def write_private(file: Path, text: str, replace: bool = True) -> None:
    """Write a file that only its owner can read, whole or not at all. Without `replace`, raise if it exists."""
    with atomic_write(file, 0o600, replace) as stream:
        stream.write(text.encode())
