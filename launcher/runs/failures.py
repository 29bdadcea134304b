"""Groups a sweep's failed runs by what happened to them."""

import re
from collections.abc import Iterable

from launcher.runs.record import Record


def group_by_failure(runs: Iterable[Record]) -> list[list[Record]]:
    """Return the runs that failed in one place with one line, apart from its numbers. The largest group is first."""
    groups: dict[tuple[str, str | None], list[Record]] = {}
    for run in runs:
        if run.failure:
            groups.setdefault((re.sub(r"[0-9][0-9.]*", "0", run.failure.line), run.failure.where), []).append(run)
    return sorted(groups.values(), key=len, reverse=True)
