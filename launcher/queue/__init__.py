"""Whose turn it is. Every waiter works this out alike, from the same tickets, host and ledger."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from launcher.placement import Demand, Placement
from launcher.placement.choice import earmark, place
from launcher.placement.pool import fraction
from launcher.placement.room import Occupancy, Room

_ROUNDING = 1e-9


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
    version: int = 1


@dataclass
class Turn:
    ticket: Ticket
    placements: list[Placement] = field(default_factory=list)
    reason: str = ""
    """Why it, or the rest of its runs, must wait."""


def schedule(tickets: Iterable[Ticket], occupancy: Occupancy) -> dict[str, Turn]:
    """A turn for each ticket, by id, in the order in which they are served.

    The user who holds least goes first, then that user's highest priority, then the oldest. The first ticket
    that must wait for our own jobs earmarks its cards, and those behind it fill the gaps around them.
    """
    lines: dict[str, deque[Ticket]] = defaultdict(deque)
    for ticket in sorted(tickets, key=lambda ticket: (-ticket.priority, ticket.since, ticket.id)):
        lines[ticket.user].append(ticket)
    waiting = [ticket for line in lines.values() for ticket in line]
    unmarked = room = occupancy.now()
    later = occupancy.once_jobs_end()
    pack = _crowded(waiting, room)
    eldest, awaited = _longest_awaited(waiting, room, later, pack)
    limit = occupancy.settings.gpus_per_user
    held: dict[str, float] = defaultdict(float)
    for reservation in occupancy.reservations:
        held[reservation.user] += _size(reservation.placement, room)

    turns: dict[str, Turn] = {}
    head: Ticket | None = None
    claimed: set[str] = set()
    while lines:
        user = min(lines, key=lambda user: (round(held[user], 6), lines[user][0].since))
        ticket = lines[user][0]
        turn = turns.setdefault(ticket.id, Turn(ticket))
        placement = place(ticket.demand, room, pack=pack)
        if placement and eldest not in turns:
            placement = place(ticket.demand, room.after(awaited), pack=pack) or placement
        wanted = placement or earmark(ticket.demand, ticket.since, room, later)
        if wanted and wanted.gpus and limit and held[user] + _size(wanted, room) > limit + _ROUNDING:
            turn.reason = f"{user} is at the site's limit of {limit} GPU{'s' * (limit > 1)} a user"
        elif placement:
            turn.placements.append(placement)
            room, unmarked = room.after(placement), unmarked.after(placement)
            held[user] += _size(placement, room)
        elif not wanted:
            turn.reason = _why_never(ticket.demand, occupancy)
        elif mark := _own_earmark(ticket, claimed, room, later) if head else wanted:
            head, room, claimed = head or ticket, room.after(mark), claimed | set(ticket.demand.pool)
            turn.reason = "running jobs hold the room, and it is next in line"
        else:
            assert head
            kept = place(ticket.demand, unmarked) is not None
            turn.reason = f"{'the free room is kept for' if kept else 'behind'} {head.name} ({head.user})"
        if turn.reason or len(turn.placements) >= ticket.runs:
            lines[user].popleft()
            if not lines[user]:
                del lines[user]
    return turns


def _longest_awaited(tickets: Iterable[Ticket], room: Room, later: Room, pack: bool) -> tuple[str, Placement]:
    """The oldest ticket that can be served, and the room for it. Users who go before it keep off that if they can."""
    for ticket in sorted(tickets, key=lambda ticket: (ticket.since, ticket.id)):
        if wanted := place(ticket.demand, room, pack=pack) or earmark(ticket.demand, ticket.since, room, later):
            return ticket.id, wanted
    return "", Placement()


def _own_earmark(ticket: Ticket, claimed: set[str], room: Room, later: Room) -> Placement | None:
    """Cards that nobody further ahead could use have a line of their own."""
    pool = tuple(uuid for uuid in ticket.demand.pool if uuid not in claimed)
    return earmark(replace(ticket.demand, pool=pool), ticket.since, room, later) if pool else None


def _why_never(demand: Demand, occupancy: Occupancy) -> str:
    """For a demand that the end of all our jobs would not satisfy."""
    broken = [f"{gpu}: {gpu.fault}" for gpu in occupancy.host.gpus if gpu.fault and gpu.uuid in demand.pool]
    return "; ".join(broken) or "processes that were not started through launch hold the cards"


def _crowded(tickets: Iterable[Ticket], room: Room) -> bool:
    """Whether somebody would be left waiting if all were spread out."""
    for ticket in tickets:
        for _ in range(ticket.runs):
            if (placement := place(ticket.demand, room)) is None:
                return True
            room = room.after(placement)
    return False


def _size(placement: Placement, room: Room) -> float:
    return sum(fraction(placement.share_mib, room.cards[uuid].gpu) for uuid in placement.gpus if uuid in room.cards)
