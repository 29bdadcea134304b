"""What can happen to a run, and what `lifecycle.step` then has to say."""

from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct

from launcher.diagnosis import Diagnosis, Failure
from launcher.errors import LaunchError
from launcher.placement import Demand
from launcher.runs.record import GpuName, HoldReason, Record, StopReason


class Event(Struct, frozen=True, repr_omit_defaults=True):
    """Something that has happened to a run."""


class Prepared(Event, frozen=True):
    """The jobs that it follows have succeeded, and its image and data are there."""


class Held(Event, frozen=True):
    """It must stay out of the queue until somebody acts."""

    reason: HoldReason
    waiting_for: str


class Released(Event, frozen=True):
    """Its owner or a new supervisor lets it wait on, in the queue if it has been prepared. That ends any hold."""


class Allocated(Event, frozen=True):
    """It has been given its GPUs, and on this host a container that has not started yet."""

    container: str | None
    gpus: tuple[GpuName, ...] = ()
    share_mib: int | None = None
    boot_id: str | None = None


class Adopted(Event, frozen=True):
    """A new supervisor has found its container. The record may be older than that container."""

    container: str
    attempt: int
    created_at: float
    share_mib: int | None = None


class Started(Event, frozen=True):
    """Its container runs."""

    at: float


class Suspended(Event, frozen=True):
    """Its container is paused, and holds no GPU."""


class Resumed(Event, frozen=True):
    """It runs again, after a suspension or an attempt at one."""


class NotStarted(Event, frozen=True):
    """Its container never ran."""

    error: LaunchError
    is_final: bool = False
    """Another container would meet the same error."""


class EndedBy(Enum):
    """What ended a container."""

    PROGRAM = auto()
    SIGNAL = auto()
    """Somebody stopped or killed it."""
    WAITER = auto()
    """It is preemptible, and was stopped while it had no supervisor, as a waiting job's launcher does."""
    ENGINE = auto()
    """The engine or the host went down."""


class Exited(Event, frozen=True):
    """Its container has ended."""

    code: int
    started_at: float
    finished_at: float
    ended_by: EndedBy = EndedBy.PROGRAM
    diagnosis: Diagnosis | None = None
    """What the job's output shows, why it was stopped for outgrowing its share, or that it hung."""
    larger_demand: Demand | None = None
    """What another attempt would ask for if this one lacked GPU memory. None if no more is to be had."""
    can_retry: bool = True
    is_in_search: bool = False
    """A search goes on after a reboot by itself, with the trials that this has cut short."""
    was_crowded_out: bool = False
    """It ran out of GPU memory within its share, because another launched job had taken that."""
    why_no_gpu: str | None = None
    """Set if it was given a GPU, and the guard has ended a process that could not use it."""
    failure: Failure | None = None
    """What its output shows, if its exit code is not 0."""
    observed: str | None = None


class Lost(Event, frozen=True):
    """Nothing more can be learnt about it."""

    why: str


class Failed(Event, frozen=True):
    """The launcher cannot go on with it."""

    error: LaunchError


class StopRequested(Event, frozen=True):
    """It is cancelled, or has reached a limit."""

    reason: StopReason
    at: float
    force: bool = False
    """Allow no grace."""


class RunsChanged(Event, frozen=True):
    """For a sweep: these are its runs now."""

    runs: Sequence[Record]


class Message(Struct, frozen=True):
    """A text for the run's log. A warning goes into its record too."""

    text: str
    is_warning: bool = False
