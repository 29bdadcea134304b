"""Gives out the host's capacity, one run at a time, and holds it for those that must wait.

Where time limits give the first in line a latest start, others may borrow its room until then.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from launcher.placement import Demand, Placement, Reservation
from launcher.placement.capacity import FreeCapacity, Occupancy
from launcher.placement.choice import choose_hold, place
from launcher.placement.pool import size_of
from launcher.placement.reservation import DEADLINE_SLACK_S
from launcher.scheduling.decision import Decision, awaited_victims, shortfall, why_never
from launcher.scheduling.tickets import Ticket
from launcher.scheduling.victims import after_giving_way, choose_victims
from launcher.values import replace

_ROUNDING = 1e-9

_TO_START_S = 2.0
"""From a decision to the container's creation, with the rounding of its deadline."""
_TO_GIVE_WAY_S = 30.0


class Guarantee(Struct, frozen=True):
    """A time by which a demand fits, whatever the running jobs do."""

    at: float
    cards: tuple[str, ...]
    """Those that will have room for it by then."""

    def lends_to(self, ticket: Ticket, now: float, after_victims: bool) -> bool:
        """Tell whether a run must have ended by then, if it starts now or once others have given way."""
        delay = _TO_START_S + _TO_GIVE_WAY_S * after_victims
        return ticket.limit_s is not None and now + delay + ticket.limit_s <= self.at


def guarantee_for(demand: Demand, occupancy: Occupancy) -> Guarantee | None:
    """Return the earliest deadline by which the demand fits, or None if a job without a time limit is in its way."""

    def free_at(moment: float) -> FreeCapacity:
        return occupancy.without(
            each for each in occupancy.reservations if each.deadline and each.deadline <= moment
        ).now()

    deadlines = sorted({each.deadline for each in occupancy.reservations if each.deadline})
    first = bisect_left(deadlines, True, key=lambda moment: place(demand, free_at(moment)) is not None)
    if first == len(deadlines):
        return None
    cards = free_at(deadlines[first]).cards
    return Guarantee(deadlines[first], tuple(u for u in demand.pool if u in cards and cards[u].fits(demand.share_mib)))


def late_by(give_way_s: float) -> float:
    """Return by how much a preemptible job can delay a guarantee. The slack of the deadlines covers a short grace."""
    return max(give_way_s - DEADLINE_SLACK_S + _TO_START_S, 0)


class _Room:
    """What is free if some jobs give way: beside all holds, and beside all but that for the first in line."""

    def __init__(self, occupancy: Occupancy, gone: Sequence[Reservation]) -> None:
        self.gone = gone
        self.free = self.lent = after_giving_way(occupancy, gone).now()

    def take(self, placement: Placement, is_lendable: bool = False) -> None:
        is_same, self.free = self.free is self.lent, self.free.after(placement)
        self.lent = self.lent if is_lendable else self.free if is_same else self.lent.after(placement)


