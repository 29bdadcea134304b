"""The scheduling policy, as a pure function. Every waiter computes it from the same tickets, host and ledger."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import Struct

from launcher.host import Host
from launcher.placement import Demand, Placement
from launcher.placement.capacity import FreeCapacity, Occupancy
from launcher.placement.choice import choose_hold, place
from launcher.placement.pool import fraction
from launcher.units import format_size

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Ticket:
    """A waiting job's or sweep's entry in the queue."""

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


class Decision(Struct):
    """What the policy decides for one ticket: the runs that start now, and why the rest wait."""

    ticket: Ticket
    placements: list[Placement] = []
    reason: str = ""
    """Why it, or the rest of its runs, must wait."""
    next_in_line: bool = False
    """Capacity is held for it as running jobs end."""

    @property
    def needs_wakeup(self) -> bool:
        """Whether its supervisor has something to do: start a run, or correct `next_in_line_since`."""
        return bool(self.placements) or self.next_in_line != (self.ticket.next_in_line_since is not None)


class _Wait(NamedTuple):
    reason: str
    next_in_line: bool = False


def schedule(tickets: Iterable[Ticket], occupancy: Occupancy) -> dict[str, Decision]:
    """Decide on every ticket, and return the decisions by id in the order in which they are served.

    The user who holds least goes first, then that user's highest priority, then the oldest. Capacity is held for the
    first ticket that must wait for launched jobs, and those behind it fill the gaps around that.
    """
    lines: dict[str, deque[Ticket]] = defaultdict(deque)
    for ticket in sorted(tickets, key=lambda ticket: (-ticket.priority, ticket.since, ticket.id)):
        lines[ticket.user].append(ticket)
    assignment = _Assignment([ticket for line in lines.values() for ticket in line], occupancy)

    decisions: dict[str, Decision] = {}
    while lines:
        user = min(lines, key=lambda user: _rank(lines[user][0], assignment.gpus_by_user[user]))
        ticket = lines[user][0]
        decision = decisions.setdefault(ticket.id, Decision(ticket))
        answer = assignment.serve(ticket)
        if isinstance(answer, Placement):
            decision.placements.append(answer)
        else:
            decision.reason, decision.next_in_line = answer
        if decision.reason or len(decision.placements) >= ticket.runs:
            lines[user].popleft()
            if not lines[user]:
                del lines[user]
    return decisions


def _rank(ticket: Ticket, gpus: float) -> tuple[float, float, float]:
    """Return the sort key: fewest GPUs in use, then longest next in line, then oldest.

    Without the second, an older sweep would win each time that its last run ends.
    """
    return round(gpus, 6), ticket.next_in_line_since or math.inf, ticket.since


class _Assignment:
    """Gives out the host's capacity, one run at a time."""

    def __init__(self, tickets: Sequence[Ticket], occupancy: Occupancy) -> None:
        self._occupancy = occupancy
        self._free = self._free_without_holds = occupancy.now()
        self._later = occupancy.once_jobs_end()
        self._pack = _crowded(tickets, self._free)
        self._oldest, self._awaited = self._longest_awaited(tickets)
        self._head: Ticket | None = None
        self._claimed: set[str] = set()
        self.gpus_by_user: dict[str, float] = defaultdict(float)
        for reservation in occupancy.reservations:
            self.gpus_by_user[reservation.user] += _size(reservation.placement, occupancy.host)

    def serve(self, ticket: Ticket) -> Placement | _Wait:
        """Place one more of the ticket's runs, or say why it must wait."""
        if ticket is self._oldest:
            self._awaited = None
        placement = self._place(ticket)
        wanted = placement or place(ticket.demand, self._later)
        if wanted is None:
            return _Wait(_why_never(ticket.demand, self._occupancy))
        size, limit = _size(wanted, self._occupancy.host), self._occupancy.settings.gpus_per_user
        if size and limit and self.gpus_by_user[ticket.user] + size > limit + _ROUNDING:
            return _Wait(f"{ticket.user} is at the site's limit of {limit} GPU{'s' * (limit > 1)} a user")
        if placement is None:
            return self._line_up(ticket)
        self._free, self._free_without_holds = self._free.after(placement), self._free_without_holds.after(placement)
        self.gpus_by_user[ticket.user] += size
        return placement

    def _longest_awaited(self, tickets: Sequence[Ticket]) -> tuple[Ticket | None, Placement | None]:
        """Find the oldest ticket that can be served, and the capacity that it would take or hold."""
        for ticket in sorted(tickets, key=lambda ticket: (ticket.since, ticket.id)):
            if wanted := place(ticket.demand, self._free, pack=self._pack) or self._hold_for(ticket, ticket.demand):
                return ticket, wanted
        return None, None

    def _place(self, ticket: Ticket) -> Placement | None:
        """Place a ticket. Those that go before the oldest avoid its cards where they can."""
        aside = self._awaited and place(ticket.demand, self._free.after(self._awaited), pack=self._pack)
        return aside or place(ticket.demand, self._free, pack=self._pack)

    def _line_up(self, ticket: Ticket) -> _Wait:
        """Make the ticket next in line for the cards that no earlier ticket could use, or say whom it waits behind."""
        pool = tuple(uuid for uuid in ticket.demand.pool if uuid not in self._claimed)
        is_first = self._head is None  # Only the very first holds cores and RAM without a card.
        if (pool or is_first) and (hold := self._hold_for(ticket, replace(ticket.demand, pool=pool))):
            self._head = self._head or ticket
            shortfall = _shortfall(replace(ticket.demand, pool=pool), self._free)
            self._free = self._free.after(hold)
            self._claimed.update(pool)
            return _Wait(f"next in line; {shortfall}", next_in_line=True)
        assert self._head
        kept = place(ticket.demand, self._free_without_holds) is not None
        return _Wait(f"{'what is free is kept for' if kept else 'behind'} {self._head.name} ({self._head.user})")

    def _hold_for(self, ticket: Ticket, demand: Demand) -> Placement | None:
        return choose_hold(demand, ticket.next_in_line_since, self._free, self._later)


