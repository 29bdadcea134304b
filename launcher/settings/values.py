"""The site's and the user's settings, and the folders that the launcher keeps."""

import time
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from launcher.job import Command, Mount, Slurm

ALL_GPUS = "all"
MAX_REASON = 200
"""Characters in what an admin tells other users."""


@dataclass(frozen=True)
class Drain:
    """An admin has closed a card to new jobs. Other versions read it, so a new field has a default."""

    gpu: str
    """A UUID, or `all`."""
    reason: str = ""
    for_user: str | None = None
    """The one user whose jobs it still takes."""
    until: float | None = None
    by: str = ""

    def holds_at(self, now: float) -> bool:
        """Tell whether it has not ended."""
        return self.until is None or now < self.until

    def __str__(self) -> str:
        until = self.until and time.strftime(" until %Y-%m-%d %H:%M", time.localtime(self.until))
        what = f"kept for {self.for_user}" if self.for_user else "drained"
        return f"{what}{until or ''}" + (f": {self.reason}" if self.reason else "")


class Settings(Struct, frozen=True):
    """Holds the settings in force. `settings.load` lists the keys that files may set."""

    host_dir: str
    state_dir: str
    data_dir: str
    exclude_gpus: tuple[str, ...] = ()
    idle_threshold: int = 1024
    """MiB. A card with less than this in use, and no compute process, is idle."""
    headroom: int = 0
    """MiB that shares leave free on each card."""
    gpus_per_user: int | None = None
    stop_overgrown: bool = False
    timeout: float | None = None
    mounts: tuple[Mount, ...] = ()
    notify: Command | None = None
    backend: Literal["docker", "slurm"] = "docker"
    slurm: Slurm = Slurm()
    site_file: str = ""
    """The file that `LAUNCH_CONFIG` names, or else the site's. New drains are stored beside it."""
    site_stamp: tuple[int, int] = (0, 0)
    """Of that file, the site's, and those beside them, when they were read."""
    log_limit: int | None = None
    """MiB."""
    max_timeout: float | None = None
    suspend_idle_after: float | None = None
    overdue_after: float = 12 * 3600.0
    """Seconds as the first of its user's waiting jobs, after which a job goes before those of users who hold less."""
    drains: tuple[Drain, ...] = ()
    hosts: tuple[str, ...] = ()
    """The user's other machines, as ssh names them."""

    def drain_of(self, uuid: str, now: float) -> Drain | None:
        """Return the drain that holds for a card. That is the latest, unless one of its own closes it to everybody."""
        holding = [drain for drain in reversed(self.drains) if drain.gpu in (uuid, ALL_GPUS) and drain.holds_at(now)]
        closing = [drain for drain in holding if drain.gpu == uuid and not drain.for_user]
        return next(iter(closing or holding), None)
