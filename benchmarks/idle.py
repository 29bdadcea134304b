"""What waiting costs: foreground jobs behind outside processes, with viewers, supervisors and the engine counted."""

import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import processes
from benchmarks.figures import Figure
from benchmarks.stage import LAUNCH, Stage, TrialError, stage

_STARTED_AT_ONCE = 4
_SETTLING_SECONDS = 3


@dataclass(frozen=True)
class Cost:
    launchers: float
    engine: float
    """Both as a part of one core."""
    pss_mb: float


def measure(quick: bool) -> list[Figure]:
    # A waiter looks for itself about every three minutes, so a shorter window would miss some of the cost.
    jobs, runs, window = (4, 50, 6) if quick else (100, 1000, 180)
    with stage() as box:
        separate = _cost(box, [box.job("command: gpu-alloc 1000")] * jobs, window)
    with stage() as box:
        job = box.job(f"command: gpu-alloc 1000\nsweep: {{seed: {list(range(runs))}}}")
        sweep = _cost(box, [job], window / 12)
    return [
        _cpu(f"{jobs} separate waiting jobs", separate),
        Figure("their memory (PSS)", f"{separate.pss_mb:,.0f} MB", "", f"{separate.pss_mb / jobs:.0f} MB a job"),
        _cpu(f"a waiting sweep of {runs:,} runs", sweep),
        Figure("its memory (PSS)", f"{sweep.pss_mb:.0f} MB", "", "", "under 100 MB", sweep.pss_mb < 100),
    ]


def _cost(box: Stage, jobs: list[Path], window: float) -> Cost:
    with box.gate():
        for count, job in enumerate(jobs, 1):
            box.spawn([LAUNCH, job])
            if count % _STARTED_AT_ONCE == 0 or count == len(jobs):
                box.await_tickets(count)
        time.sleep(_SETTLING_SECONDS)
        groups = box.processes(), processes.of_engine(box.engine)
        before, began = [processes.cpu_seconds(pids) for pids in groups], time.monotonic()
        time.sleep(window)
        after, took = [processes.cpu_seconds(pids) for pids in groups], time.monotonic() - began
        if set(box.processes()) != set(groups[0]) or box.tickets() != len(jobs):
            raise TrialError(f"not all of {len(jobs)} jobs went on waiting")
        return Cost((after[0] - before[0]) / took, (after[1] - before[1]) / took, processes.pss_mb(groups[0]))


def _cpu(name: str, cost: Cost) -> Figure:
    total = cost.launchers + cost.engine
    parts = f"launchers {cost.launchers:.1%}, engine {cost.engine:.1%}"
    return Figure(name, parts, "", f"{total:.1%} of a core", "under 10%", total < 0.1)
