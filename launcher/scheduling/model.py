"""What a waiting job tells the others, and what the policy decides for it."""

from dataclasses import dataclass, replace

from msgspec import Struct

from launcher.placement import Demand, Placement, Reservation

RESUME_SUFFIX = "-resume"


@dataclass(frozen=True)
class Ticket:
    """A waiting job's or sweep's entry in the queue, or that of a suspended run which is to go on."""

    id: str
    name: str
    user: str
    since: float
    demand: Demand
    priority: int = 0
    runs: int = 1
    """How many runs of a sweep would start now, each with that demand."""
    next_in_line_since: float | None = None
    """Since when it is next in line."""
    version: int = 1
    front_since: float | None = None
    """Since when it is the first of its user's jobs that wait for other jobs."""
    starts_by: float | None = None
    """Set once it has been given a latest start. Nobody overtakes it then."""
    limit_s: float | None = None
    """The longest that a run can hold its reservation."""
    expected_s: float | None = None
    give_way_s: float | None = None
    """For a preemptible job, its `stop_grace`; None for any other."""
    backlog: int = 0
    """All of a sweep's queued runs, where that is more than `runs`."""
    waiting_for: str = ""
    """Why none of them would start now, if none would."""

    @property
    def resumes(self) -> bool:
        """Whether it stands for a suspended run."""
        return self.id.endswith(RESUME_SUFFIX)

    @property
    def is_preemptible(self) -> bool:
        """Whether its runs take only what no other job wants."""
        return self.give_way_s is not None

    @property
    def run_id(self) -> str:
        """The job, the sweep or the suspended run that it stands for."""
        return self.id.removesuffix(RESUME_SUFFIX)

    def with_standing_of(self, other: "Ticket | None") -> "Ticket":
        """Return the ticket with what another has earned by waiting, or with none of that."""
        if other is None:
            return replace(self, next_in_line_since=None, front_since=None, starts_by=None)
        return replace(
            self, next_in_line_since=other.next_in_line_since, front_since=other.front_since, starts_by=other.starts_by
        )

    def reservation(self, placement: Placement, container: str, now: float) -> Reservation:
        """Return what one of its runs would hold if it started now."""
        deadline = None if self.limit_s is None or self.is_preemptible else now + self.limit_s
        held = Reservation(self.id, self.name, self.user, placement, container, created=now, deadline=deadline)
        return replace(held, expected_s=self.expected_s, give_way_s=self.give_way_s)


class Decision(Struct):
    """What the policy decides for one ticket: the runs that start now, and why the rest wait."""

    ticket: Ticket
    placements: list[Placement] = []
    awaited: list[Placement] = []
    """Those of the runs that start as soon as the victims have given way."""
    victims: list[Reservation] = []
    """Preemptible jobs that are to give way, and idle ones that are to be suspended."""
    reason: str = ""
    """Why it, or the rest of its runs, must wait."""
    next_in_line: bool = False
    """Capacity is held for it as running jobs end."""
    is_front: bool = False
    """It is the first of its user's jobs that wait for other jobs."""
    starts_by: float | None = None
    """For the first in line, if time limits bound its wait."""

    @property
    def needs_wakeup(self) -> bool:
        """Whether its supervisor has something to do: start a run, or correct its ticket."""
        ticket = self.ticket
        decided = self.next_in_line, self.is_front, self.starts_by is not None
        posted = tuple(each is not None for each in (ticket.next_in_line_since, ticket.front_since, ticket.starts_by))
        return bool(self.placements) or (decided != posted and not self.awaited)

    def renewed_ticket(self, now: float) -> Ticket:
        """Return the ticket with the standing that this decision gives it. While it awaits victims, that stays."""
        ticket = self.ticket
        if self.awaited:
            return ticket
        return replace(
            ticket,
            next_in_line_since=(ticket.next_in_line_since or now) if self.next_in_line else None,
            front_since=(ticket.front_since or now) if self.is_front else None,
            starts_by=self.starts_by and (ticket.starts_by or self.starts_by),
        )
