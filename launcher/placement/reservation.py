"""What a run asks of the host, what it is given, and what others hold."""

import math
from typing import Literal

from msgspec import Struct

from launcher.job import Job
from launcher.units import format_size
from launcher.values import replace

DEADLINE_SLACK_S = 10.0
"""A job's own supervisor gets this long after its time limit and its grace, before any launcher kills it."""

_START_UP_S = 2.0


def longest_reservation_s(job: Job) -> float | None:
    """Return the time from the creation of a job's container to its deadline, if it has a time limit."""
    return job.timeout + job.stop_grace + DEADLINE_SLACK_S if job.timeout else None


class Demand(Struct, frozen=True):
    """The GPUs, cores and RAM that a run asks for.

    Queue tickets carry it between versions, so a field is never renamed and a new one has a default.
    """

    pool: tuple[str, ...] = ()
    """UUIDs of the cards that would do."""
    count: int = 0
    share_mib: int | None = None
    """Memory on each card; None for whole cards."""
    order: Literal["pci", "fastest", "ids"] = "pci"
    cpus: int = 0
    ram_mib: int = 0
    busy_percent: int | None = None
    """How busy the run is expected to keep each card, if other runs of the job have shown that."""

    def __str__(self) -> str:
        gpus = "GPU" if self.count == 1 else "GPUs"
        share = f"{format_size(self.share_mib)} on {self.count}" if self.share_mib else f"{self.count} whole"
        parts = [
            self.count and f"{share} {gpus}",
            self.cpus and f"{self.cpus} {'core' if self.cpus == 1 else 'cores'}",
            self.ram_mib and f"{format_size(self.ram_mib)} of RAM",
        ]
        return ", ".join(part for part in parts if part) or "no GPU"


class Placement(Struct, frozen=True):
    """The GPUs, cores and RAM that a run is given."""

    gpus: tuple[str, ...] = ()
    """UUIDs, in the order of cuda:0, cuda:1 and so on."""
    share_mib: int | None = None
    cores: tuple[int, ...] = ()
    ram_mib: int = 0
    busy_percent: int | None = None
    """As in the demand."""


class Reservation(Struct, frozen=True):
    """A placement that a run holds for as long as its container exists and has not exited."""

    id: str
    name: str
    user: str
    placement: Placement
    container: str = ""
    state: str = "created"
    created: float = 0.0
    deadline: float | None = None
    attempt: int = 1
    expected_s: float | None = None
    """How long other runs of the job have taken."""
    give_way_s: float | None = None
    """For a preemptible job, its `stop_grace`; None for any other."""
    timeout_s: float | None = None
    suspended_on: tuple[str, ...] = ()
    """The cards of a suspended job. Its placement has none meanwhile."""

    @property
    def is_preemptible(self) -> bool:
        """Whether it gives way to any job that is not."""
        return self.give_way_s is not None

    @property
    def ends_by(self) -> float | None:
        """When its time limit is up. Without `timeout_s`, only the end of the grace after that is known."""
        if self.deadline is None:
            return None
        return self.created + self.timeout_s if self.timeout_s else self.deadline - DEADLINE_SLACK_S

    def suspended(self) -> "Reservation":
        """Return the reservation as it counts while its job is suspended: with its cores and RAM, and no GPU."""
        return replace(self, placement=replace(self.placement, gpus=()), suspended_on=self.placement.gpus)

    def expected_end(self, now: float) -> float | None:
        """Return when it should end, going by other runs. One that has taken twice as long tells us nothing."""
        if self.expected_s is None or self.suspended_on or now > self.created + 2 * self.expected_s + _START_UP_S:
            return None
        return max(min(self.created + self.expected_s, self.deadline or math.inf), now)

    @property
    def has_exited(self) -> bool:
        """Whether the container has ended, so that it reserves nothing any more."""
        return self.state in ("exited", "dead")

    def __str__(self) -> str:
        share = format_size(self.placement.share_mib) if self.placement.share_mib else "whole GPU"
        return f"{self.name} ({self.id}, {self.user}, {share})"
