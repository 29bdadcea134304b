"""Estimates what a run will need from what other runs of the same job have needed, and the share to ask for."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from launcher.host import Host
from launcher.job import sweep_key
from launcher.placement.reservation import Demand
from launcher.values import replace

Parameters = Mapping[str, str]
_Figures = list[tuple[Parameters, int]]

MAX_OBSERVATIONS = 500
"""From the history, and as many from the job itself: an estimate is made for every run that starts."""

_SAME_MEMORY_RATIO, _SAME_MEMORY_MIB = 1.1, 256
_SAME_BUSY_PERCENT = 25
_SAME_DURATION_RATIO = 1.3
_MARGIN = 1.1
_MARGIN_MIB = 512
_STEP_MIB = 256


class Observation(Struct, frozen=True):
    """What one run was seen to need. None stands for what was not seen."""

    parameters: Parameters
    memory_mib: int | None = None
    busy_percent: int | None = None


class Timing(Struct, frozen=True):
    """How long one run took that succeeded."""

    parameters: Parameters
    args: tuple[str, ...]
    seconds: float


def estimate_memory(parameters: Parameters, observations: Sequence[Observation]) -> int | None:
    """Return the GPU memory that a run with these parameters will need, or None if nothing is known."""
    figures = [(each.parameters, each.memory_mib) for each in observations if each.memory_mib]
    alike = _most_alike(parameters, figures, lambda least, most: most > least * _SAME_MEMORY_RATIO + _SAME_MEMORY_MIB)
    return max(alike, default=None)


def estimate_busy(parameters: Parameters, observations: Sequence[Observation]) -> int | None:
    """Return how busy a run with these parameters will keep a card, or None if nothing is known."""
    figures = [(each.parameters, each.busy_percent) for each in observations if each.busy_percent is not None]
    return max(_most_alike(parameters, figures, lambda least, most: most > least + _SAME_BUSY_PERCENT), default=None)


def estimate_seconds(parameters: Parameters, args: tuple[str, ...], timings: Sequence[Timing]) -> float | None:
    """Return how long a run will take: the median of the runs that are most like it, or None if there are none."""
    figures = [(each.parameters, round(each.seconds * 1000)) for each in timings if each.args == args]
    figures = figures or [(each.parameters, round(each.seconds * 1000)) for each in timings]
    alike = sorted(_most_alike(parameters, figures, lambda least, most: most > least * _SAME_DURATION_RATIO + 1000))
    return alike[len(alike) // 2] / 1000 if alike else None


def _most_alike(parameters: Parameters, figures: _Figures, differ: Callable[[int, int], bool]) -> list[int]:
    """Return the figures of the runs that agree in each parameter that has been seen to matter.

    Where there is no such run, those count that agree in any such parameter, or else all.
    """
    relevant = [(name, value) for name, value in parameters.items() if _matters(name, figures, differ)]
    in_all = [figure for theirs, figure in figures if all(item in theirs.items() for item in relevant)]
    in_any = [figure for theirs, figure in figures if any(item in theirs.items() for item in relevant)]
    return in_all or in_any or [figure for _, figure in figures]


def _matters(name: str, figures: _Figures, differ: Callable[[int, int], bool]) -> bool:
    """Tell whether any runs that differ in this parameter alone had different figures.

    The keys of one mapping change together, so they count as one.
    """
    groups: dict[tuple[str | None, ...], dict[str | None, int]] = defaultdict(dict)
    names = set[str]().union(*(parameters for parameters, _ in figures))
    others = [other for other in names if sweep_key(other) != sweep_key(name)]
    for parameters, figure in figures:
        by_value = groups[tuple(map(parameters.get, others))]
        by_value[parameters.get(name)] = max(figure, by_value.get(parameters.get(name), 0))
    return any(differ(min(by_value.values()), max(by_value.values())) for by_value in groups.values())


def share_for(peak_mib: int) -> int:
    """Return the share to ask for, which is a little more than the peak: no two runs need quite the same."""
    return math.ceil((peak_mib * _MARGIN + _MARGIN_MIB) / _STEP_MIB) * _STEP_MIB


def with_share(demand: Demand, host: Host, share_mib: int) -> Demand:
    """Return the demand for that share; or for the largest cards, whole, where too few have that much."""
    sizes = _sizes(demand, host)
    large = tuple(uuid for uuid in demand.pool if sizes[uuid] > share_mib)
    if len(large) >= demand.count:
        return replace(demand, pool=large, share_mib=share_mib)
    least = sorted(sizes.values())[-demand.count]
    return replace(demand, pool=tuple(uuid for uuid in demand.pool if sizes[uuid] >= least), share_mib=None)


def after_out_of_memory(demand: Demand, host: Host, card_mib: int, needed_mib: int | None) -> Demand | None:
    """Return a larger demand for the next attempt, or None where no card of the host would be enough."""
    largest = sorted(_sizes(demand, host).values())[-demand.count]
    if demand.share_mib is None:
        can_grow = largest > card_mib and (needed_mib or 0) <= largest
        return with_share(demand, host, largest) if can_grow else None
    if (needed_mib or 0) > largest:
        return None
    return with_share(demand, host, max(2 * demand.share_mib, share_for(needed_mib or 0)))


def _sizes(demand: Demand, host: Host) -> dict[str, int]:
    """Return the size of each card of the pool. One that cannot be used now counts as no larger than the others."""
    largest = max((gpu.total_mib or 0 for gpu in host.cards(demand.pool) if not gpu.fault), default=math.inf)
    totals = {gpu.uuid: int(min(gpu.total_mib or 0, largest)) for gpu in host.gpus}
    return {uuid: totals.get(uuid, 0) for uuid in demand.pool}
