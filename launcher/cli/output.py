"""Prints the launcher's own messages on stderr, and answers on stdout."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

import click

from launcher.errors import suppress_and_log


def under_actions() -> bool:
    """Tell whether GitHub Actions runs this command."""
    return os.environ.get("GITHUB_ACTIONS") == "true"


def printable(text: str) -> str:
    """Make text safe to print. Names come from job files and other users, and may steer no terminal or runner."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text.encode(errors="replace").decode())
    return re.sub(r"(?m)^\s*:(?=:)|##(?=\[)", r"\g<0> ", text) if under_actions() else text


def say(message: str, label: str = "", colour: str | None = None) -> None:
    """Print a message."""
    prefix = click.style(f"launch: {label}: " if label else "launch: ", fg=colour, dim=colour is None)
    with suppress_and_log("write to stderr", OSError):  # The terminal may be gone; the job goes on.
        click.echo(prefix + printable(message), err=True)


def warn(message: str) -> None:
    """Print a warning."""
    say(message, "warning", "yellow")


def fail(message: str, hint: str) -> None:
    """Print an error with its hint."""
    say(f"{message}\n  " + hint.replace("\n", "\n  ") if hint else message, "error", "red")


def print_json(document: object) -> None:
    """Print one JSON document. An iterator in it stands for a list, and is written as it is read."""
    with suppress_and_log("write to stdout", BrokenPipeError):
        for piece in _json_pieces(document, "\n"):
            # `\u005b` is "[": a runner would obey ##[command] even inside a JSON string.
            sys.stdout.write(piece.replace("##[", "##\\u005b"))
        print(flush=True)


def _json_pieces(value: object, line_start: str) -> Iterator[str]:
    """Yield the text of `json.dumps(value, indent=2)`."""
    import json

    if isinstance(value, Iterator):
        brackets, items = "[]", (("", item) for item in value)
    elif isinstance(value, dict) and any(isinstance(item, Iterator) for item in value.values()):
        brackets, items = "{}", ((f"{json.dumps(key)}: ", item) for key, item in value.items())
    else:
        yield json.dumps(value, indent=2).replace("\n", line_start)
        return
    separator = brackets[0]
    for label, item in items:
        yield f"{separator}{line_start}  {label}"
        yield from _json_pieces(item, f"{line_start}  ")
        separator = ","
    yield line_start + brackets[1] if separator == "," else brackets


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format plain columns that never wrap or cut a value, so that `grep` and `awk` work on them."""
    lines = [
        [printable("-" if cell is None else str(cell)).replace("\n", " ") for cell in row] for row in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def is_terminal() -> bool:
    """Tell whether stderr is a terminal."""
    return sys.stderr is not None and sys.stderr.isatty()
