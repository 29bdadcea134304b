"""The record of a run or a sweep: what is stored, and what `--json` prints."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

import msgspec
from msgspec import Struct

from launcher.diagnosis import Diagnosis, Failure
from launcher.errors import Exit, LaunchError
from launcher.host import Gpu
from launcher.job import Job, Port
from launcher.placement import Demand
from launcher.runs.samples import Samples
from launcher.settings import Settings
from launcher.values import replace

State = Literal["queued", "running", "succeeded", "failed", "cancelled", "timed_out", "skipped", "lost"]
"""Scripts know these eight values and no others. `Phase` is finer."""
EDITED = "-edited"
"""Ends the `code_hash` of a run that worked in its project, and may have read an edit."""


class _Name(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class Phase(_Name):
    """Where a run stands in its life cycle. Only `lifecycle.step` changes it."""

    PREPARING = "preparing"
    QUEUED = "queued"
    HELD = "held"
    STARTING = "starting"
    RUNNING = "running"
    SUSPENDED = "suspended"
    STOPPING = "stopping"
    FINISHED = "finished"


WAITING_PHASES = (Phase.PREPARING, Phase.QUEUED, Phase.HELD)
ATTEMPT_PHASES = (Phase.STARTING, Phase.RUNNING, Phase.SUSPENDED, Phase.STOPPING)


class StopReason(_Name):
    """Why the launcher stops a run."""

    INTERRUPTED = "interrupted"
    CANCELLED = "cancelled"
    TIME_LIMIT = "time_limit"
    STALLED = "stalled"
    OVER_SHARE = "over_share"
    PREEMPTED = "preempted"
    CHECKPOINT_FAILED = "checkpoint_failed"
    PRUNED = "pruned"


STOP_EXIT_CODES = {
    StopReason.INTERRUPTED: int(Exit.INTERRUPTED),
    StopReason.PRUNED: int(Exit.TERMINATED),
    StopReason.CANCELLED: int(Exit.TERMINATED),
    StopReason.STALLED: int(Exit.TIME_LIMIT),
    StopReason.TIME_LIMIT: int(Exit.TIME_LIMIT),
}
"""The reasons that end a run. Any other ends only its attempt."""
STOP_REASONS = {code: reason for reason, code in STOP_EXIT_CODES.items()}
"""For records that have only the code. Of two reasons with one code, the later counts."""


class HoldReason(_Name):
    """Why a run is kept out of the queue."""

    USER = "user"
    SECRETS_UNSET = "secrets_unset"
    ENV_FILE_CHANGED = "env_file_changed"
    UNATTENDED = "unattended"
    """It had no supervisor for over a day."""


class CudaProcess(Struct, frozen=True):
    """The process of a job that uses its GPUs."""

    pid: int
    inner_pid: int
    """As its container numbers it."""
    mib: int
    """What it holds on its fullest card."""


class Suspension(Struct, frozen=True):
    """Why a run is suspended. It is saved before the first step, so that a successor can take the rest."""

    reason: str
    """`user`, `idle` or `preempted`."""
    since: float
    process: CudaProcess | None = None
    is_complete: bool = False
    """Its cards have been given up, so it may go on only through a new reservation."""
    resumes: bool = False
    """It goes on as soon as it gets its cards."""


class GpuName(Struct, frozen=True):
    """A GPU as a record names it."""

    index: int
    uuid: str
    name: str


class RecordedError(Struct, frozen=True):
    """A LaunchError as a record keeps it."""

    kind: str
    message: str
    hint: str

    @classmethod
    def of(cls, error: LaunchError) -> RecordedError:
        """Copy an error's texts."""
        return cls(error.kind, error.message, error.hint)


class AttemptResult(Struct, frozen=True):
    """How one attempt ended."""

    number: int
    started_at: float | None
    finished_at: float
    exit_code: int | None
    """The container's own, even where the run ends with another. None if it has none."""
    gpus: tuple[GpuName, ...]
    diagnosis: Diagnosis | None
    container: str | None = None
    failure: Failure | None = None


