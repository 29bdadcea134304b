"""Groups points into rows, takes means, sorts, and picks the best rows."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from launcher.errors import LaunchError, usage_error
from launcher.job import Objective, sweep_key
from launcher.results.groups import (
    reported_texts,
    split_off_numbers,
    splits_by_code,
    with_code_and_file,
    with_texts,
    without,
)
from launcher.results.points import Point
from launcher.results.run_settings import RunSettings, differing, parse_number, shown_settings
from launcher.results.values import as_value, is_number, is_undefined
from launcher.runs.record import EDITED, Record
from launcher.units import describe_names


@dataclass(frozen=True)
class Mean:
    """A metric over the runs that have a number for it."""

    mean: float | None
    """None if no run has a number, as when all have NaN."""
    std: float | None
    """As of a sample; None for one run."""
    n: int


@dataclass(frozen=True)
class Result:
    """One row: a run, or the runs that differ only in what the mean is over."""

    parameters: dict[str, str]
    """The sweep's parameters, and the arguments and other settings in which the rows differ."""
    metrics: dict[str, Any]
    """Of runs that succeeded. With a mean, each value is a `Mean`."""
    runs: tuple[str, ...]
    """Their ids, whatever their state."""
    states: dict[str, int]
    """How many runs are in each state. One that was to run and has no record is `missing`."""


def rows_of(
    points: Sequence[Point],
    mean_over: Sequence[str],
    where: Sequence[tuple[str, str]] = (),
    grouped_by: Sequence[str] = (),
) -> tuple[list[Result], list[str]]:
    """Return a row for each point, or for each group that differs only in those parameters, and some warnings."""
    # A rerun may have another name than its run, which must not take it out of its mean.
    settings = shown_settings([point.run.job if point.run and not mean_over else point.job for point in points])
    settings = with_code_and_file(points, settings)
    texts = reported_texts(points, settings) if mean_over or where or grouped_by else [{} for _ in points]
    swept = {name for point in points for name in point.job.sweep}
    for option in dict.fromkeys(name.lstrip("-") for name in mean_over):
        settings = settings if option in swept else split_off_numbers(option, settings)
    everything = [each | own for each, own in zip(settings, texts, strict=True)]
    averaged = _averaged(mean_over, everything)
    texts = [{name: value for name, value in each.items() if name not in averaged} for each in texts]
    rest = with_texts(without(averaged, settings), texts, [point.state == "succeeded" for point in points])
    shown = swept.union(differing(rest), *texts)
    groups: dict[object, list[int]] = {}
    for number in _matching(where, [all_of | own for all_of, own in zip(everything, rest, strict=True)]):
        groups.setdefault(frozenset(rest[number].items()) if averaged else number, []).append(number)
    rows, warnings = [], list[str]()
    if averaged and splits_by_code(rest):
        warnings.append("some rows differ only in their code; to join them, add --mean-over code")
    for numbers in groups.values():
        members = [points[number] for number in numbers]
        runs = [point.run for point in members if point.run]
        succeeded = [run for run in runs if run.state == "succeeded"]
        samples = [each for run in succeeded for each in [one.metrics for one in run.measurements] or [run.metrics]]
        metrics = _means(samples) if averaged or samples[1:] else dict(samples[0]) if samples else {}
        parameters = {name: value for name, value in rest[numbers[0]].items() if name in shown}
        rows.append(Result(parameters, metrics, tuple(run.id for run in runs), dict(Counter(p.state for p in members))))
        values = [
            tuple(everything[n].get(name) for name in averaged) for n in numbers if points[n].state == "succeeded"
        ]
        if len(set(values)) < len(values):
            warnings.append(f"a mean has several runs with the same {', '.join(averaged)}")
        warnings += () if "code" in averaged else _code_warnings(succeeded)
    return rows, list(dict.fromkeys(warnings))


def sorted_by(rows: Sequence[Result], name: str, ascending: bool) -> list[Result]:
    """Sort by a metric, or else by a parameter. Numbers come first, then texts, and then rows that have neither."""
    metrics = metric_names(rows)
    if metrics and name not in metrics and name not in parameter_names(rows):
        raise unknown_metric("metric", name, metrics, rows)
    numbers, texts, others = [], [], []
    for row in rows:
        value = row.metrics.get(name) if name in metrics else row.parameters.get(name)
        if (number := figure(value) if name in metrics else parse_number(value or "")) is not None:
            numbers.append((number, row))
        elif isinstance(value, str | bool) and not is_undefined(value):
            texts.append((str(value).casefold(), row))
        else:
            others.append(row)
    ordered = (sorted(pairs, key=itemgetter(0), reverse=not ascending) for pairs in (numbers, texts))
    return [row for pairs in ordered for _, row in pairs] + others


def parameters_meant(names: Sequence[str], rows: Sequence[Result]) -> list[str]:
    """Return the rows' parameters that these names stand for. `model` stands for all keys of its mappings."""
    known, meant = parameter_names(rows), list[str]()
    for wanted in names:
        if not (found := [name for name in known if wanted in (name, sweep_key(name))]):
            raise unknown("parameter", wanted, known)
        meant += found
    return meant


