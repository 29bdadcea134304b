"""Samples, and the table that they end up in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Figure:
    measure: str
    ours: str
    beside: str
    result: str
    target: str = ""
    met: bool | None = None


def interleaved(rounds: int, *contenders: Callable[[], float], warm_up: bool = True) -> list[list[float]]:
    """The samples of each. They take turns to go first, so that drift and leftovers fall on all alike."""
    for contender in contenders if warm_up else ():
        contender()
    samples: list[list[float]] = [[] for _ in contenders]
    for first in range(rounds):
        for turn in range(len(contenders)):
            index = (first + turn) % len(contenders)
            samples[index].append(contenders[index]())
    return samples


def duration(samples: Sequence[float]) -> str:
    factor, unit = (1, "s") if median(samples) >= 2 else (1000, "ms")
    digits = int(median(samples) * factor < 100)
    least, middle, most = (f"{pick(samples) * factor:.{digits}f}" for pick in (min, median, max))
    return f"{middle} {unit}" + (f" ({least} to {most})" if len(samples) > 1 else "")


def ratio(
    measure: str, ours: Sequence[float], peer: str, theirs: Sequence[float], at_most: float | None = None
) -> Figure:
    times = median(ours) / median(theirs)
    target, met = (f"at most {at_most:g} times", times <= at_most) if at_most else ("", None)
    return Figure(measure, duration(ours), f"{peer}: {duration(theirs)}", f"{times:.2f} times", target, met)


def cpu_load(measure: str, loads: Mapping[str, float], at_most: float = 0.1) -> Figure:
    total, parts = sum(loads.values()), ", ".join(f"{name} {load:.1%}" for name, load in loads.items())
    return Figure(measure, parts, "", f"{total:.1%} of a core", f"{at_most:.0%}", total <= at_most)


def table(figures: Iterable[Figure]) -> str:
    verdicts = {True: "met", False: "**not met**", None: ""}
    rows = [
        ("measure", "ours", "beside", "result", "target", "verdict"),
        ("---",) * 6,
        *((f.measure, f.ours, f.beside, f.result, f.target, verdicts[f.met]) for f in figures),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