class Measurement(Struct, frozen=True):
    """What a run reports for one of its repetitions or files of metrics."""

    metrics: dict[str, Any]
    step: int | float | None = None
    """The best, if there is an objective."""
    file: str | None = None


class BestTrial(Struct, frozen=True):
    """The best setting of one of a search's studies, with the means of its seeds."""

    parameters: dict[str, str]
    metrics: dict[str, float]
    runs: tuple[str, ...]


class EngineIdentity(Struct, frozen=True):
    """Which engine has a run's containers. The engine's own ID would not do: several can share one."""

    address: str
    host: str
    data_root: str

    def is_same_as(self, other: EngineIdentity) -> bool:
        """Tell whether both are one engine, which may be reached through a proxy or have moved its data."""
        return self.address == other.address or (self.host, self.data_root) == (other.host, other.data_root)


class RecoveryInfo(Struct, frozen=True):
    """What a new supervisor needs, beyond the record, to start a job's waiting runs. It holds no secret."""

    settings: Settings
    demand: Demand
    wait: float | None = None
    skip_compat: bool = False
    tied: bool = False
    visible_devices: str | None = None
    """The submitter's CUDA_VISIBLE_DEVICES."""
    image_id: str | None = None
    """The one image of all runs and attempts, once it is ready."""
    run_count: int = 0
    """A sweep's. A history that was replaced may have fewer."""
    hold_reason: HoldReason | None = None
    """Why the present supervisor holds every run that is to start, now or later."""
    env_files_digest: str | None = None
    """Shows whether the env files still have the values of the submission."""


