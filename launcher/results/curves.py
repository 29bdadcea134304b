"""Turns the series of a table's rows into curves: for each step, the value, or the mean over the row's runs."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from launcher.results.series import STEP_NAMES, Segment, step_name, without_replaced
from launcher.results.values import is_number, is_undefined

Series = dict[float, float]
"""One metric of one repetition, by step. NaN stays, to show where a run diverged."""


class CurvePoint(Struct, frozen=True):
    """One step of a curve. `n` counts the runs and repetitions that have a number there."""

    step: float
    mean: float | None
    std: float | None
    n: int


class Curve(Struct, frozen=True):
    """One metric of one row."""

    parameters: dict[str, str]
    runs: tuple[str, ...]
    metric: str
    step_name: str
    points: list[CurvePoint]

    @property
    def common_points(self) -> list[CurvePoint]:
        """The steps that all its runs have. Beyond those, a mean would jump whenever a run stops early."""
        most = max(point.n for point in self.points)
        return [point for point in self.points if point.n == most]


def series_by_metric(segments: Iterable[Segment], file: str | None) -> Iterator[tuple[str, str, Series]]:
    """Yield each repetition's series of each metric that has several numbers, with the names of metric and step."""
    found: dict[tuple[str, int, str], tuple[str, Series]] = {}
    segments = list(without_replaced(list(segments)))
    # Where an epoch has several rows, `step` tells them apart.
    by_step = {
        each.source
        for each in segments
        if None not in each.columns.get("step", [None]) and len(set(each.steps)) < len(each.steps)
    }
    for each in (each for each in segments if file in (None, each.source)):
        if each.source in by_step and "step" in each.columns:
            step, steps = "step", each.columns["step"]
        else:
            step, steps = (each.is_numbered and step_name(each.columns)) or "report", each.steps
        for name in (name for name in each.columns if name not in STEP_NAMES):
            series = found.setdefault((each.source, each.repetition, name), (step, {}))[1]
            for at, value in zip(steps, each.columns[name], strict=True):
                if is_number(at) and value is not None and (is_number(value) or is_undefined(value)):
                    series[at] = value if is_number(value) else math.nan
    yield from ((name, step, series) for (_, _, name), (step, series) in found.items() if len(series) > 1)


def points_of_mean(all_series: Sequence[Series]) -> list[CurvePoint]:
    """Return the mean and the sample's standard deviation at each step that any series has."""
    points = []
    for step in sorted({step for series in all_series for step in series}):
        values = [series[step] for series in all_series if not math.isnan(series.get(step, math.nan))]
        mean = statistics.fmean(values) if values else None
        squares = math.fsum((each - (mean or 0)) ** 2 for each in values)
        std = math.sqrt(squares / (len(values) - 1)) if values[1:] else None
        points.append(CurvePoint(step, mean, std, len(values)))
    return points


def as_rows(curves: Sequence[Curve]) -> list[dict[str, Any]]:
    """Return a flat mapping for each step of each curve. A parameter named like one of its fields gets a mark."""
    fields = ("runs", "metric", "step", "value", "std", "n")
    return [
        {f"{name} (parameter)" if name in fields else name: value for name, value in curve.parameters.items()}
        | dict(zip(fields, (" ".join(curve.runs), curve.metric, each.step, each.mean, each.std, each.n), strict=True))
        for curve in curves
        for each in curve.points
    ]


def label_of(curve: Curve, names: Sequence[str]) -> str:
    """Name a curve by those of its parameters. A number needs its parameter's name, and a word does not."""
    values = ((name, curve.parameters[name]) for name in names if name in curve.parameters)
    words = (
        value if value[:1].isalpha() and value not in ("true", "false") else f"{name}={value}" for name, value in values
    )
    return ", ".join(words) or " ".join(curve.runs[:1]) + " …" * (len(curve.runs) > 1)
