"""Chooses the cards for a demand."""

import math
from collections.abc import Container, Sequence
from itertools import combinations
from typing import NamedTuple

from launcher.host import Gpu
from launcher.placement.capacity import UNKNOWN_JOB_PERCENT, CardCapacity, FreeCapacity, Promise
from launcher.placement.reservation import Demand, Placement

_UNKNOWN_DISTANCE = 100
_SAME_LOAD_PERCENT = 25
"""Loads are compared in steps of this size, since readings vary."""


def place(demand: Demand, free: FreeCapacity, *, pack: bool = False) -> Placement | None:
    """Place a demand in the free capacity, or return None if it does not fit.

    A share takes the least busy cards, and among those the emptiest. With `pack` it takes the fullest instead, and an
    idle card only if it must.
    """
    fitting = _fitting(demand, free)
    if fitting is None:
        return None
    fitting.sort(key=_packing_rank if pack and demand.share_mib else _spreading_rank)
    if demand.order == "fastest":
        fitting.sort(key=lambda card: _speed(card.gpu), reverse=True)
    return _placement(demand, _closest([card.gpu for card in fitting], demand.count, free), free.cores)


def choose_hold(
    demand: Demand,
    since: float | None,
    now: FreeCapacity,
    later: FreeCapacity,
    at: float | None = None,
    certain: Container[str] = (),
) -> Placement | None:
    """Choose the capacity to hold for a demand that does not fit yet.

    `since` is when the demand came to be next in line; None means now. With `at`, the present time, the jobs' expected
    ends count. The `certain` cards are those that time limits will free first.
    """
    fitting = _fitting(demand, later)
    if fitting is None:
        return None
    cards = [now.cards[card.gpu.uuid] for card in fitting]
    outlooks = {
        card.gpu.uuid: _outlook(card, demand.share_mib, math.inf if since is None else since, certain) for card in cards
    }
    ends = {} if at is None else _ends_to_go_by(cards, demand.share_mib, at)
    cards.sort(key=lambda card: (ends.get(card.gpu.uuid, math.inf), outlooks[card.gpu.uuid]))
    cores = (*now.cores, *(core for core in later.cores if core not in now.cores))
    return _placement(demand, [card.gpu for card in cards[: demand.count]], cores)


def _spreading_rank(card: CardCapacity) -> tuple[int, int]:
    return (card.load_percent + UNKNOWN_JOB_PERCENT * card.unknown_jobs) // _SAME_LOAD_PERCENT, -card.available_mib


def _packing_rank(card: CardCapacity) -> tuple[bool, int, int]:
    """Memory is short, so a mere guess at the load does not count against a good fit."""
    return card.idle, card.load_percent // _SAME_LOAD_PERCENT, card.available_mib


class _Outlook(NamedTuple):
    """The lower, the sooner a card is likely to fit, although no job's length is known.

    Nothing starts on a held card, so its outlook only improves, and the hold cannot move about for ever.
    """

    needs_old_jobs_to_end: bool
    """Whether a job must end that started before the demand was next in line. Such a job may run for days."""
    is_uncertain: bool
    """Whether it does not fit yet, and time limits do not make it one of the first that will."""
    last_in_the_way: float
    """When the last job started that must end before the demand fits, if jobs end in the order of their starts."""
    idle_meanwhile_mib: int


def _outlook(card: CardCapacity, share_mib: int | None, since: float, certain: Container[str]) -> _Outlook:
    if card.fits(share_mib):
        return _Outlook(False, False, -math.inf, card.available_mib)
    newer = [promise for promise in card.promises if promise.made_at >= since]
    if last := _last_in_the_way(card, share_mib, newer):
        return _Outlook(False, card.gpu.uuid not in certain, last.made_at, card.available_mib)
    last = _last_in_the_way(card, share_mib, card.promises)
    return _Outlook(True, card.gpu.uuid not in certain, last.made_at if last else math.inf, card.available_mib)


def _ends_to_go_by(cards: Sequence[CardCapacity], share_mib: int | None, at: float) -> dict[str, float]:
    """Return when each card is expected to fit, where that is known and looks better than the unknown cards.

    Of a job without an estimate, the guess is that it will run as long again as it has.
    """
    ends, latest = {}, math.inf
    for card in cards:
        known = sorted((each for each in card.promises if each.ends_at is not None), key=lambda each: each.ends_at or 0)
        if card.fits(share_mib):
            ends[card.gpu.uuid] = -math.inf
        elif last := _last_in_the_way(card, share_mib, known):
            ends[card.gpu.uuid] = last.ends_at or at
        else:
            started = [each.made_at for each in card.promises if each.made_at <= at]
            latest = min(latest, 2 * at - min(started, default=-math.inf))
    return {uuid: end for uuid, end in ends.items() if end <= latest}


def _last_in_the_way(card: CardCapacity, share_mib: int | None, ending: Sequence[Promise]) -> Promise | None:
    """Return the promise whose end makes the share fit, or None if ending them all is not enough."""
    available, left = card.available_mib, len(card.promises)
    for promise in ending:
        available, left = available + (promise.mib or 0), left - 1
        if not left or (share_mib and not card.closed and available >= share_mib):
            return promise
    return None


def _fitting(demand: Demand, free: FreeCapacity) -> list[CardCapacity] | None:
    cards = [free.cards[uuid] for uuid in demand.pool if uuid in free.cards]
    fitting = [card for card in cards if card.fits(demand.share_mib)]
    enough = len(fitting) >= demand.count and len(free.cores) >= demand.cpus
    return fitting if enough and demand.ram_mib <= max(free.ram_mib, 0) else None


def _speed(gpu: Gpu) -> tuple[tuple[int, int], int, int]:
    return gpu.capability or (0, 0), gpu.speed or 0, gpu.total_mib or 0


def _closest(ranked: list[Gpu], count: int, free: FreeCapacity) -> list[Gpu]:
    """Cards of one model with the shortest links between them; between equals, the better ranked."""
    if count < 2:
        return ranked[:count]

    def distance(one: Gpu, other: Gpu) -> int:
        return free.distances.get(frozenset((one.uuid, other.uuid)), _UNKNOWN_DISTANCE)

    def around(seed: Gpu) -> list[Gpu]:
        others = [gpu for gpu in ranked if gpu is not seed]
        others.sort(key=lambda gpu: (gpu.name != seed.name, distance(seed, gpu)))
        return [seed, *others[: count - 1]]

    def cost(group: list[Gpu]) -> tuple[int, int]:
        return len({gpu.name for gpu in group}), sum(distance(*pair) for pair in combinations(group, 2))

    return min(map(around, ranked), key=cost)


def _placement(demand: Demand, gpus: list[Gpu], cores: tuple[int, ...]) -> Placement:
    gpus = sorted(gpus, key=lambda gpu: demand.pool.index(gpu.uuid))
    if demand.order == "fastest":
        gpus.sort(key=_speed, reverse=True)
    uuids = tuple(gpu.uuid for gpu in gpus)
    return Placement(uuids, demand.share_mib, cores[: demand.cpus], demand.ram_mib, demand.busy_percent)
