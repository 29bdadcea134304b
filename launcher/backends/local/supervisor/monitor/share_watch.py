"""Works out an attempt's limits of GPU memory, and whether it must be stopped for cutting into another's promise."""

import math
from collections import deque
from collections.abc import Mapping

from msgspec import Struct

from launcher.backends.local.supervisor.monitor.usage import GpuUsage
from launcher.guard import CardLimit
from launcher.host import Gpu
from launcher.placement import Placement, Reservation
from launcher.placement.capacity import Occupancy, used_by
from launcher.placement.limits import describe_holder, limit_for, neighbours

_TOLERANCE_MIB = 64
_TIME_TO_SHRINK_S = 5.0
"""For a job's guard to learn of a lower limit, and to empty torch's cache."""
_RECENT_S = 3.0
_REMEMBER_NEIGHBOURS_S = 10.0
"""From a job's out-of-memory error to the end of its container."""


class Neighbour(Struct, frozen=True):
    """Another job that has lately been on one of the attempt's cards, as it was at its largest."""

    reservation: Reservation
    description: str
    excess_mib: int
    """What it held beyond its share."""
    seen_at: float


def first_limits(placement: Placement, occupancy: Occupancy) -> list[CardLimit]:
    """Return the limits for a container that is about to be created."""
    share_mib, cards = placement.share_mib, (gpu for gpu in occupancy.host.gpus if gpu.uuid in placement.gpus)
    return [CardLimit(gpu.uuid, share_mib, share_mib and limit_for("", share_mib, gpu, occupancy)) for gpu in cards]


class _CardWatch:
    def __init__(self) -> None:
        self.over_since: float | None = None
        self.harmless: deque[tuple[float, int]] = deque()
        """The job's use at the latest samples at which every promise could be kept."""


class ShareWatch:
    """Judges one attempt from outside, so it also covers jobs without the guard."""

    def __init__(self, usage: GpuUsage) -> None:
        self.limits: list[CardLimit] = []
        self._usage = usage
        self._cards = {uuid: _CardWatch() for uuid in usage.uuids}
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
        is_guarded = any(card.running for card in usage.tensors.values())
        keeps_cache = any(card.keeps_cache for card in usage.tensors.values())
        return is_guarded and not keeps_cache and usage.needed_mib <= usage.share_mib < (usage.peak_mib or 0)

    @property
    def over_limit_since(self) -> float | None:
        """Since when it has been seen beyond its limit on some card."""
        return min((card.over_since for card in self._cards.values() if card.over_since is not None), default=None)

    def recent_neighbours(self) -> list[Neighbour]:
        """Return the jobs that have lately shared a card with it, the most overgrown first."""
        return sorted(self._neighbours.values(), key=lambda each: -each.excess_mib)

    def set_limits(self, occupancy: Occupancy, wanted: Mapping[str, int]) -> None:
        """Work out the limits for the guard. `wanted` is what waiting jobs would take of each card."""
        usage, limits = self._usage, []
        for gpu in (gpu for gpu in occupancy.host.gpus if gpu.uuid in usage.uuids):
            for_waiters = wanted.get(gpu.uuid, 0) if self.can_give_back else 0
            limit_mib = usage.share_mib and limit_for(usage.container, usage.share_mib, gpu, occupancy, for_waiters)
            tensors = usage.tensors[gpu.uuid]
            overhead = math.ceil(tensors.measured_overhead), tensors.measured_processes
            limits.append(CardLimit(gpu.uuid, usage.share_mib, limit_mib, *overhead))
        if len(limits) == len(usage.uuids):
            self.limits = limits

    def note_neighbours(self, occupancy: Occupancy, now: float) -> None:
        """Remember who else is on its cards, in case it runs out of memory."""
        self._neighbours = {key: n for key, n in self._neighbours.items() if n.seen_at > now - _REMEMBER_NEIGHBOURS_S}
        for gpu in occupancy.host.cards(self._usage.uuids):
            for other in neighbours(self._usage.container, gpu, occupancy):
                used = used_by(other.container, gpu)
                seen = Neighbour(
                    other, describe_holder(other, gpu), max(used - (other.placement.share_mib or used), 0), now
                )
                if seen.excess_mib >= self._neighbours.get(other.container, seen).excess_mib:
                    self._neighbours[other.container] = seen

    def must_stop(self, occupancy: Occupancy, now: float, ledger_read_at: float) -> bool:
        """Take in a sample, and tell whether the job has grown beyond its limit and is not about to shrink."""
        cards = occupancy.host.cards(self._usage.uuids)
        return any([self._must_leave(gpu, occupancy, now, ledger_read_at) for gpu in cards])  # noqa: C419

    def _must_leave(self, gpu: Gpu, occupancy: Occupancy, now: float, ledger_read_at: float) -> bool:
        usage, card, is_strict = self._usage, self._cards[gpu.uuid], occupancy.settings.stop_overgrown
        used = used_by(usage.container, gpu)
        limit = usage.share_mib and limit_for(usage.container, usage.share_mib, gpu, occupancy)
        if limit is None or used <= limit + (0 if is_strict else _TOLERANCE_MIB):
            card.over_since = None
            card.harmless.append((now, used))
            while len(card.harmless) > 1 and card.harmless[1][0] < now - _RECENT_S:
                card.harmless.popleft()
            return False
        card.over_since = card.over_since or now
        tensors = usage.tensors[gpu.uuid]
        if (tensors.could_shrink_to(limit) or tensors.is_exiting) and now < card.over_since + _TIME_TO_SHRINK_S:
            return False
        # If it has not grown, the conflict is another's doing. And the promise may have ended since we last looked.
        has_grown = used > min((mib for _, mib in card.harmless), default=0) + _TOLERANCE_MIB
        return is_strict or (has_grown and ledger_read_at >= card.over_since)
