"""Reads the curves of jobs and sweeps."""

from collections.abc import Sequence
from typing import Any

from launcher.api.results import Query, query_for, results_table
from launcher.errors import usage_error
from launcher.results.curves import Curve, Series, as_rows, points_of_mean, series_by_metric
from launcher.results.rows import unknown
from launcher.results.stored import series_of
from launcher.settings.load import settings_to_follow_jobs


def curves(*ids: str, metric: str | Sequence[str] = (), **options: Any) -> list[dict[str, Any]]:
    """Return a mapping for each step of each metric of each row, for `pandas.DataFrame`.

    `metric` names the metrics, by default all. The other options are those of `results`.
    """
    return as_rows(curves_of(query_for(ids, **options), [metric] if isinstance(metric, str) else metric)[0])


def curves_of(query: Query, metrics: Sequence[str]) -> tuple[list[Curve], list[str]]:
    """Return the curves of a table's rows, and what a reader should know. A mean takes the runs that succeeded."""
    table, state_dir = results_table(query), settings_to_follow_jobs().state_dir
    runs = {point.run.id: point.run for point in table.points if point.run}
    found = []
    for row in table.rows:
        by_metric: dict[tuple[str, str], list[Series]] = {}
        counted = [each for each in dict.fromkeys(row.runs) if runs[each].state == "succeeded" or not query.mean_over]
        for run_id in counted:
            file = row.parameters.get("file") if any(each.file for each in table.points) else None
            for name, step, series in series_by_metric(series_of(runs[run_id], state_dir, query.patterns), file):
                by_metric.setdefault((name, step), []).append(series)
        found += [Curve(row.parameters, tuple(counted), *key, points_of_mean(each)) for key, each in by_metric.items()]
    names = dict.fromkeys(each.metric for each in found)
    if not names:
        hint = (
            "Give a pattern, like --metric 'val=Val: {number}', or name a file with a row for each step as `metrics`."
        )
        raise usage_error("no run has reported a metric more than once", hint)
    if absent := next((name for name in metrics if name not in names), None):
        raise unknown("curve", absent, names)
    chosen = [each for name in metrics or names for each in found if each.metric == name]
    return chosen, [note for note in table.notes if "have no result" not in note or query.mean_over]