def _why_never(demand: Demand, occupancy: Occupancy) -> str:
    """Say why a demand would not fit even after all launched jobs have ended."""
    broken = [f"{gpu}: {gpu.fault}" for gpu in occupancy.host.gpus if gpu.fault and gpu.uuid in demand.pool]
    # A card that was lost before NVML started has no UUID.
    if not broken and (lost := len(set(demand.pool) - {gpu.uuid for gpu in occupancy.host.gpus})):
        broken.append(f"{lost} of the GPUs that it could use cannot be found any more")
    return "; ".join(broken) or "processes that were not started through launch hold the cards"


def _shortfall(demand: Demand, free: FreeCapacity) -> str:
    """Say what a demand needs and what is free instead."""
    cards = [free.cards[uuid] for uuid in demand.pool if uuid in free.cards]
    fitting = sum(card.fits(demand.share_mib) for card in cards)
    if fitting >= demand.count:
        if demand.cpus > len(free.cores):
            return f"needs {demand.cpus} of the host's cores, with {len(free.cores)} free"
        return f"needs {format_size(demand.ram_mib)} of RAM, with {format_size(max(free.ram_mib, 0))} free"
    if demand.share_mib is None:
        needed = "an idle GPU" if demand.count == 1 else f"{demand.count} idle GPUs"
        return f"needs {needed}, and there {'are' if fitting > 1 else 'is'} {fitting or 'none'}"
    if demand.count > 1:
        return f"needs {format_size(demand.share_mib)} on {demand.count} GPUs, and that is free on {fitting or 'none'}"
    most = max((card.offer_mib for card in cards), default=0)
    return f"needs {format_size(demand.share_mib)}, and the emptiest GPU has {format_size(most)}"


def _crowded(tickets: Iterable[Ticket], free: FreeCapacity) -> bool:
    """Tell whether somebody would be left waiting if all shares were spread out."""
    for ticket in tickets:
        for _ in range(ticket.runs):
            if (placement := place(ticket.demand, free)) is None:
                return True
            free = free.after(placement)
    return False


def _size(placement: Placement, host: Host) -> float:
    return sum(fraction(placement.share_mib, gpu) for gpu in host.cards(placement.gpus))
