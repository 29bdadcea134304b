"""Says why a ticket must wait."""

from launcher.placement import Demand
from launcher.placement.capacity import FreeCapacity, Occupancy
from launcher.scheduling.model import Decision, Ticket
from launcher.units import format_size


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


def for_victims(decision: Decision) -> str:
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
