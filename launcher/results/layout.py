"""Arranges a table for its reader: which columns it has, under which names, and which way is better in each."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from launcher.errors import usage_error
from launcher.job import Objective, sweep_key
from launcher.results.curves import Curve
from launcher.results.points import Point
from launcher.results.rows import Mean, Result, metric_names, parameter_names, unknown, unknown_metric
from launcher.results.values import is_number
from launcher.units import describe_names
from launcher.values import replace

_SPLIT = re.compile(r"(?i)(?<![a-z])(val(id(ation)?)?|test|train(ing)?|dev|best|final)(?![a-z])|[\W_]")
_LOWER_IS_BETTER = re.compile(r"(?i)(loss|^err(or)?|error|mae|mse|perplexity|ppl)$")
_HIGHER_IS_BETTER = re.compile(
    r"(?i)(acc(uracy)?|auc|auroc|f1(macro|micro|score)?|hits|mrr|precision|recall|r2|^m?ap)\d*$"
)


class Layout(Struct, frozen=True):
    """What the user asks of a table's form."""

    columns: Sequence[str] = ()
    percent: Collection[str] = ()
    """The metrics to multiply by 100."""
    pivot: str | None = None
    best_per: Sequence[str] = ()
    labels: Mapping[str, str] = {}


class Sheet(Struct, frozen=True):
    """A table that is ready to be printed."""

    rows: list[Result]
    directions: dict[str, str] = {}
    """By column, whether `max` or `min` is its best."""
    is_pivoted: bool = False
    notes: list[str] = []


def lay_out(rows: list[Result], objective: Objective | None, layout: Layout) -> Sheet:
    """Apply a layout to a table's rows."""
    parameters = parameter_names(rows)
    columns = list(layout.columns)
    if layout.pivot and layout.best_per and set(parameters).isdisjoint(columns):
        # What was tuned differs from one column to the next, and would keep the rows apart.
        columns += [name for name in parameters if {name, sweep_key(name)} & {*layout.best_per}]
    if layout.pivot in parameters and not set(parameters).isdisjoint(columns):
        columns.append(layout.pivot)
    datasets = {row.parameters["dataset"] for row in rows if "dataset" in row.parameters}
    rows = choose_columns(rows, columns) if columns else rows
    datasets -= {value for row in rows for value in row.parameters.values()}
    titles = {name: layout.labels.get(name, name) + " (%)" * (name in layout.percent) for name in metric_names(rows)}
    known = {*titles, *(text for row in rows for item in row.parameters.items() for text in item)}
    directions = {title: way for name, title in titles.items() if objective and (way := direction_of(name, objective))}
    rows = in_percent(relabel(rows, layout.labels), [layout.labels.get(name, name) for name in layout.percent])
    if layout.pivot:
        across, metrics = layout.labels.get(layout.pivot, layout.pivot), metric_names(rows)
        values = [row.parameters.get(across, "-") for row in rows]
        directions = {pivot_title(name, value, metrics): way for name, way in directions.items() for value in values}
        rows = pivot(rows, across)
    notes = [f"--label {old}: no column or value is named so" for old in layout.labels if old not in known]
    notes += [f"the figures are of the dataset {describe_names(datasets)}, which no column shows"] if datasets else []
    return Sheet(rows, directions, bool(layout.pivot), notes)


def relabel_curves(curves: Sequence[Curve], labels: Mapping[str, str]) -> list[Curve]:
    """Replace each name of a metric, step or parameter, and each parameter's value, that is one of these texts."""
    return [
        replace(
            each,
            parameters=relabel([Result(each.parameters, {}, (), {})], labels)[0].parameters,
            metric=labels.get(each.metric, each.metric),
            step_name=labels.get(each.step_name, each.step_name),
        )
        for each in curves
    ]


def pivot(rows: Sequence[Result], parameter: str) -> list[Result]:
    """Give each value of a parameter its own columns, and join the rows that differ in nothing else."""
    if parameter not in parameter_names(rows):
        raise unknown("parameter", parameter, parameter_names(rows))
    metrics, joined = metric_names(rows), dict[frozenset[tuple[str, str]], Result]()
    for row in rows:
        rest = {name: value for name, value in row.parameters.items() if name != parameter}
        cells = {
            pivot_title(name, row.parameters.get(parameter, "-"), metrics): row.metrics.get(name) for name in metrics
        }
        before = joined.get(key := frozenset(rest.items()), Result(rest, {}, (), {}))
        if before.metrics.keys() & cells.keys():
            message = (
                f"several rows have {parameter}={row.parameters.get(parameter)} and differ in no column that is shown"
            )
            raise usage_error(message, "Add --mean-over, --best-per or --where, or show more with --columns.")
        states = dict(Counter(before.states) + Counter(row.states))
        joined[key] = Result(rest, before.metrics | cells, before.runs + row.runs, states)
    return list(joined.values())


def pivot_title(metric: str, value: str, metrics: Sequence[str]) -> str:
    """Return the title of a metric's column for one value."""
    return value if len(metrics) == 1 else f"{value} {metric}"


def relabel(rows: Sequence[Result], labels: Mapping[str, str]) -> list[Result]:
    """Replace each name of a column, and each value of a parameter, that is one of these texts."""

    def renamed(values: Mapping[str, Any], with_values: bool) -> dict[str, Any]:
        found = {labels.get(k, k): labels.get(v, v) if with_values else v for k, v in values.items()}
        if len(found) < len(values):
            raise usage_error("--label gives two columns the same name", "Give each its own.")
        return found

    return [replace(row, parameters=renamed(row.parameters, True), metrics=renamed(row.metrics, False)) for row in rows]


def direction_of(metric: str, objective: Objective) -> str | None:
    """Tell whether `max` or `min` is the best of a metric, if its name or the objective's shows that."""
    kind, objectives_kind = _SPLIT.sub("", metric), _SPLIT.sub("", objective.metric)
    if kind == objectives_kind or (not kind and objective.direction == "max"):
        return objective.direction
    return "min" if _LOWER_IS_BETTER.search(kind) else "max" if _HIGHER_IS_BETTER.search(kind) else None


def choose_columns(rows: Sequence[Result], names: Sequence[str]) -> list[Result]:
    """Keep only these parameters and metrics, in this order. If none of one kind is named, all of that kind stay."""
    parameters, metrics = parameter_names(rows), metric_names(rows)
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
