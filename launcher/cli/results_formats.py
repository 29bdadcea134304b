"""Lays results out as a plain table, CSV, Markdown or LaTeX. In each, whatever users have written stays text."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from launcher.cli.output import table
from launcher.results.layout import Sheet
from launcher.results.rows import Mean, Result, figure, metric_names, numbers_of
from launcher.results.run_settings import differing, parse_number
from launcher.results.values import is_number

# An underscore inside a word is never emphasis. `:` and `@` begin emoji, links and mentions.
_MARKDOWN_MARKS = re.compile(r"[\\`*\[\]<>|&~$!#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=\bwww)\.")
_GREEK = {
    letter: (name.capitalize() if letter.isupper() else name).replace("amda", "ambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
    for name in unicodedata.name(letter).lower().split()[-1:]
}
_SIGNS = {"±": "pm", "≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq", "∞": "infty", "→": "to"}
_LATEX = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{letter: f"{{{letter}}}" for letter in "[]*"},  # After `\\`, they would be its arguments.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    **{letter: f"$\\{name}$" for letter, name in (_GREEK | _SIGNS).items()},
}


class _Column(NamedTuple):
    title: str
    cells: list[str | None]
    is_metric: bool = False
    bold: Collection[int] = ()
    """The numbers of the cells with its best value."""


def render(sheet: Sheet, form: str, mean_over: Sequence[str], digits: int | None) -> str:
    """Return the text of the table in that format."""
    rows = sheet.rows
    has_means = bool(mean_over) or any(isinstance(value, Mean) for row in rows for value in row.metrics.values())
    settings = [_Column(name, [row.parameters.get(name) for row in rows]) for name in _parameter_names(rows)]
    metrics = [name for name in metric_names(rows) if name not in mean_over and not _repeats_parameter(rows, name)]
    if form == "csv":
        figures = [column for name in metrics for column in _raw_columns(rows, name, digits, has_means)]
        columns = [*settings, *figures, *_counts(rows, bool(mean_over) or sheet.is_pivoted), _ids(rows, "runs")]
        return csv_text(_lines(_with_unique_titles(columns), str, ""))
    columns = [*settings, *(_figures(sheet, name, digits) for name in metrics)]
    if sheet.is_pivoted:
        return _LAYOUTS[form](_with_unique_titles(columns))
    if mean_over:
        columns.append(_Column("runs", [_count_of_runs(row) for row in rows]))
    elif form == "table" or any(row.states != {"succeeded": 1} for row in rows):
        columns += _counts(rows, is_mean=False)
    if not mean_over and (form == "table" or not settings):
        columns.insert(0, _ids(rows, "run"))
    return _LAYOUTS[form](_with_unique_titles(columns))


def _parameter_names(rows: Sequence[Result]) -> list[str]:
    """Return the parameters that differ between the rows, or all if none does. The dataset is always named."""
    names = differing([row.parameters for row in rows]) or list(rows[0].parameters)
    return ["dataset", *names] if "dataset" in rows[0].parameters and "dataset" not in names else names


def _repeats_parameter(rows: Sequence[Result], name: str) -> bool:
    """Tell whether a metric only echoes a parameter, as the `lr` that many scripts log."""

    def is_same(text: str, value: Any) -> bool:
        ours, theirs = parse_number(text), figure(value)
        return text == value if ours is None or theirs is None else math.isclose(ours, theirs)

    return all(is_same(row.parameters.get(name, ""), row.metrics[name]) for row in rows if name in row.metrics)


def _figures(sheet: Sheet, name: str, digits: int | None) -> _Column:
    """Format a metric. Means get the same decimals in every row: enough for four digits of the largest."""
    rows = sheet.rows
    most = max((value.n for row in rows for value in row.metrics.values() if isinstance(value, Mean)), default=0)
    largest = max(map(abs, numbers_of(rows, name)), default=0)
    decimals = max(3 - math.floor(math.log10(largest)), 1) if largest else 1
    fits = decimals <= 8 and largest < 1e12 and all(round(each, decimals) for each in numbers_of(rows, name) if each)
    form = f".{digits}f" if digits is not None else f".{decimals}f" if fits else ".3e"

    def cell(row: Result) -> str | None:
        value = row.metrics.get(name)
        if not isinstance(value, Mean):
            return _text(value, ".6g" if digits is None else form)
        text = " ± ".join(format(part, form) for part in (value.mean, value.std) if part is not None) or "nan"
        # A table with a column for each value has none that counts the runs.
        expected = most if sheet.is_pivoted else row.states["succeeded"]
        is_whole = all(each.states.keys() == {"succeeded"} for each in rows) or not sheet.is_pivoted
        has_repetitions = not sheet.is_pivoted and any(
            getattr(each, "n", 0) > expected for each in row.metrics.values()
        )
        return text if value.n == expected and is_whole and not has_repetitions else f"{text} (n={value.n})"

    cells, direction = list(map(cell, rows)), sheet.directions.get(name)
    shown = {
        n: float(text.split()[0]) for n, text in enumerate(cells) if text and figure(rows[n].metrics[name]) is not None
    }
    best = (max if direction == "max" else min)(shown.values()) if direction and len(shown) > 1 else None
    return _Column(name, cells, is_metric=True, bold={number for number, value in shown.items() if value == best})


def _raw_columns(rows: Sequence[Result], name: str, digits: int | None, is_mean: bool) -> Iterator[_Column]:
    values, form = [row.metrics.get(name) for row in rows], "" if digits is None else f".{digits}f"
    if not is_mean:
        yield _Column(name, [_text(value, form) for value in values], is_metric=True)
    values = [Mean(value, None, 1) if is_number(value) else value for value in values]
    for part in ("mean", "std", "n") if is_mean else ():
        yield _Column(f"{name}_{part}", [_text(getattr(value, part, None), form) for value in values], is_metric=True)


def _text(value: Any, form: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return format(value, form) if isinstance(value, float) else json.dumps(value)


def _counts(rows: Sequence[Result], is_mean: bool) -> list[_Column]:
    if not is_mean:
        return [_Column("state", [next(iter(row.states)) for row in rows])]
    states = dict.fromkeys(["succeeded", "failed", *(state for row in rows for state in row.states)])
    return [_Column(state, [str(row.states.get(state, 0)) for row in rows]) for state in states]


def _count_of_runs(row: Result) -> str:
    others = [f"{count} {state.replace('_', ' ')}" for state, count in row.states.items() if state != "succeeded"]
    count = row.states.get("succeeded", 0)
    return f"{count} of {sum(row.states.values())} ({', '.join(others)})" if others else str(count)


def _ids(rows: Sequence[Result], title: str) -> _Column:
    return _Column(title, [" ".join(row.runs) or None for row in rows])


def _with_unique_titles(columns: Sequence[_Column]) -> list[_Column]:
    found: dict[str, _Column] = {}
    for column in columns:
        title = column.title
        while title in found:
            title += " (metric)" if column.is_metric else " (launch)"
        found[title] = column._replace(title=title)
    return list(found.values())


def _lines(columns: Sequence[_Column], escape: Callable[[str], str], empty: str, bold: str = "%s") -> list[list[str]]:
    """Return the header and the rows, with each cell escaped."""

    def texts(column: _Column) -> list[str]:
        cells = (empty if cell is None else escape(cell) for cell in column.cells)
        return [escape(column.title), *(bold % cell if n in column.bold else cell for n, cell in enumerate(cells))]

    return [list(line) for line in zip(*map(texts, columns), strict=True)]


def _plain(columns: Sequence[_Column]) -> str:
    header, *rows = _lines(columns, str, "-")
    return table(header, rows)


def csv_text(lines: Sequence[Sequence[str]]) -> str:
    """Return lines of cells as CSV."""

    def as_text(cell: str) -> str:
        """Keep a spreadsheet from reading a formula, also one that splits at `;`: see OWASP's "CSV Injection"."""
        is_number = parse_number(cell) is not None
        return cell if is_number else re.sub(r"""(^|[;\t\n])(?=[\s"]*[-=+@])""", r"\1'", cell)

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(as_text, line) for line in lines)
    return text.getvalue().removesuffix("\n")


