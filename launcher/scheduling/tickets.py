"""What a waiting job tells the others. Supervisors outlive an upgrade, so a key is never renamed or newly required."""

import json
from functools import lru_cache

import msgspec
from msgspec import Struct

from launcher.job import MAX_RUNS
from launcher.placement import Demand, Placement, Reservation
from launcher.values import replace

RESUME_SUFFIX = "-resume"
_LARGEST_NUMBER = 2**40
"""Beyond any size in MiB and any Unix time, and small enough for the policy's arithmetic."""


class Ticket(Struct, frozen=True):
    """A waiting job's or sweep's entry in the queue, or that of a suspended run which is to go on."""

    id: str
    name: str
    user: str
    since: float
    demand: Demand
    priority: int = 0
    runs: int = 1
    """How many runs of a sweep would start now, each with that demand."""
    next_in_line_since: float | None = msgspec.field(default=None, name="earmarked_at")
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


def encode(ticket: Ticket) -> bytes:
    """Return the text of a ticket's file."""
    return json.dumps(msgspec.to_builtins(ticket)).encode()


@lru_cache(maxsize=1024)  # The watcher reads the same tickets again and again.
def decode(data: bytes) -> Ticket:
    """Read a ticket that another user has written. Raises ValueError unless every value is possible."""
    try:
        ticket = msgspec.convert(json.loads(data), Ticket)
    except (RecursionError, OverflowError, msgspec.ValidationError) as error:
        raise ValueError(str(error)) from error
    demand = ticket.demand
    sizes = (demand.count, demand.cpus, demand.ram_mib, demand.share_mib or 0, demand.busy_percent or 0)
    times = (ticket.since, ticket.next_in_line_since, ticket.front_since, ticket.starts_by)
    durations = (ticket.limit_s, ticket.expected_s, ticket.give_way_s)
    if not all(0 <= (n or 0) <= _LARGEST_NUMBER for n in (*sizes, *times, *durations)):
        raise ValueError("a size or a time is out of range")
    counts = (ticket.runs, ticket.backlog)
    if not (min(counts) >= 0 and 0 < max(counts) <= MAX_RUNS) or abs(ticket.priority) > _LARGEST_NUMBER:
        raise ValueError("its number of runs or its priority is out of range")
    if len(set(demand.pool)) < len(demand.pool):
        raise ValueError("it names a GPU twice")
    return ticket
