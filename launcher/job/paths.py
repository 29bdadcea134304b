"""Makes a job's paths absolute, and expands variables in them and in env files.

The forms are Compose's: https://github.com/compose-spec/compose-spec/blob/main/12-interpolation.md
"""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

_REFERENCE = (
    r"\$(?:\$|(?P<bare>[A-Za-z_]\w*)"
    r"|\{(?P<braced>[A-Za-z_]\w*)(?:(?P<operator>:?[-+?])(?P<word>(?:\{[^{}]*\}|[^{}])*))?\})"
)


def expand(text: str, values: Mapping[str, str], if_unset: Callable[[str], str]) -> str:
    """Replace `$NAME`, `${NAME}`, `${NAME:-default}` and the like. `if_unset` gives the text for an unset one.

    Raise KeyError with the name where `${NAME:?}` finds no value.
    """

    def value_of(match: re.Match[str]) -> str:
        name, operator = match["bare"] or match["braced"], match["operator"]
        if name is None:
            return "$"
        if operator is None:
            return values[name] if name in values else if_unset(match[0])
        is_set = bool(values.get(name)) if operator.startswith(":") else name in values
        if operator.endswith("+"):
            return expand(match["word"], values, if_unset) if is_set else ""
        if operator.endswith("?") and not is_set:
            raise KeyError(name)
        return values[name] if is_set else expand(match["word"], values, if_unset)

    return re.sub(_REFERENCE, value_of, text, flags=re.ASCII)


def expand_path(path: str) -> str:
    """Expand the caller's variables in a path, and `$(pwd)`. Raise ValueError for one that is not set."""

    def refuse(reference: str) -> str:
        raise ValueError(f"{reference} in {path} is not set in your environment")

    try:
        return expand(path.replace("$(pwd)", "${PWD}"), {**os.environ, "PWD": os.getcwd()}, refuse)
    except KeyError as error:
        return refuse(f"${error.args[0]}")


def locate(path: str, folder: Path) -> str:
    """Make a path absolute, as typed in a file of that folder."""
    return os.path.realpath(folder / os.path.expanduser(path))


def locate_expanded(path: str, folder: Path) -> str:
    """Locate a path that may hold variables. One that exists with a `$` in its name is taken as it is."""
    if "$" in path and not os.path.exists(locate(path, folder)):
        if not (expanded := expand_path(path)):
            raise ValueError(f"{path} is empty in your environment")
        return locate(expanded, folder)
    return locate(path, folder)
