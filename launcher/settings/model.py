"""The site's and the user's settings, and the folders that the launcher keeps."""

from dataclasses import dataclass, field
from typing import Literal

from launcher.job import Command, Mount, Slurm


@dataclass(frozen=True)
class Settings:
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
    slurm: Slurm = field(default_factory=Slurm)
    site_file: str = ""
    site_stamp: tuple[int, int] = (0, 0)
    """Of that file and those beside it in config.d, when they were read."""
    log_limit: int | None = None
    """MiB."""
