"""Draws a run's GPU memory and utilisation over time, as a line of blocks each."""

from collections.abc import Sequence

from launcher.runs.record import Record
from launcher.units import format_duration, format_size

LEVELS = "▁▂▃▄▅▆▇█"
_NOTHING, _NOT_SAMPLED = "·", " "


def chart(record: Record) -> dict[str, str]:
    """Return the chart's lines by their labels, or nothing if the run was not sampled for long enough."""
    samples = record.samples
    if not samples or len(samples.memory_mib) < 2:
        return {}
    top = max(each or 0 for each in samples.memory_mib)
    lines = {"memory": f"{_line(samples.memory_mib, top)}  up to {format_size(top)}"} if top else {}
    if any(each is not None for each in samples.busy_percent):
        whose = (
            "other jobs' work included" if record.gpu_busy_percent is None else f"{record.gpu_busy_percent}% on average"
        )
        lines["GPU busy"] = f"{_line(samples.busy_percent, 100)}  {whose}"
    return lines | {"": f"from the start, a mark for each {format_duration(samples.interval_s)}"} if lines else {}


def _line(values: Sequence[int | None], top: int) -> str:
    return "".join(_mark(value, top) for value in values)


def _mark(value: int | None, top: int) -> str:
    if not value:
        return _NOT_SAMPLED if value is None else _NOTHING
    return LEVELS[min(value * len(LEVELS) // top, len(LEVELS) - 1)]
