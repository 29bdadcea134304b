"""What the API learns of a machine as a whole: its status, its checks, its usage, its images, and every user's jobs.

The JSON of the commands has these fields, so none is ever renamed. Times are Unix times.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from launcher.errors import Exit, LaunchError
from launcher.host import Gpu, GpuProcess, Host
from launcher.job import Objective, Port
from launcher.runs.record import BestTrial
from launcher.settings.values import Drain


@dataclass(frozen=True)
class GpuStatus:
    """One GPU: its memory, and who is on it."""

    index: int
    mig_instance: int | None
    uuid: str
    name: str
    total_mib: int | None
    used_mib: int | None
    available_mib: int
    """What a share could get now."""
    idle: bool
    fault: str | None
    jobs: tuple[str, ...]
    outside: tuple[GpuProcess, ...]
    """Processes that cannot be traced to those jobs."""
    busy_percent: int | None = None
    drained: bool = False
    drain: Drain | None = None
    host: str | None = None
    """The other machine that has it."""


@dataclass(frozen=True)
class RunningJob:
    """A job that holds a reservation here, or runs on a cluster."""

    id: str
    name: str
    user: str
    since: float
    gpus: tuple[str, ...] = ()
    gpu_memory_mib: int | None = None
    used_mib: int | None = None
    cpus: int = 0
    ram_mib: int = 0
    backend: str = "docker"
    idle_seconds: float | None = None
    """For how long it has had no output, CPU time or GPU work; None if no supervisor says."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """Its latest, if it is the caller's."""
    ports: tuple[Port, ...] = ()
    ends_by: float | None = None
    """When its time limit is up."""
    expected_end: float | None = None
    """Going by how long its earlier runs took."""
    preemptible: bool = False
    phase: str = "running"
    """Or `suspended`, in which it holds no GPU."""
    suspended_on: tuple[str, ...] = ()
    """The cards on which a suspended job will go on."""
    host: str | None = None


@dataclass(frozen=True)
class QueuedJob:
    """A job or a sweep that waits, and why."""

    id: str
    name: str
    user: str
    since: float
    reason: str
    needs: str = ""
    runs: int = 1
    """All of a sweep's that wait. Only its owner sees those that are held."""
    priority: int = 0
    expected_start: float | None = None
    """An estimate, if no other job comes."""
    starts_by: float | None = None
    """The latest start, for the first in line where time limits bound its wait."""
    preemptible: bool = False
    phase: str = "queued"
    """Or `preparing`, `held`, or `suspended` for a run that waits to go on."""
    host: str | None = None


@dataclass(frozen=True)
class SearchStatus:
    """One of the caller's searches that is under way."""

    id: str
    name: str
    objective: Objective | None
    best: tuple[BestTrial, ...]
    host: str | None = None


@dataclass
class Status:
    """All that `launch status` shows."""

    driver: str | None = None
    gpus: list[GpuStatus] = field(default_factory=list)
    running: list[RunningJob] = field(default_factory=list)
    queued: list[QueuedJob] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    searches: list[SearchStatus] = field(default_factory=list)
    hosts: dict[str, str | None] = field(default_factory=dict)
    """The other machines that have answered, each with its driver."""


class HostJob(Struct, frozen=True):
    """A job that has a container or a ticket on the machine, and no record that we can read."""

    id: str
    name: str
    user: str
    is_own: bool = False
    """It is the caller's, and would be in the history if that could be read."""


@dataclass(frozen=True)
class Usage:
    """One user's use of the GPUs. A share counts as its part of the card."""

    user: str
    jobs: int
    """Those that were started, with each run of a sweep as one."""
    gpu_hours: float
    idle_gpu_hours: float
    since: float
    """The start of the period, or of the host's data if they begin later."""


class BuiltImage(Struct, frozen=True):
    """An image that was built for the caller. Its size includes that of its base."""

    name: str
    used_at: float
    bytes: int


class Check(Struct, frozen=True):
    """The result of one of `doctor`'s checks."""

    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    hint: str = ""
    exit_code: int = 0

    @classmethod
    def failure(cls, name: str, error: LaunchError) -> "Check":
        """Return the check that an error has ended."""
        code = Exit.UNFIT if error.exit_code == Exit.UNFIT else Exit.UNAVAILABLE
        return cls(name, "failed", error.message, error.hint, code)


class Findings(Struct, frozen=True):
    """A machine's checks, and the cards that a container could be tried on."""

    checks: list[Check]
    host: Host
    cards: Sequence[Gpu]
