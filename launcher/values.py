"""Copies a frozen value with some fields changed.

Values are msgspec's structs, which cost a launch no time to define. Only what `launcher` exports is a dataclass.
"""

import dataclasses
from typing import TYPE_CHECKING

__all__ = ["replace"]

if TYPE_CHECKING:
    from dataclasses import replace  # mypy checks the names and types of its fields, also for a struct.
else:

    def replace(value, /, **changes):
        """Return a copy of a struct or a dataclass with these changes, as Python 3.13's `copy.replace` does."""
        return value.__replace__(**changes) if hasattr(value, "__replace__") else dataclasses.replace(value, **changes)
