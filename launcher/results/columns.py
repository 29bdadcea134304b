"""Chooses and scales the columns of a table of results."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from launcher.results.points import Point
from launcher.results.rows import Mean, Result, figure, unknown_metric
from launcher.results.series import is_number
from launcher.results.values import as_value, is_undefined


def metric_names(rows: Sequence[Result]) -> list[str]:
    """Return the names of all metrics, in the order in which they first appear."""
    return list(dict.fromkeys(name for row in rows for name in row.metrics))


def flat_row(row: Result) -> dict[str, Any]:
    """Return a row as one mapping, with the columns of the CSV. A parameter that is a number is given as one."""
    flat = {name: as_value(value) for name, value in row.parameters.items()}
    for name, value in row.metrics.items():
        parts = (
            {f"{name}_{part}": each for part, each in vars(value).items()} if isinstance(value, Mean) else {name: value}
        )
        parts = {
            title: float(each) if isinstance(each, str) and is_undefined(each) else each
            for title, each in parts.items()
        }
        flat |= {f"{title} (metric)" if title in flat else title: each for title, each in parts.items()}
    facts = {"succeeded": row.states.get("succeeded", 0), "runs": " ".join(row.runs)}
    return flat | {f"{name} (launch)" if name in flat else name: value for name, value in facts.items()}


def numbers_of(rows: Sequence[Result], name: str) -> list[float]:
    """Return a metric's numbers, or its means."""
    return [number for row in rows if (number := figure(row.metrics.get(name))) is not None]


def choose_columns(rows: Sequence[Result], names: Sequence[str]) -> list[Result]:
    """Keep only these parameters and metrics, in this order. If none of one kind is named, all of that kind stay."""
    parameters, metrics = dict.fromkeys(name for row in rows for name in row.parameters), metric_names(rows)
    if metrics and (absent := next((name for name in names if name not in (*parameters, *metrics)), None)):
        raise unknown_metric("column", absent, [*parameters, *metrics], rows)
    of_parameters = [name for name in names if name in parameters] or parameters
    of_metrics = [name for name in names if name not in parameters] or metrics

    def kept(values: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
        return {name: values[name] for name in names if name in values}

    return [
        replace(row, parameters=kept(row.parameters, of_parameters), metrics=kept(row.metrics, of_metrics))
        for row in rows
    ]


def fractions(points: Sequence[Point]) -> set[str]:
    """Return the metrics whose numbers lie between 0 and 1 in every run that counts."""
    metrics = (point.run.metrics for point in points if point.run and point.state == "succeeded")
    numbers = [(name, value) for each in metrics for name, value in each.items() if is_number(value)]
    return {name for name, _ in numbers} - {name for name, value in numbers if not 0 <= value <= 1}


def in_percent(rows: Sequence[Result], names: Collection[str]) -> list[Result]:
    """Multiply these metrics by 100, and add ` (%)` to their names."""

    def converted(name: str, value: Any) -> tuple[str, Any]:
        if name not in names:
            return name, value
        if isinstance(value, Mean):
            value = Mean(value.mean and _times_100(value.mean), value.std and _times_100(value.std), value.n)
        return f"{name} (%)", _times_100(value) if is_number(value) else value

    return [replace(row, metrics=dict(converted(*item) for item in row.metrics.items())) for row in rows]


def _times_100(value: float) -> float:
    return float(f"{100 * value:.15g}")