def _markdown(columns: Sequence[_Column]) -> str:
    header, *rows = _aligned(
        _lines(columns, lambda cell: _MARKDOWN_MARKS.sub(r"\\\g<0>", " ".join(cell.split())), "-", "**%s**")
    )
    rule = [
        "-" * max(len(title) - 1, 2) + (":" if column.is_metric else "-")
        for title, column in zip(header, columns, strict=True)
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *rows))


def _latex(columns: Sequence[_Column], rules: Sequence[str] = (r"\hline",) * 3) -> str:
    def escape(cell: str) -> str:
        text = "".join(_LATEX.get(letter, letter) for letter in " ".join(cell.split()))
        return re.sub(r"([-',])(?=\1)", r"\1{}", text)  # Two of these would become one sign.

    header, *rows = (" & ".join(line) + r" \\" for line in _aligned(_lines(columns, escape, "--", r"\textbf{%s}")))
    alignment = "".join("r" if column.is_metric else "l" for column in columns)
    return "\n".join(
        [rf"\begin{{tabular}}{{{alignment}}}", rules[0], header, rules[1], *rows, rules[2], r"\end{tabular}"]
    )


def _aligned(lines: list[list[str]]) -> list[list[str]]:
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    return [list(map(str.ljust, line, widths)) for line in lines]


_LAYOUTS: dict[str, Callable[[Sequence[_Column]], str]] = {
    "table": _plain,
    "markdown": _markdown,
    "latex": _latex,
    "booktabs": partial(_latex, rules=(r"\toprule", r"\midrule", r"\bottomrule")),
}
