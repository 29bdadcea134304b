"""Chooses among the rows of a table, and rearranges them: the best rows, a column for each value, other names."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from launcher.errors import usage_error
from launcher.job import Objective, sweep_key
from launcher.results.columns import metric_names
from launcher.results.rows import Result, figure, unknown, unknown_metric
from launcher.results.run_settings import differing
from launcher.units import describe_names

_SPLIT = re.compile(r"(?i)(?<![a-z])(val(id(ation)?)?|test|train(ing)?|dev|best|final)(?![a-z])|[\W_]")
_LOWER_IS_BETTER = re.compile(r"(?i)(loss|^err(or)?|error|mae|mse|perplexity|ppl)$")
_HIGHER_IS_BETTER = re.compile(
    r"(?i)(acc(uracy)?|auc|auroc|f1(macro|micro|score)?|hits|mrr|precision|recall|r2|^m?ap)\d*$"
)


def parameters_meant(names: Sequence[str], rows: Sequence[Result]) -> list[str]:
    """Return the rows' parameters that these names stand for. `model` stands for all keys of its mappings."""
    known, meant = dict.fromkeys(name for row in rows for name in row.parameters), list[str]()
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


def pivot(rows: Sequence[Result], parameter: str) -> list[Result]:
    """Give each value of a parameter its own columns, and join the rows that differ in nothing else."""
    if not any(parameter in row.parameters for row in rows):
        raise unknown("parameter", parameter, dict.fromkeys(name for row in rows for name in row.parameters))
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
