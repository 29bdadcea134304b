"""Reads the results and the curves of jobs and sweeps."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, overload

from msgspec import Struct

from launcher.api.finding import hosts_of
from launcher.api.records import reconcile_all
from launcher.errors import usage_error
from launcher.job import Objective
from launcher.job.patterns import compile_pattern
from launcher.job.shell import quote
from launcher.remote.calls import on, remote_callable
from launcher.results.curves import Curve, Series, as_rows, points_of_mean, series_by_metric
from launcher.results.groups import one_for_each_file
from launcher.results.layout import fractions
from launcher.results.points import Point, points_of
from launcher.results.rows import Result, best_rows, flat_row, parameters_meant, rows_of, sorted_by, unknown
from launcher.results.run_settings import experiment_of
from launcher.results.selection import mean_of, select
from launcher.results.series import Segment
from launcher.results.stored import series_of
from launcher.results.values import as_value
from launcher.runs.record import Record
from launcher.runs.store import History
from launcher.settings.load import settings_to_follow_jobs
from launcher.values import replace

Names = str | Sequence[str]


class Table(Struct, frozen=True):
    """The rows of results, and what is known beyond them."""

    rows: list[Result]
    notes: list[str]
    """What a reader of the rows should know."""
    fractions: set[str]
    """The metrics that lie between 0 and 1 in every run."""
    objective: Objective | None
    points: list[Point]


class _Gathered(Struct, frozen=True):
    """One machine's part of a table."""

    points: list[Point]
    notes: list[str]
    problems: dict[str, int]
    """Each with the number of runs that have it."""
    has_search: bool


@overload
def results(*ids: str, flat: Literal[False] = False, **options: Any) -> list[Result]: ...
@overload
def results(*ids: str, flat: Literal[True], **options: Any) -> list[dict[str, Any]]: ...
def results(
    *ids: str, flat: bool = False, sort: str | None = None, ascending: bool = False, **options: Any
) -> list[Result] | list[dict[str, Any]]:
    """Return a row for each run of these jobs and sweeps, or for each group that differs only in `mean_over`.

    `sort` names a metric, whose highest value comes first unless `ascending`. With `flat`, each row is one mapping, for
    `pandas.DataFrame`. The other options are those of `results_table`.
    """
    rows = results_table(ids, **options).rows
    rows = sorted_by(rows, sort, ascending) if sort else rows
    return list(map(flat_row, rows)) if flat else rows


def results_table(
    ids: Sequence[str],
    mean_over: Names = (),
    reruns: bool = True,
    max: str | None = None,
    min: str | None = None,
    patterns: Mapping[str, str] = {},
    where: Mapping[str, object] | Sequence[tuple[str, object]] = (),
    best: bool = False,
    best_per: Names = (),
) -> Table:
    """Return the table of these jobs and sweeps. The options are those of `results` and `curves`.

    With `reruns`, those fill in the points that had not succeeded. `max` or `min` names the objective. `patterns` reads
    further metrics from the logs. `where` keeps the runs with these values, and `best` and `best_per` the best rows.
    """
    if not all(isinstance(each, str) for each in ids):
        raise TypeError("results takes ids or names, like results(*ids, mean_over='seed')")
    for name, pattern in patterns.items():
        try:
            compile_pattern(pattern)
        except ValueError as error:
            raise usage_error(f"--metric {name}: {error}", "Write it like --metric 'test=Test: {number}'.") from None
    conditions = [(key, str(value)) for key, value in (where.items() if isinstance(where, Mapping) else where)]
    chosen, per = objective_for(max, min), _names(best_per)
    found = [_gather_from(host, names, reruns, chosen, patterns) for host, names in _by_host(ids).items()]
    points = [point for each in found for point in each.points]
    problems = sum((Counter(each.problems) for each in found), Counter())
    measured = list(one_for_each_file(points))
    rows, warnings = rows_of(measured, _names(mean_over), conditions, per)
    notes = [*_notes(points), *(note for each in found for note in each.notes), *warnings]
    notes += (f"in {count} of {len(points)} runs, {problem}" for problem, count in problems.items())
    objectives = {chosen} if chosen else {(each.run or each).job.objective for each in points}
    objective = next(iter(objectives)) if len(objectives) == 1 else None
    if len(objectives) > 1:
        notes.append("the jobs have different objectives; --max or --min selects the same way in all")
    if best or per:
        if objective is None:
            raise usage_error("the best needs one objective", "Add --max METRIC or --min METRIC, or set `objective`.")
        if any(each.has_search for each in found):  # A trial competes only with all its seeds.
            rows = [row for row in rows if row.states.keys() == {"succeeded"}] or rows
        rows, doubts = best_rows(rows, objective, parameters_meant(per, rows))
        notes += doubts
    return Table(rows, notes, fractions(measured), objective, measured)


def objective_for(highest: str | None, lowest: str | None) -> Objective | None:
    """Return the objective that the options `max` and `min` name, if one is given."""
    if highest and lowest:
        raise usage_error("there is one objective", "Give --max or --min, not both.")
    return Objective("max", highest) if highest else Objective("min", lowest) if lowest else None


def _by_host(ids: Sequence[str]) -> dict[str | None, list[str]]:
    hosts = hosts_of(ids)
    return {host: [each for each, own in zip(ids, hosts, strict=True) if own == host] for host in dict.fromkeys(hosts)}


