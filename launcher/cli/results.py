"""The commands that print a table of results, and their curves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click
import msgspec

from launcher.api.results import curves_of, results_table
from launcher.cli import curves_formats, options, results_formats
from launcher.cli.output import print_json, printable, say
from launcher.errors import suppress_and_log
from launcher.results.curves import as_rows
from launcher.results.layout import Layout, lay_out, relabel_curves
from launcher.results.rows import sorted_by

_FORMATS = ("table", "csv", "markdown", "latex", "booktabs", "json")
_PICTURES = (".pdf", ".png", ".svg")

_choosing_runs = options.together(
    options.job_ids(required=True),
    click.option("--mean-over", metavar="PARAMETER", multiple=True, help="Show mean ± std over this. Repeatable."),
    click.option("--where", metavar="KEY=VALUE", multiple=True, help="Only the runs with this value. Repeatable."),
    options.choosing_the_best,
    click.option("--label", metavar="OLD=NEW", multiple=True, help="Another name for a column or a value. Repeatable."),
    click.option("--no-reruns", is_flag=True, help="Take the jobs as they are, without filling in their reruns."),
)


def _format(*forms: str) -> Callable[[options.F], options.F]:
    choices = click.Choice(forms)
    return click.option(
        "--format", "form", type=choices, default=forms[0], metavar="FORMAT", help=f"One of {', '.join(forms)}."
    )


@click.command()
@_choosing_runs
@click.option("--metric", metavar="NAME=PATTERN", multiple=True, help="Read a metric from the logs. Repeatable.")
@click.option("--sort", metavar="METRIC", help="Sort by this metric, the highest first.")
@click.option("--ascending", is_flag=True, help="With --sort, the lowest first, as for a loss.")
@click.option("--columns", metavar="NAME,…", help="Only these parameters and metrics.")
@click.option("--pivot", metavar="PARAMETER", help="A column for each value of this parameter.")
@click.option("--percent", is_flag=True, help="Multiply the metrics that lie between 0 and 1 by 100.")
@click.option("--digits", type=click.IntRange(0, 17), metavar="N", help="Round to so many decimals.")
@_format(*_FORMATS)
def results(sort: str | None, ascending: bool, columns: str | None, form: str, as_json: bool, **flags: Any) -> None:
    """Print one table of the metrics of jobs and sweeps.

    \b
    Examples:
      launch results sage gat --columns lr,test
      launch results tune --mean-over seed --max val --best-per model
    """
    if ascending and not sort:
        raise click.UsageError("--ascending needs --sort METRIC")
    if as_json and form not in ("table", "json"):
        raise click.UsageError(f"give --json or --format {form}, not both")
    table = results_table(flags["names"], **_choice(flags, flags["metric"]))
    layout = Layout(
        columns=options.split_names(columns),
        percent=table.fractions if flags["percent"] else (),
        pivot=flags["pivot"],
        best_per=options.split_names(flags["best_per"]),
        labels=dict(_pairs(flags["label"], "--label OLD=NEW")),
    )
    sheet = lay_out(sorted_by(table.rows, sort, ascending) if sort else table.rows, table.objective, layout)
    if as_json or form == "json":
        print_json(msgspec.to_builtins(sheet.rows))
    else:
        _print(results_formats.render(sheet, form, flags["mean_over"], flags["digits"]))
    for note in (*table.notes, *sheet.notes):
        say(note)


@click.command()
@_choosing_runs
@click.option(
    "--metric", metavar="NAME[=PATTERN]", multiple=True, help="Only this metric, or one from the logs. Repeatable."
)
@click.option("--output", metavar="FILE", type=click.Path(dir_okay=False), help="Draw them into a PDF, PNG or SVG.")
@_format("table", "csv", "json")
def curves(metric: tuple[str, ...], output: str | None, form: str, as_json: bool, **flags: Any) -> None:
    """Show how the metrics of jobs and sweeps went from step to step.

    \b
    Examples:
      launch curves sage --metric loss
      launch curves tune --mean-over seed --metric val --output val.pdf
    """
    form = "json" if as_json else form
    if output and (form != "table" or not output.lower().endswith(_PICTURES)):
        raise click.UsageError(f"--output takes a picture: {', '.join(_PICTURES)}; for data, use --format csv > FILE")
    shown = [name for each in metric if (name := each.partition("=")[0]) not in ("epoch", "step")]
    found, notes = curves_of(flags["names"], shown, **_choice(flags, [each for each in metric if "=" in each]))
    found = relabel_curves(found, dict(_pairs(flags["label"], "--label OLD=NEW")))
    if form == "json":
        print_json(as_rows(found))
    elif form == "csv":
        _print(curves_formats.as_csv(found))
    else:
        curves_formats.draw(found, output) if output else _print(curves_formats.as_lines(found))
        if any(len(each.common_points) < sum(point.n > 0 for point in each.points) for each in found):
            notes.append("a mean has only the steps at which all of its runs have a number; --format csv has the rest")
    for note in notes:
        say(note)


def _choice(flags: Mapping[str, Any], patterns: Sequence[str]) -> dict[str, Any]:
    """Turn the flags that choose runs into the options of `results_table`."""
    return {name: flags[name] for name in ("mean_over", "max", "min", "best")} | {
        "reruns": not flags["no_reruns"],
        "patterns": dict(_pairs(patterns, "--metric NAME=PATTERN")),
        "where": _pairs(flags["where"], "--where KEY=VALUE"),
        "best_per": options.split_names(flags["best_per"]),
    }


def _pairs(texts: Sequence[str], usage: str) -> list[tuple[str, str]]:
    if wrong := next((text for text in texts if "=" not in text[1:]), None):
        raise click.UsageError(f"{wrong!r} is not as in {usage}")
    return [text.partition("=")[::2] for text in texts]


def _print(text: str) -> None:
    with suppress_and_log("write to stdout", BrokenPipeError):
        print(printable(text), flush=True)