def best_rows(rows: Sequence[Result], objective: Objective, per: Sequence[str]) -> tuple[list[Result], list[str]]:
    """Return the row with the best objective in each group of those parameters, and what is in doubt about that."""
    if objective.metric not in metric_names(rows):
        raise unknown_metric("metric", objective.metric, metric_names(rows), rows)
    groups: dict[tuple[str | None, ...], list[Result]] = {}
    for row in rows:
        groups.setdefault(tuple(map(row.parameters.get, per)), []).append(row)
    chosen, notes = [], []
    for key, members in groups.items():
        among = "".join(f" {name}={value}" for name, value in zip(per, key, strict=True))
        among = among and f" among{among}"
        scored = [(score, row) for row in members if (score := figure(row.metrics.get(objective.metric))) is not None]
        if not scored:
            notes.append(f"no run has a number for {objective.metric}{among}")
            continue
        best = objective.best_of(score for score, _ in scored)
        winner, *equals = (row for score, row in scored if score == best)
        chosen.append(winner)
        if len(datasets := {row.parameters.get("dataset", "-") for row in members}) > 1:
            notes.append(f"rows of {describe_names(datasets)} were compared{among}; add dataset to --best-per")
        if equals:
            notes.append(f"{len(equals) + 1} rows tie for the best {objective.metric}{among}, and the first is taken")
        if len({getattr(row.metrics[objective.metric], "n", 1) for _, row in scored}) > 1 or len(scored) < len(members):
            notes.append(f"the rows{among} that were compared do not all have as many results")
    if not chosen:
        raise usage_error(f"no run has a number for {objective.metric}", "`launch results` without --best shows them.")
    if "seed" not in per and "seed" in differing([row.parameters for row in rows]):
        notes.append("this picks the best seed too; --mean-over seed compares the means")
    return chosen, notes


def parameter_names(rows: Sequence[Result]) -> list[str]:
    """Return the names of all parameters, in the order in which they first appear."""
    return list(dict.fromkeys(name for row in rows for name in row.parameters))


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


def figure(value: Any) -> float | None:
    """Return a metric's number or its mean, or None if it has neither."""
    return value.mean if isinstance(value, Mean) else value if is_number(value) else None


def unknown(kind: str, name: str, known: Iterable[str]) -> LaunchError:
    """Build the error for a parameter or a metric that no run has."""
    hint = f"The {kind}s are: {', '.join(known)}." if known else f"These runs have no {kind}s."
    return usage_error(f"no run has the {kind} {name!r}", hint)


def unknown_metric(kind: str, name: str, known: Iterable[str], rows: Sequence[Result]) -> LaunchError:
    """Build the error for a metric that no row has. A mean lacks those that are text, though its runs have them."""
    is_mean = any(isinstance(value, Mean) for row in rows for value in row.metrics.values())
    return unknown(f"numeric {kind}" if is_mean else kind, name, known)


def _code_warnings(runs: Sequence[Record]) -> Iterator[str]:
    hashes = {run.code_hash for run in runs}
    if None not in hashes:
        if len(runs) > 1 and any(str(each).endswith(EDITED) for each in hashes):
            yield "a mean has runs whose code was edited while they ran"
    elif len({run.git_commit for run in runs}) > 1:
        yield "a mean has runs of several commits"
    elif any(run.git_dirty for run in runs) and len({run.root for run in runs}) > 1:
        yield "a mean has runs of several submissions with uncommitted changes, so their code may differ"


def _matching(where: Sequence[tuple[str, str]], settings: Sequence[RunSettings]) -> list[int]:
    """Return the numbers of the settings that have one of the given values for each key. 1e-3 is 0.001."""

    def plain(text: str) -> float | str:
        return text if (number := parse_number(text)) is None else number

    kept = list(range(len(settings)))
    for key in dict.fromkeys(key for key, _ in where):
        names, values = _averaged([key], settings), [value for other, value in where if other == key]
        left = [n for n in kept if any(plain(settings[n].get(name, "")) in map(plain, values) for name in names)]
        if not left:
            found = ", ".join(dict.fromkeys(settings[n].get(names[0], "-") for n in kept))
            raise usage_error(f"no run has {key}={' or '.join(values)}", f"The values of {names[0]} are: {found}.")
        kept = left
    return kept


def _averaged(mean_over: Sequence[str], settings: Sequence[RunSettings]) -> list[str]:
    """Return the settings that these names stand for. `model` stands for all keys of its mappings."""
    names = dict.fromkeys(name for each in settings for name in each)
    averaged: list[str] = []
    for wanted in mean_over:
        exact = [name for name in (wanted, wanted.lstrip("-"), wanted.removeprefix("env.")) if name in names][:1]
        if not (found := exact or [name for name in names if sweep_key(name) == wanted]):
            raise unknown("parameter", wanted, differing(settings))
        averaged += found
    return averaged


def _means(metrics: Sequence[dict[str, Any]]) -> dict[str, Mean]:
    def mean(name: str) -> Mean:
        values = [float(each[name]) for each in metrics if is_number(each.get(name))]
        std = statistics.stdev(values) if values[1:] else None
        return Mean(statistics.fmean(values) if values else None, std, len(values))

    names = (name for each in metrics for name, value in each.items() if is_number(value) or is_undefined(value))
    return {name: mean(name) for name in dict.fromkeys(names)}
