"""Works out how much GPU memory a job with a share may hold without taking what is promised to another."""

from launcher.host import Gpu
from launcher.placement.capacity import Occupancy, used_by
from launcher.placement.reservation import Reservation
from launcher.units import format_size

_MARGIN_FOR_WAITERS_MIB = 256
"""The guard cannot hold a job to the very MiB, and a waiting job starts only if all of its share is free."""


def limit_for(container: str, share_mib: int, gpu: Gpu, occupancy: Occupancy, for_waiters_mib: int = 0) -> int | None:
    """Return all of a card that is neither promised to others nor used by them, and at least the share.

    Returns None where no other job is on the card, so that there is nobody to protect.
    """
    if occupancy.settings.stop_overgrown:
        return share_mib
    others = neighbours(container, gpu, occupancy)
    if not (others or for_waiters_mib) or gpu.free_mib is None:
        return None
    promised = sum(max(each.placement.share_mib or 0, used_by(each.container, gpu)) for each in others)
    promised += for_waiters_mib and for_waiters_mib + occupancy.settings.headroom + _MARGIN_FOR_WAITERS_MIB
    outside = sum(each.used_mib or 0 for each in occupancy.outsiders(gpu) if each.user and each.container != container)
    # A little memory of no process is the display's. More is the jobs' own, on a host that hides their processes.
    untraced = min(untraced_mib(gpu), occupancy.settings.idle_threshold)
    return max(gpu.free_mib + (gpu.used_mib or 0) - promised - outside - untraced, share_mib)


def neighbours(container: str, gpu: Gpu, occupancy: Occupancy) -> list[Reservation]:
    """Return the other reservations on a card."""
    return [each for each in occupancy.holders(gpu) if each.container != container]


def excess_mib(reservation: Reservation, gpu: Gpu) -> int:
    """Return what a job holds of a card beyond its share."""
    share_mib = reservation.placement.share_mib
    return 0 if share_mib is None else max(used_by(reservation.container, gpu) - share_mib, 0)


def describe_holder(reservation: Reservation, gpu: Gpu) -> str:
    """Name a job on a card, with what it really holds if that is more than its share."""
    if not excess_mib(reservation, gpu):
        return str(reservation)
    held, share = format_size(used_by(reservation.container, gpu)), format_size(reservation.placement.share_mib or 0)
    return f"{reservation.name} ({reservation.id}, {reservation.user}, holding {held} with a share of {share})"


def untraced_mib(gpu: Gpu) -> int:
    """Return the memory in use on a card that NVML puts down to no process."""
    return max((gpu.used_mib or 0) - sum(process.used_mib or 0 for process in gpu.processes), 0)
