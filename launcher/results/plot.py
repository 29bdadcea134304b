"""Draws curves for a paper: a panel for each metric, and a band of one standard deviation around each mean."""

import math
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from launcher.results.curves import Curve, label_of

# Okabe and Ito's colours, which readers with any colour vision tell apart. With the dashes, so does a grey print.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_PANELS_IN_A_ROW = 3
_PANEL_INCHES = (3.4, 2.5)
"""One column of a two-column page."""


def draw(curves: Sequence[Curve], names: Sequence[str], file: str) -> None:
    """Write the picture in the format of the file's suffix. `names` are the parameters that tell the curves apart."""
    matplotlib.rcParams["font.size"] = 8
    matplotlib.rcParams["pdf.fonttype"] = 42  # Publishers refuse Type 3 fonts.
    matplotlib.rcParams["text.parse_math"] = False  # A `$` in a user's text is a dollar.
    metrics, rows = list(dict.fromkeys(each.metric for each in curves)), list(dict.fromkeys(map(_row, curves)))
    across = min(len(metrics), _PANELS_IN_A_ROW)
    down, legend_columns = math.ceil(len(metrics) / across), min(len(rows), 2 * across)
    height = _PANEL_INCHES[1] * down + 0.17 * math.ceil(len(rows) / legend_columns)
    figure = Figure(figsize=(_PANEL_INCHES[0] * across, height), layout="constrained")
    panels = {metric: figure.add_subplot(down, across, number) for number, metric in enumerate(metrics, 1)}
    lines = {}
    for curve in curves:
        number, axes, points = rows.index(_row(curve)), panels[curve.metric], curve.common_points
        colour, steps = _COLOURS[number % len(_COLOURS)], [each.step for each in points]
        means = [math.nan if each.mean is None else each.mean for each in points]
        (line,) = axes.plot(steps, means, color=colour, linestyle=_DASHES[number % len(_DASHES)], linewidth=1.1)
        low, high = (
            [mean + sign * (each.std or 0) for mean, each in zip(means, points, strict=True)] for sign in (-1, 1)
        )
        axes.fill_between(steps, low, high, color=colour, alpha=0.18, linewidth=0)
        axes.set(xlabel=curve.step_name, ylabel=curve.metric)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25, linewidth=0.5)
        lines[number] = line, label_of(curve, names)
    if len(lines) > 1:
        handles, labels = zip(*lines.values(), strict=True)
        figure.legend(handles, labels, loc="outside lower center", ncols=legend_columns, frameon=False)
    figure.savefig(file, dpi=300)


def _row(curve: Curve) -> tuple[object, ...]:
    return curve.runs, *curve.parameters.items()