@dataclass(frozen=True)
class Record:
    """A run or a sweep. Other versions read it, so a field is never renamed and a new one has a default."""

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
    diagnosis: Diagnosis | None = None
    error: RecordedError | None = None
    """Why the launcher ended it, where that was not the user's wish."""
    warnings: tuple[str, ...] = ()
    waiting_for: str | None = None
    started_at: float | None = None
    finished_at: float | None = None
    git_commit: str | None = None
    git_dirty: bool | None = None
    code_dir: str = ""
    """Where the files are that it writes beside its code: its view while it has one, and else the project."""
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
    phase: Phase = Phase.PREPARING
    container: str | None = None
    """The id of the current or last attempt's container."""
    attempt_results: tuple[AttemptResult, ...] = ()
    hold_reason: HoldReason | None = None
    after: tuple[str, ...] = ()
    engine: EngineIdentity | None = None
    boot_id: str | None = None
    """Of the host, when the run was submitted or last started."""
    gpu_busy_percent: int | None = None
    """The mean over the last attempt; None unless it had its cards to itself for long enough."""
    peak_tensor_memory_mib: int | None = None
    """As the guard reports it."""
    needed_gpu_memory_mib: int | None = None
    """What it would have held at most without torch's cache, if the guard has reported."""
    free_retries: int = 0
    """Attempts that another job made fail, and that do not count against `retries`."""
    rerun_of: str | None = None
    """For a rerun, the job or sweep that was first submitted, however many reruns lie between."""
    rerun_of_run: str | None = None
    """For a rerun of one run of a sweep, that run. Its parameters would not tell it from an equal point."""
    built_images: tuple[str, ...] = ()
    """The images that were built for it, of which it runs in the last."""
    ports: tuple[Port, ...] = ()
    """Those of the current or last attempt, each with the host's number."""
    suspension: Suspension | None = None
    suspended_seconds: float = 0.0
    """Of the current or last attempt, without a suspension that still lasts."""
    preemptions: int = 0
    """Attempts that were stopped to make room for another job. They do not count against `retries`."""
    code_hash: str | None = None
    """Of the code as it was submitted. None for a shell or a notebook."""
    best_step: int | float | None = None
    """The step that `metrics` is from, if the job has an objective."""
    failure: Failure | None = None
    """Set if it has failed. A sweep has the most common of its runs'."""
    observed: str | None = None
    """What the launcher saw of the last attempt, if that failed: cards, memory, disk and versions."""
    best: tuple[BestTrial, ...] = ()
    """For a search: the best so far, for each combination of its listed parameters."""
    continues: tuple[str, ...] = ()
    """For a search: the earlier ones whose trials count as its own, the oldest first."""
    host: str | None = None
    """The other machine that the record has been read from, as ssh names it."""

    # These are stored, but are not part of the JSON.
    queued_at: float | None = None
    stop_reason: StopReason | None = None
    stop_requested_at: float = 0.0
    is_stop_forced: bool = False
    """It gets no time to save."""
    false_starts: int = 0
    """How often the next attempt's container has failed to start."""
    retry_demand: Demand | None = None
    """What the next attempt asks for, after one that ran out of GPU memory."""
    is_held_by_user: bool = False
    """It is held whenever it would be queued."""
    requested_after: tuple[str, ...] = ()
    """The jobs that `--after` named. In `after`, their reruns may stand in for them."""
    usage_counted_until: float | None = None
    samples: Samples | None = None
    measurements: tuple[Measurement, ...] = ()
    """If there are several. `metrics` then has their mean, or the newest file's values."""
    resumes: tuple[str, ...] = ()
    """The runs whose output folder it goes on in, the oldest first."""
    recovery: RecoveryInfo | None = None
    """On the record that was submitted, while it has a supervisor. Records from version 0.1 have none."""

    @property
    def active(self) -> bool:
        """Whether it waits or runs."""
        return self.state in ("queued", "running")

    @property
    def is_sweep(self) -> bool:
        """Whether it is a sweep's own record, with its runs loaded or not."""
        return self.runs is not None and self.sweep is None

    @property
    def is_drawn(self) -> bool:
        """False for a run of a search whose trial has not begun. Its `parameters` then lack the searched ones."""
        return self.parameters.keys() >= self.job.ranges.keys()

    @property
    def is_pruned(self) -> bool:
        """Whether a search has told it to stop."""
        return self.stop_reason is StopReason.PRUNED

    @property
    def has_ended_well(self) -> bool:
        """Whether it has succeeded or was pruned. Neither fails a sweep."""
        return self.state == "succeeded" or (self.is_pruned and not self.active)

    @property
    def root(self) -> str:
        """The id under which it was submitted: its sweep's, or its own."""
        return self.sweep or self.id

    @property
    def number(self) -> int:
        """A sweep's run's point of the grid, counted from 1."""
        return int(self.id.rpartition("-")[2])

    @property
    def project_dir(self) -> str:
        """What a run mounts unless it gets a view. Without frozen code, a snapshot is a copy in `code_dir`."""
        return self.job.code if self.code_hash else self.code_dir

    @property
    def runs_or_self(self) -> tuple[Record, ...]:
        """A sweep's runs, or a single job as its only run."""
        return self.runs or (self,)

    @property
    def self_and_runs(self) -> tuple[Record, ...]:
        """This record and those of its runs, as the history stores them."""
        return (self, *(self.runs or ()))

    @property
    def ends_by(self) -> float | None:
        """When the time limit of its attempt is up. A preemptible job's stands still while it is suspended."""
        if not self.job.timeout or self.started_at is None or (self.job.preemptible and self.suspension):
            return None
        return self.started_at + self.job.timeout + self.suspended_seconds * self.job.preemptible

    def is_from_earlier_boot(self, boot_id: str | None) -> bool:
        """Tell whether the host has rebooted since the run was submitted or last started."""
        return None not in (self.boot_id, boot_id) and self.boot_id != boot_id

    def with_warning(self, warning: str) -> Record:
        """Return the record with one more warning, unless it has that one already."""
        return self if warning in self.warnings else replace(self, warnings=(*self.warnings, warning))

    def with_host(self, host: str | None) -> Record:
        """Return the record as it is once it has been read from that machine."""
        return replace(self, host=host, runs=self.runs and tuple(run.with_host(host) for run in self.runs))

    def to_json(self) -> dict[str, Any]:
        """Return the `--json` form. It has `error` and `runs` only where they apply."""
        document: dict[str, Any] = msgspec.to_builtins(self)
        for each in (document, *(document["runs"] or ())):
            for key in (*_NOT_IN_JSON, *(key for key in ("error", "runs") if each[key] is None)):
                del each[key]
        return document


