"""Chooses the step that a run reports: its best by the objective, or else each metric's last value."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from launcher.job import Objective
from launcher.results.series import PRINTED, Report, Segment, without_replaced
from launcher.results.values import is_number, is_text
from launcher.runs.record import Measurement
from launcher.units import describe_names

_NUMBER_THEM = "a pattern or column named `epoch` numbers the steps"


class Selection(Struct, frozen=True):
    """What a run reports, for each of its files and repetitions, and what is in doubt about that."""

    measurements: list[Measurement]
    problems: list[str]


class _Repetition:
    """What is needed of one repetition of one source, gathered a segment at a time."""

    def __init__(self, objective: Objective | None) -> None:
        self._objective = objective
        self.last: Report = {}
        self.counts = Counter[str]()
        self.best: Report = {}
        self.best_step: float | None = None
        self.is_numbered = False
        self.rows = 0
        self.last_row: dict[str, int] = {}
        """By metric, the number of the last row that has it."""
        self.changing_texts: set[str] = set()

    def add(self, segment: Segment) -> None:
        self.is_numbered |= segment.is_numbered
        for name, column in segment.columns.items():
            if count := len(column) - column.count(None):
                self.counts[name] += count
                index = next(index for index in range(len(column) - 1, -1, -1) if column[index] is not None)
                if is_text(last := column[index]) and (self.last.get(name, last) != last or column.count(last) < count):
                    self.changing_texts.add(name)
                self.last[name], self.last_row[name] = last, self.rows + index + 1
        self.rows += len(segment.steps)
        if (objective := self._objective) and (column := segment.columns.get(objective.metric, [])):
            numbers = [value for value in column if type(value) is float or type(value) is int]
            earlier = [self.best[objective.metric]] if self.best else []
            if numbers and (best := objective.best_of([*earlier, *numbers])) not in earlier:
                self.best, self.best_step = segment.row(index := column.index(best)), segment.steps[index]

    @property
    def once(self) -> Report:
        """The values that belong to no step: those that were reported once, and texts that never change."""
        constant = {name for name, value in self.last.items() if is_text(value)} - self.changing_texts
        return {name: value for name, value in self.last.items() if self.counts[name] == 1 or name in constant}

    def take_summary(self, summary: "_Repetition") -> None:
        """Take in the new metrics of a closing line that names an earlier step, such as the best."""
        for name in summary.last.keys() - self.last.keys():
            self.last[name], self.counts[name], self.last_row[name] = summary.last[name], 1, self.rows

    def doubts(self) -> Iterator[str]:
        """Yield what may be wrong with the values of its best step."""
        early = {name for name, value in self.once.items() if is_number(value) and self.last_row[name] < self.rows}
        if self.best and (early := early - self.best.keys()):
            yield f"{describe_names(early)} was reported once and before the end, so it may not be of the best step"
        if kinds := self.changing_texts & self.best.keys():
            yield f"rows with different {describe_names(kinds)} were compared; give each kind its own metric"


def select(stored: Iterable[Segment], objective: Objective | None) -> Selection:
    """Select from a run's series. They are read several times."""
    sources: dict[str, dict[int, _Repetition]] = {}
    left_out = set[str]()
    for segment in without_replaced(stored):
        repetitions = sources.setdefault(segment.source, {})
        repetitions.setdefault(segment.repetition, _Repetition(objective)).add(segment)
        left_out.update(segment.left_out)
    for repetitions in sources.values():
        *earlier, last = repetitions.values()
        if earlier and last.rows == 1 < earlier[-1].rows:
            left_out.update(last.last.keys() & earlier[-1].last.keys())
            earlier[-1].take_summary(repetitions.popitem()[1])
    leading = _leading(sources, objective)
    measurements, problems = [], list[str]()
    for source in leading:
        others = [each for each in sources if each not in leading and PRINTED in (each, source)]
        for repetition in sources[source].values():
            values = _chosen(repetition)
            problems += repetition.doubts()
            for other in others:
                values = _from_other(stored, other, list(sources[other].values()), repetition) | values
            file = source if len(leading) > 1 else None
            step = repetition.best_step if objective and repetition.counts[objective.metric] > 1 else None
            measurements.append(Measurement(values, step, file))
        if (count := len(sources[source])) > 1:
            problems.append(f"the step goes back, so the run has {count} repetitions, which are averaged like seeds")
    if objective:
        attempts = {(each.source, each.attempt) for each in stored if not each.is_numbered and each.source in leading}
        names = {name for source in sources.values() for each in source.values() for name in each.counts}
        problems += _doubts(objective, measurements, names, left_out, len(attempts) > len(leading))
    if any(each.repetition and each.attempt < _last_attempt(stored, each.source) for each in stored):
        problems.append("a new attempt has replaced repetitions, since nothing tells in which of them it went on")
    return Selection(measurements, list(dict.fromkeys(problems)))


def mean_of(measurements: Sequence[Measurement]) -> dict[str, Any]:
    """Return one value for each metric of a run's repetitions: their mean, or the last if any is not a number."""
    values: dict[str, list[Any]] = {}
    for each in measurements:
        for name, value in each.metrics.items():
            values.setdefault(name, []).append(value)
    return {
        name: math.fsum(each) / len(each)
        if each[1:] and all(map(is_number, each))
        else [v for v in each if not is_number(v) or not each[1:]][-1]
        for name, each in values.items()
    }


def _leading(sources: dict[str, dict[int, _Repetition]], objective: Objective | None) -> list[str]:
    """Return the sources that give the measurements: the printed lines if they have the objective, else the files."""
    having = [
        name for name, each in sources.items() if objective and any(r.counts[objective.metric] for r in each.values())
    ]
    candidates = having or list(sources)
    files = [name for name in candidates if name != PRINTED]
    return files if len(files) > 1 or PRINTED not in candidates else [PRINTED]


def _last_attempt(stored: Iterable[Segment], source: str) -> int:
    return max(each.attempt for each in stored if each.source == source and each.is_numbered)


def _chosen(repetition: _Repetition) -> Report:
    """Return the best step's values in the order of their first report. Without a best step, the last ones."""
    values = repetition.once | repetition.best if repetition.best else repetition.last
    return {name: values[name] for name in repetition.last if name in values}


def _from_other(stored: Iterable[Segment], source: str, own: Sequence[_Repetition], leader: _Repetition) -> Report:
    """Return another source's values: the last, or beside a best step those of that step and those of none."""
    if not leader.best:
        return own[-1].last
    values = own[-1].once
    if len(own) == 1 and own[0].is_numbered and leader.is_numbered:
        for each in without_replaced(stored):
            if each.source == source and leader.best_step in each.steps:
                values |= each.row(each.steps.index(leader.best_step or 0))
    return values


def _doubts(
    objective: Objective, measurements: Sequence[Measurement], names: set[str], left_out: set[str], was_retried: bool
) -> Iterator[str]:
    if objective.metric not in names:
        yield f"the run reports no {objective.metric}, its objective; it has {describe_names(names) or 'no metrics'}"
        return
    if any(not is_number(each.metrics.get(objective.metric)) for each in measurements):
        yield f"{objective.metric} is never a number, so there is no best step"
    elif missing := {name for each in measurements for name in names - each.metrics.keys()} - {"step"}:
        yield (
            f"the step with the best {objective.metric} has no {describe_names(missing)}; "
            "report that at every step that may be the best, or just once"
        )
    if left_out:
        yield f"lines outside the steps also match {describe_names(left_out)}, and are left out; narrow the pattern"
    if was_retried:
        yield f"only the last attempt counts, since nothing tells where it went on; {_NUMBER_THEM}"
