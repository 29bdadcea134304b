"""Reads the results of jobs and sweeps."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from launcher.api.records import reconcile_all
from launcher.job.shell import quote
from launcher.runs.metrics.values import as_value
from launcher.runs.record import Record
from launcher.runs.store import History
from launcher.settings.load import settings_to_follow_jobs
from launcher.tables.columns import fractions
from launcher.tables.identity import one_for_each_file
from launcher.tables.points import Point, points_of
from launcher.tables.rows import Result, rows_of, sorted_by
from launcher.tables.run_settings import experiment_of


@dataclass(frozen=True)
class Table:
    """The rows of results, and what is known beyond them."""

    rows: list[Result]
    notes: list[str]
    """What a reader of the rows should know."""
    fractions: set[str]
    """The metrics that lie between 0 and 1 in every run."""


def results(
    *ids: str,
    mean_over: str | Sequence[str] = (),
    sort: str | None = None,
    ascending: bool = False,
    reruns: bool = True,
) -> list[Result]:
    """Return a row for each run of these jobs and sweeps, or for each group that differs only in `mean_over`.

    `sort` names a metric, whose highest value comes first unless `ascending`. With `reruns`, those fill in
    the points that had not succeeded.
    """
    return results_table(ids, [mean_over] if isinstance(mean_over, str) else mean_over, sort, ascending, reruns).rows


def results_table(
    ids: Sequence[str], mean_over: Sequence[str], sort: str | None, ascending: bool, reruns: bool
) -> Table:
    """Return the table of these jobs and sweeps."""
    if not all(isinstance(each, str) for each in ids):
        raise TypeError("results takes ids or names, like results(*ids, mean_over='seed')")
    settings = settings_to_follow_jobs()
    reconcile_all(settings)
    history = History(settings.state_dir)
    named = [history.find(each) for each in ids]
    related = history.with_reruns({record.rerun_of or record.root for record in named}) if reruns else []
    other_roots = {record.root for record in named} - {record.id for record in related}
    related += [history.get(root, with_runs=False) for root in other_roots]
    related = [replace(each, runs=tuple(history.runs_of(each))) if each.is_sweep else each for each in related]
    points = points_of(named, related, reruns)
    measured = [_with_numbers(point) for point in one_for_each_file(points)]
    rows, warnings = rows_of(measured, mean_over)
    notes = [
        *_namesakes(ids, named, history),
        *_notes(points),
        *(_reruns_left_out(points, related) if reruns else ()),
        *warnings,
    ]
    return Table(sorted_by(rows, sort, ascending) if sort else rows, notes, fractions(measured))


def _with_numbers(point: Point) -> Point:
    """A record may hold a number as text, as its file gave it."""
    if point.run is None or (metrics := {k: as_value(v) for k, v in point.run.metrics.items()}) == point.run.metrics:
        return point
    return replace(point, run=replace(point.run, metrics=metrics))


def _namesakes(typed: Sequence[str], named: Sequence[Record], history: History) -> Iterator[str]:
    families = {record.rerun_of or record.root for record in named}
    for name, record in zip(typed, named, strict=True):
        others = history.with_name(name) if name == record.name else ()
        if count := sum((other.rerun_of or other.root) not in families for other in others):
            everything = f"launch results $(launch history -q --name {quote(name)})"
            yield f"this is {record.id}, one of {count + 1} jobs named {name}; for all of them: {everything}"


def _notes(points: Sequence[Point]) -> Iterator[str]:
    others = Counter(point.state for point in points if point.state != "succeeded")
    if others:
        counts = ", ".join(f"{count} {state.replace('_', ' ')}" for state, count in sorted(others.items()))
        yield f"{others.total()} of {len(points)} runs have no result: {counts}"
    if bare := [point.run.id for point in points if point.run and point.state == "succeeded" and not point.run.metrics]:
        advice = "the job file's key `metrics` says where to find them"
        yield f"{len(bare)} of {len(points)} runs succeeded without metrics, such as {bare[0]}; {advice}"
    if count := sum(point.is_from_rerun for point in points):
        yield f"{count} of {len(points)} runs are from reruns"


def _reruns_left_out(points: Sequence[Point], related: Sequence[Record]) -> Iterator[str]:
    counted = {point.run.root for point in points if point.run}
    if reruns := [record for record in related if record.rerun_of and record.id not in counted]:
        first_runs = (run for record in related if not record.rerun_of for run in record.runs_or_self)
        known = {experiment_of(each.job) for each in points} | {experiment_of(run.job) for run in first_runs}
        for rerun in reruns:
            if all(experiment_of(run.job) not in known for run in rerun.runs_or_self):
                yield f"the rerun {rerun.id} has other settings, so it is left out; name it too to see it"
