"""What the policy decides for a ticket, and the reasons that it gives for a wait."""

from msgspec import Struct

from launcher.placement import Demand, Placement, Reservation
from launcher.placement.capacity import FreeCapacity, Occupancy
from launcher.scheduling.tickets import Ticket
from launcher.units import format_size
from launcher.values import replace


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


def why_never(ticket: Ticket, usable: Demand, occupancy: Occupancy) -> str:
    """Say why a ticket would not fit even after all launched jobs have ended. `usable` lacks the cards it is denied."""
    pool = [gpu for gpu in occupancy.host.gpus if gpu.uuid in ticket.demand.pool]
    found = [f"{gpu}: {gpu.fault}" for gpu in pool if gpu.fault]
    # A card that was lost before NVML started has no UUID.
    if not found and (lost := len(set(ticket.demand.pool)) - len(pool)):
        found.append(f"{lost} of the GPUs that it could use cannot be found any more")
    denied: dict[str, list[str]] = {}
    for gpu in (gpu for gpu in pool if gpu.uuid not in usable.pool and not gpu.fault):
        why = occupancy.settings.drain_of(gpu.uuid, occupancy.at) or "kept for the first in line"
        denied.setdefault(str(why), []).append(gpu.number)
    found += (f"GPU {', '.join(numbers)} {'are' if numbers[1:] else 'is'} {why}" for why, numbers in denied.items())
    enough_work = sum(not gpu.fault and gpu.uuid in usable.pool for gpu in pool) >= usable.count
    keepers = [r for r in occupancy.reservations if r.suspended_on and (r.placement.cores or r.placement.ram_mib)]
    if keepers and (usable.cpus or usable.ram_mib):
        found.insert(0, f"the suspended job {keepers[0].name} ({keepers[0].user}) keeps cores or RAM that it needs")
    elif not found or enough_work:
        found.insert(0, "processes that were not started through launch hold the cards")
    return "; ".join(found)


def awaited_victims(decision: Decision) -> str:
    """Say whom a ticket waits for that has been given the room of other jobs."""
    names = ", ".join(f"{each.name} ({each.user})" for each in decision.victims[:3]) or "other jobs"
    is_idle = any(not each.is_preemptible for each in decision.victims)
    return f"waiting for {names} to {'be suspended' if is_idle else 'give way'}"


def shortfall(demand: Demand, free: FreeCapacity) -> str:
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