def _gather_from(
    host: str | None, ids: list[str], reruns: bool, objective: Objective | None, patterns: Mapping[str, str]
) -> _Gathered:
    found = on(host, _gather)(ids, reruns, objective, dict(patterns))
    for point in found.points if host else ():
        point.run = point.run and point.run.with_host(host)
    return found


@remote_callable
def _gather(ids: list[str], reruns: bool, objective: Objective | None, patterns: dict[str, str]) -> _Gathered:
    settings = settings_to_follow_jobs()
    reconcile_all(settings)
    history, problems = History(settings.state_dir), Counter[str]()
    named = [history.find(each) for each in ids]
    related = _related(named, reruns, history)
    points = points_of(named, related, reruns)
    points = [_measured(each, objective, patterns, settings.state_dir, problems) for each in points]
    notes = [*_namesakes(ids, named, history), *(_reruns_left_out(points, related) if reruns else ())]
    return _Gathered(points, notes, dict(problems), any(record.job.is_search for record in named))


@remote_callable
def _series(run_ids: list[str], patterns: dict[str, str]) -> Iterator[list[Segment]]:
    state_dir = settings_to_follow_jobs().state_dir
    for run_id in run_ids:
        yield series_of(History(state_dir).get(run_id), state_dir, patterns)


def _related(named: Sequence[Record], reruns: bool, history: History) -> list[Record]:
    """Return the whole jobs and sweeps of these records, and with `reruns` all that were rerun from them."""
    related = history.with_reruns({record.rerun_of or record.root for record in named}) if reruns else []
    other_roots = {record.root for record in named} - {record.id for record in related}
    related += [history.get(root, with_runs=False) for root in other_roots]
    return [replace(each, runs=tuple(history.runs_of(each))) if each.is_sweep else each for each in related]


def _names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _measured(
    point: Point, chosen: Objective | None, patterns: Mapping[str, str], state_dir: str, problems: Counter[str]
) -> Point:
    """Return the point with its figures by that objective and those patterns, and count what is in doubt."""
    if (run := point.run) is None or run.state != "succeeded":
        return point
    objective = chosen or run.job.objective
    if patterns or objective != run.job.objective:
        segments = series_of(run, state_dir, patterns)
        selection = select(segments, objective)
        metrics = mean_of(selection.measurements)
        problems.update(selection.problems)
        problems.update(
            f"no line of the log matches the pattern of {name}"
            for name in patterns
            if not any(name in each.columns for each in segments)
        )
        if any("the log keeps only" in each or "bytes of output are lost" in each for each in run.warnings):
            problems["a part of the log is missing"] += 1
        if not (objective and objective.metric in metrics):
            # Without a selection, what the record has stands. It may be from a file that is gone.
            metrics = run.metrics | {name: metrics[name] for name in patterns if name in metrics}
        several = tuple(selection.measurements) if selection.measurements[1:] else ()
        return replace(point, run=replace(run, metrics=metrics, measurements=several))
    problems.update(
        each.removeprefix("metrics: ")
        for each in run.warnings
        if each.startswith("metrics: ") and (objective or run.measurements)
    )
    numbers = {name: as_value(value) for name, value in run.metrics.items()}  # A file may have given them as text.
    return point if numbers == run.metrics else replace(point, run=replace(run, metrics=numbers))


def _namesakes(typed: Sequence[str], named: Sequence[Record], history: History) -> Iterator[str]:
    families = {record.rerun_of or record.root for record in named}
    for name, record in zip(typed, named, strict=True):
        others = history.with_name(name) if name == record.name else ()
        if count := sum((other.rerun_of or other.root) not in families for other in others):
            everything = f"launch results $(launch history -q --name {quote(name)})"
            yield f"this is {record.id}, one of {count + 1} jobs named {name}; for all of them: {everything}"


def _notes(points: Sequence[Point]) -> Iterator[str]:
    states = ("pruned" if point.run and point.run.is_pruned else point.state for point in points)
    others = Counter(state for state in states if state != "succeeded")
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


def curves(*ids: str, metric: Names = (), **options: Any) -> list[dict[str, Any]]:
    """Return a mapping for each step of each metric of each row, for `pandas.DataFrame`.

    `metric` names the metrics, by default all. The other options are those of `results`.
    """
    return as_rows(curves_of(ids, _names(metric), **options)[0])


def curves_of(
    ids: Sequence[str], metrics: Sequence[str], mean_over: Names = (), patterns: Mapping[str, str] = {}, **options: Any
) -> tuple[list[Curve], list[str]]:
    """Return the curves of a table's rows, and what a reader should know. A mean takes the runs that succeeded."""
    table = results_table(ids, mean_over, patterns=patterns, **options)
    runs = {point.run.id: point.run for point in table.points if point.run}
    shown, segments = dict.fromkeys(each for row in table.rows for each in row.runs), dict[str, list[Segment]]()
    for host in {run.host for run in runs.values()}:
        own = [each for each in shown if runs[each].host == host]
        segments.update(zip(own, on(host, _series)(own, dict(patterns)), strict=True))
    found = []
    for row in table.rows:
        by_metric: dict[tuple[str, str], list[Series]] = {}
        counted = [each for each in dict.fromkeys(row.runs) if runs[each].state == "succeeded" or not mean_over]
        for run_id in counted:
            file = row.parameters.get("file") if any(each.file for each in table.points) else None
            for name, step, series in series_by_metric(segments[run_id], file):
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
    return chosen, [note for note in table.notes if "have no result" not in note or mean_over]
