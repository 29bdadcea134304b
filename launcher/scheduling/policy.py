"""Whose turn it is. Every waiter works this out alike, from the same tickets, host and ledger."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from launcher.host import Host
from launcher.placement import Demand, Placement
from launcher.placement.capacity import FreeCapacity, Occupancy
from launcher.placement.choice import earmark, place
from launcher.placement.pool import fraction

_ROUNDING = 1e-9
_NEXT_IN_LINE = "running jobs hold the room, and it is next in line"


@dataclass(frozen=True)
class Ticket:
    """Launchers of every version read tickets, so a field is never renamed and a new one has a default."""

    id: str
    name: str
    user: str
    since: float
    demand: Demand
    priority: int = 0
    runs: int = 1
    """How many runs of a sweep would start now, each with that demand."""
    earmarked_at: float | None = None
    """Since when it is next in line."""
    version: int = 1


@dataclass
class Decision:
    ticket: Ticket
    placements: list[Placement] = field(default_factory=list)
    reason: str = ""
    """Why it, or the rest of its runs, must wait."""

    @property
    def earmarks(self) -> bool:
        return self.reason == _NEXT_IN_LINE

    @property
    def needs_wakeup(self) -> bool:
        """Whether its owner has something to do: to start a run, or to correct `earmarked_at`."""
        return bool(self.placements) or self.earmarks != (self.ticket.earmarked_at is not None)


def schedule(tickets: Iterable[Ticket], occupancy: Occupancy) -> dict[str, Decision]:
    """A turn for each ticket, by id, in the order in which they are served.

    The user who holds least goes first, then that user's highest priority, then the oldest. The first ticket
    that must wait for our own jobs earmarks its cards, and those behind it fill the gaps around them.
    """
    lines: dict[str, deque[Ticket]] = defaultdict(deque)
    for ticket in sorted(tickets, key=lambda ticket: (-ticket.priority, ticket.since, ticket.id)):
        lines[ticket.user].append(ticket)
    allotment = _Allotment([ticket for line in lines.values() for ticket in line], occupancy)

    turns: dict[str, Decision] = {}
    while lines:
        user = min(lines, key=lambda user: _rank(lines[user][0], allotment.held[user]))
        ticket = lines[user][0]
        turn = turns.setdefault(ticket.id, Decision(ticket))
        answer = allotment.serve(ticket)
        if isinstance(answer, Placement):
            turn.placements.append(answer)
        else:
            turn.reason = answer
        if turn.reason or len(turn.placements) >= ticket.runs:
            lines[user].popleft()
            if not lines[user]:
                del lines[user]
    return turns


def _rank(ticket: Ticket, held: float) -> tuple[float, float, float]:
    """Whoever is next in line stays so. Else an older queue would win each time that its last run ends."""
    return round(held, 6), ticket.earmarked_at or math.inf, ticket.since


class _Allotment:
    """The host as it is given out, one run at a time."""

    def __init__(self, tickets: Sequence[Ticket], occupancy: Occupancy) -> None:
        self._occupancy = occupancy
        self._room = self._unmarked = occupancy.now()
        self._later = occupancy.once_jobs_end()
        self._pack = _crowded(tickets, self._room)
        self._eldest, self._awaited = self._longest_awaited(tickets)
        self._head: Ticket | None = None
        self._claimed: set[str] = set()
        self.held: dict[str, float] = defaultdict(float)
        """GPUs by user."""
        for reservation in occupancy.reservations:
            self.held[reservation.user] += _size(reservation.placement, occupancy.host)

    def serve(self, ticket: Ticket) -> Placement | str:
        """FreeCapacity for one more of its runs, or the reason why it must wait."""
        if ticket is self._eldest:
            self._awaited = None
        placement = self._place(ticket)
        wanted = placement or place(ticket.demand, self._later)
        if wanted is None:
            return _why_never(ticket.demand, self._occupancy)
        size, limit = _size(wanted, self._occupancy.host), self._occupancy.settings.gpus_per_user
        if size and limit and self.held[ticket.user] + size > limit + _ROUNDING:
            return f"{ticket.user} is at the site's limit of {limit} GPU{'s' * (limit > 1)} a user"
        if placement is None:
            return self._line_up(ticket)
        self._room, self._unmarked = self._room.after(placement), self._unmarked.after(placement)
        self.held[ticket.user] += size
        return placement

    def _longest_awaited(self, tickets: Sequence[Ticket]) -> tuple[Ticket | None, Placement | None]:
        """The oldest ticket that can be served, and the room that it would take or earmark."""
        for ticket in sorted(tickets, key=lambda ticket: (ticket.since, ticket.id)):
            if wanted := place(ticket.demand, self._room, pack=self._pack) or self._earmark(ticket, ticket.demand):
                return ticket, wanted
        return None, None

    def _place(self, ticket: Ticket) -> Placement | None:
        """Those who go before the eldest keep off its room where they can."""
        aside = self._awaited and place(ticket.demand, self._room.after(self._awaited), pack=self._pack)
        return aside or place(ticket.demand, self._room, pack=self._pack)

    def _line_up(self, ticket: Ticket) -> str:
        """Cards that nobody further ahead could use have a line of their own."""
        pool = tuple(uuid for uuid in ticket.demand.pool if uuid not in self._claimed)
        is_first = self._head is None  # Only the very first earmarks cores and RAM without a card.
        if (pool or is_first) and (mark := self._earmark(ticket, replace(ticket.demand, pool=pool))):
            self._head = self._head or ticket
            self._room = self._room.after(mark)
            self._claimed.update(pool)
            return _NEXT_IN_LINE
        assert self._head
        kept = place(ticket.demand, self._unmarked) is not None
        return f"{'the free room is kept for' if kept else 'behind'} {self._head.name} ({self._head.user})"

    def _earmark(self, ticket: Ticket, demand: Demand) -> Placement | None:
        return earmark(demand, ticket.earmarked_at, self._room, self._later)


def _why_never(demand: Demand, occupancy: Occupancy) -> str:
    """For a demand that the end of all our jobs would not satisfy."""
    broken = [f"{gpu}: {gpu.fault}" for gpu in occupancy.host.gpus if gpu.fault and gpu.uuid in demand.pool]
    return "; ".join(broken) or "processes that were not started through launch hold the cards"


def _crowded(tickets: Iterable[Ticket], room: FreeCapacity) -> bool:
    """Whether somebody would be left waiting if all were spread out."""
    for ticket in tickets:
        for _ in range(ticket.runs):
            if (placement := place(ticket.demand, room)) is None:
                return True
            room = room.after(placement)
    return False


def _size(placement: Placement, host: Host) -> float:
    return sum(fraction(placement.share_mib, gpu) for gpu in host.cards(placement.gpus))
