"""Each user's use of the GPUs, as a file `usage-UID-…` in the shared folder that their own supervisors add to.

A file has a sum for each hour of the last week, and for each day of the 400 before that, so it stays small.
"""

import fcntl
import os
import re
from collections import defaultdict
from functools import partial
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from launcher.errors import suppress_and_log
from launcher.host.files import try_lock
from launcher.scheduling.shared_folder import FOREIGN, SharedFolder, opened

_HOUR_S, _DAY_S = 3600, 86400
_HOURS_KEPT_S, _DAYS_KEPT_S = 7 * _DAY_S, 400 * _DAY_S
_NAME = re.compile(r"usage-.*")
_MAX_BYTES = 64 * 1024
_LOCK_TIMEOUT_S = 2.0
_Figure = Annotated[float, Meta(ge=0, le=2**40)]


class Amount(NamedTuple):
    """Runs that were started, and seconds on whole cards, with shares counted as fractions."""

    runs: _Figure = 0
    gpu_s: _Figure = 0
    idle_gpu_s: _Figure = 0

    def plus(self, other: "Amount") -> "Amount":
        """Return the sum of both."""
        return Amount(*(round(one + another, 3) for one, another in zip(self, other, strict=True)))


class _Sums(Struct):
    since: _Figure
    by_start: dict[Annotated[int, Meta(ge=0, le=2**40)], Amount] = {}


class UserTotal(Struct, frozen=True):
    """What one file holds for a period, and when its data begin."""

    uid: int
    amount: Amount
    since: float


class UsageFiles:
    """Adds to the caller's file, and reads everybody's."""

    def __init__(self, shared: SharedFolder) -> None:
        self._shared = shared

    def add(self, amount: Amount, began: float, now: float) -> None:
        """Add to the present hour what was used since `began`. Raises OSError."""
        prefix = f"usage-{os.getuid()}-"
        with self._shared.open("") as folder:
            while True:
                names = (name for name in self._shared.names("") if name.startswith(prefix))
                own = [name for name in names if os.lstat(name, dir_fd=folder).st_uid == os.getuid()]
                # Two that begin at once make two files, which do as well as one.
                name = min(own, default=prefix + os.urandom(4).hex())
                with opened(name, os.O_RDONLY | os.O_CREAT | FOREIGN, folder) as file:
                    if not try_lock(file, fcntl.LOCK_EX, _LOCK_TIMEOUT_S):
                        raise TimeoutError(f"{name} stays locked")
                    if os.fstat(file).st_nlink:  # Otherwise it was replaced while we waited.
                        sums = _added(_decode(name, file) or _Sums(began), amount, now)
                        self._shared.write("", name, msgspec.json.encode(sums))
                        return

    def totals(self, since: float) -> list[UserTotal]:
        """Return each file's sum of the hours and days that reach beyond that time."""
        return self._shared.read_all("", _NAME, partial(_total, since))


def _total(since: float, name: str, file: int) -> UserTotal | None:
    if (sums := _decode(name, file)) is None:
        return None
    status, total = os.fstat(file), Amount()
    for start, amount in sums.by_start.items():
        length = _HOUR_S if start >= status.st_mtime - _HOURS_KEPT_S else _DAY_S
        total = total.plus(amount) if start + length > since else total
    return UserTotal(status.st_uid, total, sums.since)


def _decode(name: str, file: int) -> _Sums | None:
    with suppress_and_log(f"read {name}", msgspec.MsgspecError, RecursionError):
        return msgspec.json.decode(data, type=_Sums) if (data := os.read(file, _MAX_BYTES)) else None
    return None


def _added(sums: _Sums, amount: Amount, now: float) -> _Sums:
    by_start: dict[int, Amount] = defaultdict(Amount)
    for start, each in (*sums.by_start.items(), (int(now), amount)):
        if now - _DAYS_KEPT_S <= start <= now + _DAY_S:
            start -= start % (_HOUR_S if start >= now - _HOURS_KEPT_S else _DAY_S)
            by_start[start] = by_start[start].plus(each)
    return _Sums(max(sums.since, now - _DAYS_KEPT_S), by_start)
