"""The small files in which supervisors publish, for all users, what only they know about a run's container."""

import os
from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct

from launcher.errors import suppress_and_log
from launcher.scheduling.shared_folder import ID, SharedFolder, is_fresh

_MAX_BYTES = 4096
_Time = Annotated[float, Meta(ge=0, le=2**40)]


class Posting(Struct, frozen=True):
    """What is published. Other versions read it, so a field is never renamed and a new one has a default."""

    container: str


class Activity(Posting, frozen=True):
    """How a running job is doing."""

    idle_since: _Time | None = None
    """None while it is at work, or may be."""
    can_give_back: bool = False
    """It goes beyond its share only by torch's cache, which it would empty for a waiting job."""
    crowded_out_by: str | None = None
    """Once it has run out of GPU memory within its share: the container that had taken that memory."""
    can_suspend: bool = False
    """Its supervisor would try to suspend it, and has not been refused that."""


class SuspensionNotice(Posting, frozen=True):
    """Says that a paused container holds no GPU. One that somebody has paused by hand has no such file."""

    since: _Time = 0.0
    reason: str = ""


class Deadline(Posting, frozen=True):
    """When any launcher may kill a preemptible job. A suspension moves that time, and a label cannot change."""

    at: _Time


P = TypeVar("P", bound=Posting)


class Postings(Generic[P]):
    """Writes our jobs' files and reads everybody's. Where the folder cannot be used, that is logged."""

    def __init__(self, shared: SharedFolder, folder: str, kind: type[P], must_be_fresh: bool) -> None:
        self._shared = shared
        self._folder = folder
        self._kind = kind
        self._must_be_fresh = must_be_fresh

    def post(self, name: str, posting: P) -> bool:
        """Add, replace or renew a file, and tell whether that worked. Its name begins with a run's id."""
        with suppress_and_log(f"publish {self._folder}/{name}", OSError):
            self._shared.make(self._folder)
            self._shared.write(self._folder, name, msgspec.json.encode(posting))
            return True
        return False

    def withdraw(self, name: str) -> None:
        """Remove one file."""
        if os.path.isdir(os.path.join(self._shared.path, self._folder)):
            self._shared.unlink(self._folder, name)

    def read(self) -> dict[str, P]:
        """Return the valid files of all users, by container."""
        return {posting.container: posting for posting in self._shared.read_all(self._folder, ID, self._read)}

    def _read(self, name: str, file: int) -> P | None:
        if self._must_be_fresh and not is_fresh(file):
            return None
        return msgspec.json.decode(os.read(file, _MAX_BYTES), type=self._kind)
