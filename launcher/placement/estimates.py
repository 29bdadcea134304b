"""Estimates what a run will need from what other runs of the same job have needed."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

Parameters = Mapping[str, str]
_Figures = list[tuple[Parameters, int]]

MAX_OBSERVATIONS = 500
"""From the history, and as many from the job itself: an estimate is made for every run that starts."""

_SAME_MEMORY_RATIO, _SAME_MEMORY_MIB = 1.1, 256
_SAME_BUSY_PERCENT = 25


class Observation(Struct, frozen=True):
    """What one run was seen to need. None stands for what was not seen."""

    parameters: Parameters
    memory_mib: int | None = None
    busy_percent: int | None = None


def estimate_memory(parameters: Parameters, observations: Sequence[Observation]) -> int | None:
    """Return the GPU memory that a run with these parameters will need, or None if nothing is known."""
    figures = [(each.parameters, each.memory_mib) for each in observations if each.memory_mib]
    return _estimate(parameters, figures, lambda least, most: most > least * _SAME_MEMORY_RATIO + _SAME_MEMORY_MIB)


def estimate_busy(parameters: Parameters, observations: Sequence[Observation]) -> int | None:
    """Return how busy a run with these parameters will keep a card, or None if nothing is known."""
    figures = [(each.parameters, each.busy_percent) for each in observations if each.busy_percent is not None]
    return _estimate(parameters, figures, lambda least, most: most > least + _SAME_BUSY_PERCENT)


def _estimate(parameters: Parameters, figures: _Figures, differ: Callable[[int, int], bool]) -> int | None:
    """Return the highest figure of the runs that agree in each parameter that has been seen to matter.

    A value that no run has had rules none out, so the estimate errs upwards.
    """
    alike = figures
    for name, value in parameters.items():
        if _matters(name, figures, differ):
            alike = [(theirs, figure) for theirs, figure in alike if theirs.get(name) == value] or alike
    return max((figure for _, figure in alike), default=None)


def _matters(name: str, figures: _Figures, differ: Callable[[int, int], bool]) -> bool:
    """Tell whether any runs that differ in this parameter alone had different figures."""
    groups: dict[frozenset[tuple[str, str]], dict[str | None, int]] = defaultdict(dict)
    for parameters, figure in figures:
        by_value = groups[frozenset(item for item in parameters.items() if item[0] != name)]
        by_value[parameters.get(name)] = max(figure, by_value.get(parameters.get(name), 0))
    return any(differ(min(by_value.values()), max(by_value.values())) for by_value in groups.values())