class Assignment:
    """Serves the tickets of one kind: all that are preemptible, or all that are not."""

    def __init__(self, tickets: Sequence[Ticket], occupancy: Occupancy, ordinary: "Assignment | None" = None) -> None:
        self._occupancy = occupancy
        """With the runs that have been placed so far."""
        self._ordinary = ordinary
        """For preemptible tickets: what the others have been given."""
        preemptible = [] if ordinary else [each for each in occupancy.reservations if each.is_preemptible]
        idle = [
            r for r in occupancy.reservations if r.container in occupancy.idle and not ordinary and not r.is_preemptible
        ]
        self._actual = _Room(occupancy, [])
        self._firm = _Room(occupancy, preemptible) if preemptible else self._actual
        self._utmost = _Room(occupancy, [*preemptible, *idle]) if idle else self._firm
        self._later = occupancy.once_jobs_end()
        for each in (each for each in occupancy.reservations if each.suspended_on and each not in preemptible):
            self._later = self._later.after(each.placement)  # It cannot end before it has had its cards again.
        self._victims: list[Reservation] = []
        self._first: Ticket | None = None
        self._guarantee: Guarantee | None = None
        self._first_holds: list[Placement] = []
        self._other_holds: list[Placement] = []
        self._claimed: set[str] = set()
        self._users_waiting: set[str] = set()
        self._gpus: dict[tuple[str, bool], float] = defaultdict(float)
        """By user, and by whether the jobs are preemptible."""
        for each in occupancy.reservations:
            self._gpus[each.user, each.is_preemptible] += size_of(each.placement, occupancy.host)
        self._pack = _crowded(tickets, self._firm.free)
        self._oldest, self._awaited = self._longest_awaited(tickets)

    def for_preemptible(self, tickets: Sequence[Ticket]) -> "Assignment":
        """Return the assignment of what is left. Held room is part of that, since such jobs leave when it is needed."""
        return Assignment(tickets, self._occupancy, ordinary=self)

    def gpus_of(self, ticket: Ticket) -> float:
        """Return how many GPUs count against a ticket's user. Preemptible jobs count only against their own kind."""
        preemptible = self._gpus[ticket.user, True] if ticket.is_preemptible else 0
        return self._gpus[ticket.user, False] + preemptible

    def serve(self, decision: Decision) -> bool:
        """Add one more of the ticket's runs to its decision, or else the reason why not, and tell which."""
        ticket = decision.ticket
        if ticket is self._oldest:
            self._awaited = None
        demand = self._usable(ticket)
        placement = self._place(ticket, demand)
        displacing = None if placement else self._displace(ticket, demand)
        wanted = placement or (displacing and displacing[0]) or place(demand, self._later)
        if wanted is None:
            decision.reason = why_never(ticket, demand, self._occupancy)
        elif self._is_over_limit(ticket, wanted):
            limit = self._occupancy.settings.gpus_per_user or 0
            decision.reason = f"{ticket.user} is at the site's limit of {limit} GPU{'s' * (limit > 1)} a user"
        elif placement or displacing:
            (decision.placements if placement else decision.awaited).append(wanted)
            if displacing:
                self._victims += displacing[1]
                decision.victims += displacing[1]
                decision.reason = awaited_victims(decision)
            self._take(ticket, wanted)
            return True
        else:
            self._line_up(decision, demand)
        return False

    def _rooms(self) -> Iterable[_Room]:
        return dict.fromkeys((self._actual, self._firm, self._utmost))

    def _take(self, ticket: Ticket, placement: Placement) -> None:
        for room in self._rooms():
            room.take(placement)
        before = self._occupancy
        planned = ticket.reservation(placement, f"planned-{len(before.reservations)}", before.at)
        self._occupancy = replace(before, reservations=[*before.reservations, planned])
        self._gpus[ticket.user, ticket.is_preemptible] += size_of(placement, before.host)

    def _usable(self, ticket: Ticket) -> Demand:
        """Return the ticket's demand without the cards that it is denied now."""
        occupancy, denied = self._occupancy, set[str]()
        if occupancy.settings.drains:
            drains = ((uuid, occupancy.settings.drain_of(uuid, occupancy.at)) for uuid in ticket.demand.pool)
            denied.update(uuid for uuid, drain in drains if drain and drain.for_user != ticket.user)
        if self._ordinary and self._ordinary._guarantee and late_by(ticket.give_way_s or 0):
            denied.update(self._ordinary._guarantee.cards)
        pool = tuple(uuid for uuid in ticket.demand.pool if uuid not in denied) if denied else ticket.demand.pool
        return replace(ticket.demand, pool=pool) if denied else ticket.demand

    def _is_over_limit(self, ticket: Ticket, placement: Placement) -> bool:
        """What fills the gaps behind a job with a latest start must leave that job room within its user's limit."""
        host, limit = self._occupancy.host, self._occupancy.settings.gpus_per_user
        if not limit or not placement.gpus:
            return False
        gpus = self.gpus_of(ticket) + size_of(placement, host)
        if self._guarantee and self._first and self._first.user == ticket.user and not self._may_borrow(ticket, False):
            gpus += size_of(self._first_holds[0], host)
        return gpus > limit + _ROUNDING

    def _may_borrow(self, ticket: Ticket, after_victims: bool) -> bool:
        return self._guarantee is not None and self._guarantee.lends_to(ticket, self._occupancy.at, after_victims)

    def _longest_awaited(self, tickets: Sequence[Ticket]) -> tuple[Ticket | None, Placement | None]:
        """Find the oldest ticket that can be served, and the capacity that it would take or hold."""
        for ticket in sorted(tickets, key=lambda ticket: (ticket.since, ticket.id)):
            demand = self._usable(ticket)
            if wanted := place(demand, self._firm.free, pack=self._pack) or self._hold_for(ticket, demand):
                return ticket, wanted
        return None, None

    def _place(self, ticket: Ticket, demand: Demand) -> Placement | None:
        """Place a ticket in what is free. Those that go before the oldest avoid its cards where they can."""
        free, pack = self._actual.free, self._pack
        aside = self._awaited and place(demand, free.after(self._awaited), pack=pack)
        placement = aside or place(demand, free, pack=pack)
        if placement is None and self._may_borrow(ticket, after_victims=False):
            return place(demand, self._actual.lent, pack=pack)
        return placement

    def _displace(self, ticket: Ticket, demand: Demand) -> tuple[Placement, list[Reservation]] | None:
        """Place a ticket in the room of preemptible jobs, and of idle ones."""
        room, may_borrow = self._utmost, self._may_borrow(ticket, after_victims=True)
        if not room.gone or place(demand, room.lent if may_borrow else room.free) is None:
            return None
        candidates = [each for each in room.gone if each not in self._victims]
        holds = [*self._other_holds, *self._first_holds * (not may_borrow)]
        return choose_victims(demand, after_giving_way(self._occupancy, self._victims), candidates, holds)

    def _line_up(self, decision: Decision, demand: Demand) -> None:
        """Make the ticket next in line for the cards that no earlier ticket could use, or say whom it waits behind."""
        ticket, is_first = decision.ticket, self._first is None
        decision.is_front = ticket.user not in self._users_waiting and not ticket.is_preemptible
        self._users_waiting.add(ticket.user)
        unclaimed = replace(demand, pool=tuple(uuid for uuid in demand.pool if uuid not in self._claimed))
        if is_first and not ticket.is_preemptible:
            self._guarantee = guarantee_for(demand, self._occupancy.without(self._firm.gone))
        # Only the very first holds cores and RAM without a card.
        hold = (
            self._hold_for(ticket, unclaimed, self._guarantee if is_first else None)
            if unclaimed.pool or is_first
            else None
        )
        if hold is None:
            assert self._first
            kept = place(demand, self._firm.lent) is not None
            decision.reason = (
                f"{'what is free is kept for' if kept else 'behind'} {self._first.name} ({self._first.user})"
            )
            return
        decision.next_in_line = True
        standing = "preemptible, so after all others" if ticket.is_preemptible else "next in line"
        decision.reason = f"{standing}; {shortfall(unclaimed, self._firm.free)}"
        self._claimed.update(unclaimed.pool)
        holds = [hold, *self._guaranteed_beside(hold, decision, demand)] if is_first else [hold]
        (self._first_holds if is_first else self._other_holds).extend(holds)
        self._first = self._first or ticket
        for room in self._rooms():
            for each in holds:
                room.take(each, is_lendable=is_first)

    def _guaranteed_beside(self, hold: Placement, decision: Decision, demand: Demand) -> list[Placement]:
        """Set the latest start, and hold the cards that it rests on too, where others are likely to be free sooner."""
        if self._guarantee is None:
            return []
        cards = self._guarantee.cards
        graces = (each.give_way_s or 0 for each in self._firm.gone if not set(cards).isdisjoint(each.placement.gpus))
        decision.starts_by = self._guarantee.at + late_by(max(graces, default=0))
        lacking = demand.count - len(set(hold.gpus) & set(cards))
        others = Demand(tuple(uuid for uuid in cards if uuid not in hold.gpus), lacking, demand.share_mib)
        return list(filter(None, [self._hold_for(decision.ticket, others) if lacking else None]))

    def _hold_for(self, ticket: Ticket, demand: Demand, guarantee: Guarantee | None = None) -> Placement | None:
        """Estimates can be wrong again and again, so the hold of an overdue ticket does not follow them."""
        now, settings = self._occupancy.at, self._occupancy.settings
        at = None if ticket.front_since and now >= ticket.front_since + settings.overdue_after else now
        certain = guarantee.cards if guarantee else ()
        return choose_hold(demand, ticket.next_in_line_since, self._firm.free, self._later, at, certain)


def _crowded(tickets: Iterable[Ticket], free: FreeCapacity) -> bool:
    """Tell whether somebody would be left waiting if all shares were spread out."""
    for ticket in tickets:
        for _ in range(ticket.runs):
            if (placement := place(ticket.demand, free)) is None:
                return True
            free = free.after(placement)
    return False