_NOT_IN_JSON = (
    *("queued_at", "stop_reason", "stop_requested_at", "false_starts", "retry_demand", "is_stop_forced"),
    *("is_held_by_user", "usage_counted_until", "samples", "measurements", "resumes", "recovery", "requested_after"),
)
_KNOWN_NAMES = {
    key: {each.value for each in names}
    for key, names in (("phase", Phase), ("stop_reason", StopReason), ("hold_reason", HoldReason))
}


def decode_record(document: Any) -> Record:
    """Build a record from its stored form, which any version may have written.

    Where the phase is missing or unknown, it follows from the state. Raises ValueError for what cannot be read.
    """
    try:
        return _with_every_field(msgspec.convert(_with_phase(document), Record))
    except (msgspec.ValidationError, AttributeError, TypeError) as error:
        raise ValueError(str(error)) from error


def _with_every_field(record: Record) -> Record:
    """Set the fields that an older record lacks. msgspec leaves them to the class, and then omits them from JSON."""
    if len(vars(record)) == len(Record.__dataclass_fields__) and len(vars(record.job)) == len(Job.__dataclass_fields__):
        return record
    return replace(record, job=replace(record.job), runs=record.runs and tuple(map(_with_every_field, record.runs)))


def _with_phase(stored: dict[str, Any]) -> dict[str, Any]:
    document = dict(stored)
    for key, names in _KNOWN_NAMES.items():
        if document.get(key) not in names:
            document[key] = None
    if not document["stop_reason"] and document.get("stopping"):
        document["stop_reason"] = STOP_REASONS.get(document["stopping"], StopReason.CANCELLED)
    if not document["phase"]:
        running = Phase.STOPPING if document["stop_reason"] else Phase.RUNNING
        phases = {"queued": Phase.QUEUED, "running": running}
        document["phase"] = phases.get(document.get("state", "queued"), Phase.FINISHED)
    if document.get("runs"):
        document["runs"] = [_with_phase(run) for run in document["runs"]]
    return document


def new_id() -> str:
    """Make the id of a new job or sweep."""
    return os.urandom(4).hex()


def root_of(any_id: str) -> str:
    """Return the id of a run's sweep, or the id itself if it is not of a sweep's run."""
    return any_id.partition("-")[0]


def names_of(gpus: Iterable[Gpu]) -> tuple[GpuName, ...]:
    """Return the GPUs as a record names them."""
    return tuple(GpuName(gpu.index, gpu.uuid, gpu.name) for gpu in gpus)


def count_states(runs: Iterable[Record]) -> str:
    """Sum up runs as in `3 queued, 1 running`."""
    return ", ".join(f"{count} {state}" for state, count in sorted(Counter(run.state for run in runs).items()))


def group_by_failure(runs: Iterable[Record]) -> list[list[Record]]:
    """Return the runs that failed in one place with one line, apart from its numbers. The largest group is first."""
    groups: dict[tuple[str, str | None], list[Record]] = {}
    for run in runs:
        if run.failure:
            groups.setdefault((re.sub(r"[0-9][0-9.]*", "0", run.failure.line), run.failure.where), []).append(run)
    return sorted(groups.values(), key=len, reverse=True)
