"""Lays curves out: as a line of blocks each, as CSV, or as a picture."""

import statistics
from collections.abc import Sequence

from launcher.cli.describe import LEVELS
from launcher.cli.output import table
from launcher.cli.results_formats import csv_text
from launcher.errors import usage_error
from launcher.results.curves import Curve, as_rows, label_of
from launcher.results.run_settings import differing

_WIDTH = 40


def as_lines(curves: Sequence[Curve]) -> str:
    """Return a table with a line for each curve. All curves of one metric have the same scale."""
    names, rows = _telling_names(curves), []
    numbers = [[point.mean for point in each.common_points if point.mean is not None] for each in curves]
    by_metric: dict[str, list[float]] = {}
    for curve, own in zip(curves, numbers, strict=True):
        by_metric.setdefault(curve.metric, []).extend(own)
    for curve, own in zip(curves, numbers, strict=True):
        points, alike = curve.common_points, by_metric[curve.metric]
        figures = [f"{pick(own):.4g}" if own else "nan" for pick in (min, max)]
        last = "nan" if curve.points[-1].mean is None or not own else f"{own[-1]:.4g}"
        steps = f"{curve.step_name} {points[0].step:g} to {points[-1].step:g}"
        blocks = _blocks(own, min(alike, default=0), max(alike, default=0))
        rows.append([curve.metric, label_of(curve, names), blocks, steps, *figures, last])
    return table(["metric", "runs", "curve", "steps", "lowest", "highest", "last"], rows)


def as_csv(curves: Sequence[Curve]) -> str:
    """Return a row for each step of each curve."""
    rows = as_rows(curves)
    names = list(dict.fromkeys(name for row in rows for name in row))
    return csv_text([names, *(["" if row.get(name) is None else str(row[name]) for name in names] for row in rows)])


def draw(curves: Sequence[Curve], file: str) -> None:
    """Write a picture of the curves."""
    from launcher.results import plot  # matplotlib takes longer to load than a whole launch.

    try:
        plot.draw(curves, _telling_names(curves), file)
    except OSError as error:
        raise usage_error(f"cannot write {file}: {error.strerror}", "Give --output another file.") from None


def _telling_names(curves: Sequence[Curve]) -> list[str]:
    """Return as few parameters as tell the rows apart, those with words first."""
    rows = list({tuple(each.parameters.items()): each.parameters for each in curves}.values())
    names = differing(rows)
    words_first = sorted(names, key=lambda name: not any(row.get(name, "")[:1].isalpha() for row in rows))
    for name in reversed(words_first):
        rest = [other for other in names if other != name]
        names = rest if len({tuple(map(row.get, rest)) for row in rows}) == len(rows) else names
    return names


def _blocks(values: Sequence[float], low: float, high: float) -> str:
    count = min(len(values), _WIDTH)
    means = (statistics.fmean(values[n * len(values) // count : (n + 1) * len(values) // count]) for n in range(count))
    return "".join(LEVELS[round((mean - low) / (high - low or 1) * (len(LEVELS) - 1))] for mean in means)
