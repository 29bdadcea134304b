"""A run's metrics as series. Its reports become rows, a row for each step, in segments of a bounded size.

Nothing here holds more than a segment, so a run may report for as long as it likes.
"""

import math
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from launcher.results.values import is_number

STEP_NAMES = ("epoch", "step")
"""The first of these that a run reports numbers its series."""
PRINTED = ""
"""The source of what a run has printed. Any other is a file's name."""

_SEGMENT_ROWS = 2048

Report = dict[str, Any]
"""The values of one printed line, or of one row of a file."""


class Break(Enum):
    """What can come between two reports."""

    NEW_ATTEMPT = auto()
    MAY_REPEAT = auto()
    """A new supervisor has taken over, so a few reports may come again."""


class Segment(Struct, array_like=True):
    """Rows that follow each other. It is stored, so a field is never removed and a new one has a default."""

    source: str
    attempt: int
    repetition: int
    steps: list[int | float]
    columns: dict[str, list[Any]]
    """By metric, a value or None for each step."""
    is_numbered: bool
    """Whether the steps are the run's own. Otherwise they count the rows."""
    left_out: list[str] = []
    """Metrics of the series that were also reported without a step, as in a closing summary."""

    def row(self, index: int) -> Report:
        """Return the values of one step."""
        return {name: column[index] for name, column in self.columns.items() if column[index] is not None}


def step_name(metrics: Iterable[str]) -> str | None:
    """Return the one of these metrics that numbers the series, if there is one."""
    names = set(metrics)
    return next((name for name in STEP_NAMES if name in names), None)


def segments_of(
    reports: Iterable[Report | Break], source: str, step: str | None, back_is_new_attempt: bool = False
) -> Iterator[Segment]:
    """Group reports into rows. A step that goes back begins a repetition, or else a new attempt."""
    builder = _Builder(source, step, back_is_new_attempt)
    for report in reports:
        builder.add(report)
        if builder.done:
            yield from builder.done
            builder.done.clear()
    builder.end_segment()
    yield from builder.done


def without_replaced(segments: Iterable[Segment]) -> Iterator[Segment]:
    """Leave out the steps that a later attempt has replaced: those from its first step on. It reads them twice."""
    first_steps: dict[str, dict[int, float]] = {}
    for each in segments:
        # Without numbers it begins anew, unless the steps before had them: then it has just not come to any.
        has_numbers = any(map(math.isfinite, first_steps.get(each.source, {}).values()))
        first = each.steps[0] if each.is_numbered else math.inf if has_numbers else -math.inf
        first_steps.setdefault(each.source, {}).setdefault(each.attempt, first)
    for each in segments:
        later = [first for attempt, first in first_steps[each.source].items() if attempt > each.attempt]
        if not later or min(later) == math.inf:
            yield each
        elif not each.repetition and (count := sum(step < min(later) for step in each.steps)):
            columns = {name: column[:count] for name, column in each.columns.items()}
            yield Segment(each.source, each.attempt, 0, each.steps[:count], columns, each.is_numbered)


class _Builder:
    def __init__(self, source: str, step: str | None, back_is_new_attempt: bool) -> None:
        self.done: list[Segment] = []
        self._source = source
        self._step = step
        self._back_is_new_attempt = back_is_new_attempt
        self._attempt = self._repetition = self._rows_before = 0
        self._rows: list[Report] = []
        self._beside_step: set[str] = set()
        """The metrics that have come in one report with the step."""
        self._several_a_step: set[str] = set()
        """Those that came more than once in the first step, as the loss of each batch does."""
        self._steps_seen = 0
        self._left_out: set[str] = set()
        self._may_repeat = False

    def add(self, report: Report | Break) -> None:
        if report is Break.NEW_ATTEMPT:
            self._begin(self._attempt + 1, 0)
        elif report is Break.MAY_REPEAT:
            self._may_repeat = True
        elif self._step is None:
            self._put(report, is_new_row=not self._rows or not self._rows[-1].keys().isdisjoint(report))
        elif is_number(step := report.get(self._step)):
            self._add_numbered(report, step, self._rows[-1].get(self._step) if self._rows else None)
        else:
            self._add_without_step(report)

    def end_segment(self) -> None:
        if rows := self._rows:
            is_numbered = self._step in rows[0]
            counted = range(self._rows_before + 1, self._rows_before + len(rows) + 1)
            steps = [row[self._step or ""] for row in rows] if is_numbered else list(counted)
            columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(k for row in rows for k in row)}
            place = self._source, self._attempt, self._repetition
            self.done.append(Segment(*place, steps, columns, is_numbered, sorted(self._left_out)))
        self._rows, self._rows_before = [], self._rows_before + len(rows)

    def _add_without_step(self, report: Report) -> None:
        """It belongs to the current step. A summary must not replace values of the last step, though."""
        again = report.keys() & (self._rows[-1] if self._rows else ())
        if self._steps_seen <= 1:
            self._several_a_step |= again
        summary = (again - self._several_a_step) | (self._beside_step & report.keys())
        self._left_out |= summary
        self._put({k: v for k, v in report.items() if k not in summary and k != self._step}, not self._rows)

    def _add_numbered(self, report: Report, step: float, last: float | None) -> None:
        if last is not None and step < last:
            if self._may_repeat:
                return
            self._begin(
                *((self._attempt + 1, 0) if self._back_is_new_attempt else (self._attempt, self._repetition + 1))
            )
        self._may_repeat &= step == last
        self._beside_step |= report.keys()
        self._steps_seen += step != last
        # An epoch may have several rows, which `step` tells apart. And only a progress bar takes back what it said.
        inner = self._rows[-1].get("step") if self._rows else None
        is_further = inner is not None and report.get("step", inner) != inner
        if self._source != PRINTED and self._rows:
            is_further |= any(self._rows[-1].get(name, value) != value for name, value in report.items())
        self._put(report, is_new_row=not self._rows or (last is not None and (step != last or is_further)))

    def _put(self, report: Report, is_new_row: bool) -> None:
        if is_new_row and len(self._rows) >= _SEGMENT_ROWS:
            self.end_segment()
        if is_new_row and report:
            self._rows.append(dict(report))
        elif report:
            self._rows[-1] |= report

    def _begin(self, attempt: int, repetition: int) -> None:
        self.end_segment()
        self._attempt, self._repetition, self._rows_before, self._may_repeat = attempt, repetition, 0, False
