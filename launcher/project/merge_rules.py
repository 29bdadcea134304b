"""What becomes of a file that runs have written in their views. These are pure functions of what was found."""

import re
from collections.abc import Sequence
from enum import Enum

from msgspec import Struct


class Action(Enum):
    """What is done with one run's version of a file. The values are stored."""

    MOVE = "move"
    APPEND = "append"
    KEEP_SEVERAL = "several"
    """It stays with the run's output, since several runs wrote it."""
    KEEP_CHANGED = "changed"
    """It stays there, since somebody else has written the project's."""
    KEEP_RESUMED = "resumed"
    """It stays there, where the run found it."""


class Version(Struct, frozen=True):
    """One run's version of a file."""

    appended_from: int | None = None
    """Where the run's own lines begin, if it has only appended."""
    is_resumed: bool = False


def decide(versions: Sequence[Version], are_equal: bool, is_changed: bool) -> Action:
    """Return what is done with all versions of one file. `is_changed` is about the project's, since the runs began."""
    if any(version.is_resumed for version in versions):
        return Action.KEEP_RESUMED
    if all(version.appended_from is not None for version in versions):
        return Action.APPEND
    if not are_equal:
        return Action.KEEP_SEVERAL
    return Action.KEEP_CHANGED if is_changed else Action.MOVE


def lines_to_append(name: str, added: bytes, starts_file: bool, first_line: bytes, last_byte: bytes) -> bytes:
    """Return what goes after a file with that first line and last byte, of the bytes that a run has added.

    A run that found no file has written a table's header, which it would have left out after another run.
    """
    header, _, rows = added.partition(b"\n")
    has_number = re.search(rb"(?:^|[,;\t])\s*[-+]?\.?\d[\d.eE+-]*\s*(?:$|[,;\t])", header)
    if starts_file and rows and name.endswith((".csv", ".tsv")) and header + b"\n" == first_line and not has_number:
        added = rows
    needs_line_end = last_byte not in (b"", b"\n") and not added.startswith((b"\n", b"\r")) and added.endswith(b"\n")
    return b"\n" + added if needs_line_end else added
