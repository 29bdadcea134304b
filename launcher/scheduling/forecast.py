"""Applies the policy to the host as it may become: once jobs end as expected, or give back their cache."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping

from launcher.host import Gpu
from launcher.placement import Reservation
from launcher.placement.capacity import Occupancy
from launcher.runs.record import root_of
from launcher.scheduling.decision import Decision
from launcher.scheduling.policy import schedule
from launcher.scheduling.tickets import Ticket
from launcher.scheduling.victims import after_giving_way
from launcher.values import replace

_MAX_STEPS, _MAX_DECISIONS = 500, 4000
"""Beyond these, a guess is worth less than the time that it takes."""


def expected_starts(tickets: Iterable[Ticket], occupancy: Occupancy) -> dict[str, float]:
    """Return when the next run of each ticket should start, if no other job comes. What cannot be known is left out."""
    waiting = {ticket.id: replace(ticket, backlog=max(ticket.backlog, ticket.runs)) for ticket in tickets}
    starts: dict[str, float] = {}
    decisions_left = _MAX_DECISIONS
    for _ in range(_MAX_STEPS):
        decisions_left -= len(waiting)
        for decision in schedule(waiting.values(), occupancy).values():
            if decision.placements or decision.awaited:
                starts.setdefault(decision.ticket.id, occupancy.at)
            occupancy = _carry_out(decision, occupancy, waiting)
        ends = {each.container: end for each in occupancy.reservations if (end := _end_of(each, occupancy.at))}
        drain_ends = [drain.until for drain in occupancy.settings.drains if drain.until and drain.until > occupancy.at]
        if starts.keys() >= waiting.keys() or decisions_left <= 0 or not (ends or drain_ends):
            break
        now = min([*ends.values(), *drain_ends])
        ended = [each for each in occupancy.reservations if ends.get(each.container) == now]
        occupancy = replace(occupancy.without(ended), at=now)
        for each in ended:
            if ticket := waiting.get(root_of(each.id)):  # It may have waited for this run of its own.
                waiting[ticket.id] = replace(ticket, runs=min(ticket.runs + 1, ticket.backlog))
    return starts


def _end_of(reservation: Reservation, now: float) -> float | None:
    return reservation.expected_end(now) or (reservation.deadline and max(reservation.deadline, now))


def _carry_out(decision: Decision, occupancy: Occupancy, waiting: dict[str, Ticket]) -> Occupancy:
    """Start what the decision allows, and update its ticket among the waiting ones."""
    ticket, placements = decision.ticket, [*decision.placements, *decision.awaited]
    if not placements:
        waiting[ticket.id] = decision.renewed_ticket(occupancy.at) if decision.needs_wakeup else ticket
        return occupancy
    if ticket.backlog > len(placements):
        left = replace(ticket, runs=ticket.runs - len(placements), backlog=ticket.backlog - len(placements))
        waiting[ticket.id] = left.with_standing_of(None)
    else:
        del waiting[ticket.id]
    occupancy = after_giving_way(occupancy, decision.victims)
    started = [
        ticket.reservation(each, f"{ticket.id} {ticket.backlog - n}", occupancy.at) for n, each in enumerate(placements)
    ]
    return replace(occupancy, reservations=[*occupancy.reservations, *started])


def wanted_by_waiters(tickets: Iterable[Ticket], occupancy: Occupancy, shrinking: Container[str]) -> dict[str, int]:
    """Return the MiB that would be promised on each card if those containers shrank to their shares."""
    shares = {each.container: each.placement.share_mib for each in occupancy.reservations}
    sizes = {container: share for container, share in shares.items() if share and container in shrinking}
    host = replace(occupancy.host, gpus=tuple(_shrunk(gpu, sizes) for gpu in occupancy.host.gpus))
    wanted: Counter[str] = Counter()
    for decision in schedule(tickets, replace(occupancy, host=host)).values():
        for placement in decision.placements if not decision.ticket.is_preemptible else ():
            wanted.update(dict.fromkeys(placement.gpus, placement.share_mib or 0))
    return wanted


def _shrunk(gpu: Gpu, sizes: Mapping[str, int]) -> Gpu:
    if gpu.free_mib is None or gpu.used_mib is None:
        return gpu
    left, processes, freed = dict(sizes), [], 0
    for process in gpu.processes:
        kept = used = process.used_mib or 0
        if process.container in left:
            kept = min(used, left[process.container])
            left[process.container] -= kept
        processes.append(replace(process, used_mib=kept))
        freed += used - kept
    return replace(gpu, processes=tuple(processes), free_mib=gpu.free_mib + freed, used_mib=gpu.used_mib - freed)
