"""Works out the latest start of the first in line, and who may borrow its room until then."""

from bisect import bisect_left
from typing import NamedTuple

from launcher.placement import Demand
from launcher.placement.capacity import FreeCapacity, Occupancy
from launcher.placement.choice import place
from launcher.placement.reservation import DEADLINE_SLACK_S
from launcher.scheduling.tickets import Ticket

_TO_START_S = 2.0
"""From a decision to the container's creation, with the rounding of its deadline."""
_TO_GIVE_WAY_S = 30.0


class Guarantee(NamedTuple):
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
