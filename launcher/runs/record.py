"""What is remembered of a job: its record (here), its folder, its log and the store of all records."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from launcher.errors import LaunchError
from launcher.host import Gpu
from launcher.job import Job

State = Literal["queued", "running", "succeeded", "failed", "cancelled", "timed_out", "skipped", "lost"]
ACTIVE: tuple[State, ...] = ("queued", "running")


@dataclass(frozen=True)
class GpuName:
    index: int
    uuid: str
    name: str


@dataclass(frozen=True)
class Finding:
    cause: str
    hint: str


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str
    hint: str


@dataclass(frozen=True)
class Record:
    """The stored form and the `--json` form. A field is never renamed, and a new one has a default."""

    id: str
    name: str
    job: Job
    submitted_at: float
    state: State = "queued"
    exit_code: int | None = None
    exit_source: Literal["job", "launcher"] | None = None
    user: str = ""
    backend: Literal["docker", "slurm"] = "docker"
    image: str = ""
    image_digest: str | None = None
    cpu_fallback: bool = False
    require_gpu: bool = False
    driver: str | None = None
    gpus: tuple[GpuName, ...] = ()
    gpu_memory_mib: int | None = None
    """The share that the last attempt was promised; None for whole cards."""
    peak_gpu_memory_mib: int | None = None
    suggested_gpu_memory_mib: int | None = None
    """A share that would have done, where the job asked for far more."""
    attempts: int = 0
    diagnosis: Finding | None = None
    error: Failure | None = None
    """Why the launcher ended it, where that was not the user's wish."""
    warnings: tuple[str, ...] = ()
    waiting_for: str | None = None
    started_at: float | None = None
    finished_at: float | None = None
    git_commit: str | None = None
    git_dirty: bool | None = None
    code_dir: str = ""
    output_dir: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)
    sweep: str | None = None
    """For a run of a sweep, the sweep's id."""
    runs: tuple[Record, ...] | None = None
    """For a sweep, its runs."""
    stopping: int | None = None
    """Once it has been told to stop, the exit code that it will end with."""
    supervisor_pid: int | None = None
    """Set until the job has ended and all that it left is cleared away."""
    slurm_id: str | None = None

    @property
    def active(self) -> bool:
        return self.state in ACTIVE

    @property
    def root(self) -> str:
        """The id under which it was submitted: its sweep's, or its own."""
        return self.sweep or self.id

    @property
    def number(self) -> int:
        """Of a sweep's run: its point of the grid, counted from 1."""
        return int(self.id.rpartition("-")[2])

    def to_json(self) -> dict[str, Any]:
        """`error` and `runs` stand only where they apply, so that their presence can be tested."""
        document: dict[str, Any] = msgspec.to_builtins(self)
        for each in (document, *(document["runs"] or ())):
            for key in ("error", "runs"):
                if each[key] is None:
                    del each[key]
        return document


def new_id() -> str:
    return os.urandom(4).hex()


def root_of(any_id: str) -> str:
    """As `Record.root`, where there is no record."""
    return any_id.partition("-")[0]


def names_of(gpus: Iterable[Gpu]) -> tuple[GpuName, ...]:
    return tuple(GpuName(gpu.index, gpu.uuid, gpu.name) for gpu in gpus)


def failure(error: LaunchError) -> Failure:
    return Failure(error.kind, error.message, error.hint)
