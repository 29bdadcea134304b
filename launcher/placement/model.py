"""What a run asks of the host, what it is given, and what others hold."""

from dataclasses import dataclass
from typing import Literal

from launcher.units import format_size


@dataclass(frozen=True)
class Demand:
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


@dataclass(frozen=True)
class Placement:
    """The GPUs, cores and RAM that a run is given."""

    gpus: tuple[str, ...] = ()
    """UUIDs, in the order of cuda:0, cuda:1 and so on."""
    share_mib: int | None = None
    cores: tuple[int, ...] = ()
    ram_mib: int = 0
    busy_percent: int | None = None
    """As in the demand."""


@dataclass(frozen=True)
class Reservation:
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

    @property
    def has_exited(self) -> bool:
        """Whether the container has ended, so that it reserves nothing any more."""
        return self.state in ("exited", "dead")

    def __str__(self) -> str:
        share = format_size(self.placement.share_mib) if self.placement.share_mib else "whole"
        return f"{self.name} ({self.id}, {self.user}, {share})"
