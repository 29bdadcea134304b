"""Works out an attempt's limits of GPU memory, and whether it must be stopped for cutting into another's promise."""

import math
from collections.abc import Mapping

from msgspec import Struct

from launcher.guard import CardLimit
from launcher.host import Gpu
from launcher.placement import Placement, Reservation
from launcher.placement.capacity import Occupancy, describe_holder, excess_mib, limit_for, neighbours, used_by
from launcher.settings import Settings
from launcher.shares.conflicts import OUTSIDERS, TOLERANCE_MIB, CardConflicts
from launcher.shares.usage import GpuUsage
from launcher.units import format_size

_GROWTH_IN_A_CONFLICT_MIB = 256
"""A job that has not caused a conflict is stopped all the same if it goes on growing."""
_TIME_TO_SHRINK_S = 5.0
"""For a job's guard to learn of a lower limit, and to empty torch's cache."""
_REMEMBER_NEIGHBOURS_S = 10.0
"""From a job's out-of-memory error to the end of its container."""


class Neighbour(Struct, frozen=True):
    """Another job that has lately been on one of the attempt's cards, as it was at its largest."""

    reservation: Reservation
    description: str
    growth_mib: int
    """What it had added beyond its share, at a time when the card could not keep its promises.

    It is 0 if outside processes had added more.
    """
    excess_mib: int
    """All that it held beyond its share at such a time."""
    seen_at: float

    @property
    def blame(self) -> tuple[int, int]:
        """A key to sort by."""
        return self.growth_mib, self.excess_mib


def first_limits(placement: Placement, occupancy: Occupancy) -> list[CardLimit]:
    """Return the limits for a container that is about to be created."""
    share_mib, cards = placement.share_mib, (gpu for gpu in occupancy.host.gpus if gpu.uuid in placement.gpus)
    return [CardLimit(gpu.uuid, share_mib, share_mib and limit_for("", share_mib, gpu, occupancy)) for gpu in cards]


def outgrown_warning(share_mib: int, settings: Settings) -> str:
    """Return the warning for a job that needs more than its share."""
    then = (
        "this site stops such jobs"
        if settings.stop_overgrown
        else "it fails if it reaches for what others were promised"
    )
    return f"the job has outgrown its share of {format_size(share_mib)}; {then}"


class _Excess(Struct, frozen=True):
    """When a job was first seen beyond its limit on a card, and what it held then."""

    since: float
    mib: int


