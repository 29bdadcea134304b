"""Chooses the running jobs that make room for a waiting one: as few as will do, and those that lose least."""

from collections.abc import Callable, Sequence

from launcher.placement import Demand, Placement, Reservation
from launcher.placement.capacity import FreeCapacity, Occupancy
from launcher.placement.choice import place
from launcher.scheduling.decision import Decision
from launcher.values import replace


def after_giving_way(occupancy: Occupancy, victims: Sequence[Reservation]) -> Occupancy:
    """Return the host once these have given way. An idle job is only suspended, and so keeps its cores and RAM."""
    left = occupancy.without(victims)
    return replace(left, reservations=[*left.reservations, *(v.suspended() for v in victims if not v.is_preemptible)])


def is_suspension_enough(decision: Decision, occupancy: Occupancy) -> bool:
    """Tell whether the runs that await victims could start if those kept their cores and RAM."""
    left = occupancy.without(decision.victims)
    free = replace(left, reservations=[*left.reservations, *(each.suspended() for each in decision.victims)]).now()
    demand, runs = decision.ticket.demand, len(decision.placements) + len(decision.awaited)
    return demand.cpus * runs <= len(free.cores) and demand.ram_mib * runs <= max(free.ram_mib, 0)


def choose_victims(
    demand: Demand, occupancy: Occupancy, candidates: Sequence[Reservation], holds: Sequence[Placement]
) -> tuple[Placement, list[Reservation]] | None:
    """Return where the demand would go, beside the holds, and who would have to give way. None if all is not enough.

    Each victim that leaves makes its card the cheaper, so the choice stands while they do.
    """

    def free_without(victims: Sequence[Reservation]) -> FreeCapacity:
        free = after_giving_way(occupancy, victims).now()
        for hold in holds:
            free = free.after(hold)
        return free

    def fewest_for(wanted: Demand, among: Sequence[Reservation]) -> list[Reservation] | None:
        return _fewest(among, lambda victims: place(wanted, free_without(victims)) is not None)

    in_order = sorted(candidates, key=lambda each: (not each.is_preemptible, -each.created, each.container))
    by_card = {}
    for uuid in demand.pool:
        on_it = [each for each in in_order if uuid in each.placement.gpus]
        if (victims := fewest_for(Demand((uuid,), 1, demand.share_mib), on_it)) is not None:
            by_card[uuid] = victims
    cheapest = sorted(by_card, key=lambda uuid: _cost(by_card[uuid]))[: demand.count]
    demand = replace(demand, pool=tuple(uuid for uuid in demand.pool if uuid in cheapest))
    on_cards = dict.fromkeys(each for uuid in cheapest for each in by_card[uuid])
    for_the_rest = [each for each in in_order if each not in on_cards] if demand.cpus or demand.ram_mib else []
    victims = fewest_for(demand, [*on_cards, *for_the_rest])
    placement = None if victims is None else place(demand, free_without(victims))
    return (placement, victims or []) if placement else None


def _fewest(
    candidates: Sequence[Reservation], is_enough: Callable[[Sequence[Reservation]], bool]
) -> list[Reservation] | None:
    """Take candidates in their order until they are enough, and then spare each that turns out not to be needed."""
    count = next((count for count in range(len(candidates) + 1) if is_enough(candidates[:count])), None)
    if count is None:
        return None
    victims = list(candidates[:count])
    for spared in reversed(victims[:-1]):
        if is_enough(others := [each for each in victims if each is not spared]):
            victims = others
    return victims


def _cost(victims: Sequence[Reservation]) -> tuple[int, int, float]:
    """Idle jobs cost most, since only their owners resume them. Of preemptible ones, the youngest has done least."""
    idle = sum(not each.is_preemptible for each in victims)
    return idle, len(victims), -min((each.created for each in victims), default=0)
