"""What only a running job's supervisor knows, published for all users as `activity/RUN` in the shared folder."""

import os
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from launcher.errors import suppress_and_log
from launcher.scheduling.shared_folder import FOREIGN, ID, SharedFolder, is_fresh, opened

_FOLDER = "activity"
_MAX_BYTES = 4096


class Activity(Struct, frozen=True):
    """How a running job is doing. Other versions read it, so a field is never renamed and a new one has a default."""

    container: str
    idle_since: Annotated[float, Meta(ge=0, le=2**40)] | None = None
    """None while it is at work, or may be."""
    can_give_back: bool = False
    """It goes beyond its share only by torch's cache, which it would empty for a waiting job."""
    crowded_out_by: str | None = None
    """Once it has run out of GPU memory within its share: the container that had taken that memory."""


class ActivityDir:
    """Writes our jobs' files and reads everybody's. Where the folder cannot be used, that is logged."""

    def __init__(self, shared: SharedFolder) -> None:
        self._shared = shared

    def post(self, name: str, activity: Activity) -> None:
        """Add, replace or renew a file. Its name is a run's id, or begins with that and a hyphen."""
        draft = f".{name}"
        with suppress_and_log("publish the job's activity", OSError):
            self._shared.make(_FOLDER)
            self._shared.unlink(_FOLDER, draft)
            with self._shared.open(_FOLDER) as folder:
                with opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, folder) as file:
                    os.fchmod(file, 0o644)
                    self._shared.access.mark(file)
                    os.write(file, msgspec.json.encode(activity))
                os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)

    def withdraw(self, name: str) -> None:
        """Remove one file."""
        self._shared.unlink(_FOLDER, name)

    def withdraw_all(self, job_id: str) -> None:
        """Remove the files of a job and of its runs, whichever supervisor made them."""
        for name in self._names():
            if f"{name.lstrip('.')}-".startswith(f"{job_id}-"):
                self.withdraw(name)

    def read(self) -> dict[str, Activity]:
        """Return the valid files of all users, by container."""
        found = (self._read(name) for name in self._names() if ID.fullmatch(name))
        return {activity.container: activity for activity in found if activity}

    def _names(self) -> list[str]:
        if os.path.isdir(os.path.join(self._shared.path, _FOLDER)):
            with suppress_and_log("list the jobs' activity", OSError), self._shared.open(_FOLDER) as folder:
                return os.listdir(folder)
        return []

    def _read(self, name: str) -> Activity | None:
        with (
            suppress_and_log(f"read the activity of {name}", OSError, msgspec.MsgspecError, RecursionError),
            self._shared.open(_FOLDER) as folder,
            opened(name, os.O_RDONLY | FOREIGN, folder) as file,
        ):
            if is_fresh(status := os.fstat(file)) and self._shared.is_trusted(name, status, folder):
                return msgspec.json.decode(os.read(file, _MAX_BYTES), type=Activity)
        return None
