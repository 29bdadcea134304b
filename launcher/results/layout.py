"""Arranges a table for its reader: which columns it has, under which names, and which way is better in each."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct, structs

from launcher.job import Objective, sweep_key
from launcher.results.choice import direction_of, pivot, pivot_title, relabel
from launcher.results.columns import choose_columns, in_percent, metric_names
from launcher.results.curves import Curve
from launcher.results.rows import Result
from launcher.units import describe_names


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
    parameters = dict.fromkeys(name for row in rows for name in row.parameters)
    columns = list(layout.columns)
    if layout.pivot and layout.best_per and parameters.keys().isdisjoint(columns):
        # What was tuned differs from one column to the next, and would keep the rows apart.
        columns += [name for name in parameters if {name, sweep_key(name)} & {*layout.best_per}]
    if layout.pivot in parameters and not parameters.keys().isdisjoint(columns):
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
        structs.replace(
            each,
            parameters=relabel([Result(each.parameters, {}, (), {})], labels)[0].parameters,
            metric=labels.get(each.metric, each.metric),
            step_name=labels.get(each.step_name, each.step_name),
        )
        for each in curves
    ]
