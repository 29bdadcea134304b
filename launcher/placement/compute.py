"""Estimates how much of a card's time is taken, in per cent. Over 100, its jobs slow each other.

The constants are from PyG jobs on an H100. A GCN of Cora's size reads 14% busy alone, but two of them read 92%, so
"busy" tells light from heavy only for a lone process. Their memory bus stays under 3%, and GraphSAGE's is near 70%.
"""

from collections.abc import Sequence

from launcher.host import Gpu
from launcher.placement.reservation import Reservation

FILLS_A_CARD_PERCENT = 75
"""Two jobs that are each this busy get no more done together than one after the other."""
UNKNOWN_JOB_PERCENT = 50
"""What a job is taken to need that has never run alone and has not reached its card yet."""

_LIGHT_PROCESS_PERCENT = 14
_BUSY_PER_BUS_PERCENT = 100 / 70


def load_as_read(gpu: Gpu) -> int:
    """Return the load that NVML's figures show, which is 100 at most; 0 if it has none."""
    return _load(gpu, light_processes=max(len(gpu.processes), 1))


def has_busy_process(gpu: Gpu) -> bool:
    """Tell whether some one process may be filling the card's time, as opposed to several light ones."""
    return _load(gpu, light_processes=1) >= FILLS_A_CARD_PERCENT


def load_of(gpu: Gpu, holders: Sequence[Reservation]) -> int:
    """Return a card's load: what its jobs are known to need from earlier runs, or what it shows if that is more."""
    present = {process.container for process in gpu.processes}
    known = [each for each in holders if each.placement.busy_percent is not None]
    here = sum(each.placement.busy_percent or 0 for each in known if each.container in present)
    to_come = sum(each.placement.busy_percent or 0 for each in known if each.container not in present)
    # NVML's figure lags, so a card that has just been left still reads as busy.
    return max(here, load_as_read(gpu) if holders or gpu.processes else 0) + to_come


def count_unknown(gpu: Gpu, holders: Sequence[Reservation]) -> int:
    """Count the jobs on a card that `load_of` knows nothing about."""
    present = {process.container for process in gpu.processes}
    return sum(each.placement.busy_percent is None and each.container not in present for each in holders)


def _load(gpu: Gpu, light_processes: int) -> int:
    busy = gpu.busy_percent or 0
    if len(gpu.processes) == 1 or gpu.memory_bus_percent is None:
        return busy
    return min(busy, round(_LIGHT_PROCESS_PERCENT * light_processes + _BUSY_PER_BUS_PERCENT * gpu.memory_bus_percent))