class ShareWatch:
    """Judges one attempt from outside, so it also covers jobs without the guard."""

    def __init__(self, usage: GpuUsage) -> None:
        self.limits: list[CardLimit] = []
        self.held_when_stopped_mib: int | None = None
        self._usage = usage
        self._conflicts = {
            uuid: CardConflicts(usage.container, usage.share_mib or 0, usage.before.get(uuid), usage.peak_mib or 0)
            for uuid in usage.uuids
        }
        self._excess: dict[str, _Excess] = {}
        self._neighbours: dict[str, Neighbour] = {}

    @property
    def is_beyond_share(self) -> bool:
        """Whether it holds more than its share now."""
        return self._usage.share_mib is not None and self._usage.current_mib > self._usage.share_mib

    @property
    def can_give_back(self) -> bool:
        """Whether it goes beyond its share only by torch's cache, and its guard can empty that."""
        usage = self._usage
        if usage.share_mib is None or usage.needed_mib is None:
            return False
        keeps_cache = any(card.keeps_cache for card in usage.tensors.values())
        return usage.is_guarded and not keeps_cache and usage.needed_mib <= usage.share_mib < (usage.peak_mib or 0)

    @property
    def over_limit_since(self) -> float | None:
        """Since when it has been seen beyond its limit on some card."""
        return min((each.since for each in self._excess.values()), default=None)

    def recent_neighbours(self) -> list[Neighbour]:
        """Return the jobs that have lately shared a card with it, the most to blame first."""
        return sorted(self._neighbours.values(), key=lambda each: each.blame, reverse=True)

    def sample(self, occupancy: Occupancy, now: float) -> None:
        """Take in the host and the ledger, and remember who else is on its cards in case it runs out of memory."""
        self._neighbours = {key: n for key, n in self._neighbours.items() if n.seen_at > now - _REMEMBER_NEIGHBOURS_S}
        for gpu in occupancy.host.cards(self._usage.uuids):
            (conflicts := self._conflicts[gpu.uuid]).sample(gpu, occupancy, now)
            for other in neighbours(self._usage.container, gpu, occupancy):
                growth = conflicts.growth.get(other.container, 0)
                if growth < conflicts.growth.get(OUTSIDERS, 0):
                    growth = 0
                excess = excess_mib(other, gpu) if conflicts.has_conflict else 0
                seen = Neighbour(other, describe_holder(other, gpu), growth, excess, now)
                if seen.blame >= self._neighbours.get(other.id, seen).blame:
                    self._neighbours[other.id] = seen

    def set_limits(self, occupancy: Occupancy, wanted: Mapping[str, int]) -> None:
        """Work out the limits for the guard. `wanted` is what waiting jobs would take of each card."""
        cards = [gpu for gpu in occupancy.host.gpus if gpu.uuid in self._usage.uuids]
        if len(cards) == len(self._usage.uuids):
            self.limits = [self._card_limit(gpu, occupancy, wanted.get(gpu.uuid, 0)) for gpu in cards]

    def must_stop(self, occupancy: Occupancy, now: float, ledger_read_at: float) -> bool:
        """Tell whether the job has grown beyond its limit and is not about to shrink."""
        verdicts = [self._judge(gpu, occupancy, now, ledger_read_at) for gpu in occupancy.host.cards(self._usage.uuids)]
        return any(verdicts)

    def _card_limit(self, gpu: Gpu, occupancy: Occupancy, wanted_mib: int) -> CardLimit:
        usage, tensors, conflicts = self._usage, self._usage.tensors[gpu.uuid], self._conflicts[gpu.uuid]
        for_waiters = wanted_mib if self.can_give_back else 0
        limit_mib = usage.share_mib and limit_for(usage.container, usage.share_mib, gpu, occupancy, for_waiters)
        if limit_mib and conflicts.has_conflict and not occupancy.settings.stop_overgrown:
            # Another's growth takes its cache, but not what it had been needing without harm.
            limit_mib = max(limit_mib, min(conflicts.use_before_mib, math.ceil(tensors.needed)))
        published = next((each.limit_mib for each in self.limits if each.uuid == gpu.uuid), None)
        tensors.check_overhead(used_by(usage.container, gpu), published)
        return CardLimit(gpu.uuid, usage.share_mib, limit_mib, math.ceil(tensors.overhead), len(tensors.running))

    def _judge(self, gpu: Gpu, occupancy: Occupancy, now: float, ledger_read_at: float) -> bool:
        usage, is_strict = self._usage, occupancy.settings.stop_overgrown
        used = used_by(usage.container, gpu)
        limit = usage.share_mib and limit_for(usage.container, usage.share_mib, gpu, occupancy)
        if limit is None or used <= limit + (0 if is_strict else TOLERANCE_MIB):
            self._excess.pop(gpu.uuid, None)
            return False
        excess, tensors = self._excess.setdefault(gpu.uuid, _Excess(now, used)), usage.tensors[gpu.uuid]
        if (tensors.could_shrink_to(limit) or tensors.is_exiting) and now < excess.since + _TIME_TO_SHRINK_S:
            return False
        is_at_fault = self._conflicts[gpu.uuid].grew_most or used > excess.mib + _GROWTH_IN_A_CONFLICT_MIB
        # The promise may have ended since we last looked.
        return is_strict or (is_at_fault and ledger_read_at >= excess.since)
