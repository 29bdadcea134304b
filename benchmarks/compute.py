"""Light and busy jobs on four cards, beside version 0.1, which places by memory alone.

Kinds, shares, lengths and the order are drawn independently, and no job has run before. A run's time is from the
`launch` of its job to its own end.
"""

import json
import random
import time
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from benchmarks.figures import Figure, duration
from benchmarks.stage import LAUNCH, stage
from tests.bench import released

SEEDS = (1, 2, 3)
TARGET = 0.8

_SUBMITTED_EVERY_S = 2.0


class Load(NamedTuple):
    kind: str
    mib: int
    seconds: float
    runs: int

    @property
    def text(self) -> str:
        sweep = f"sweep: {{seed: {list(range(self.runs))}}}" if self.runs > 1 else ""
        command = f"gpu-alloc {self.mib} && gpu-work {self.kind} {self.seconds}"
        return f"command: {command}\ngpus: {{memory: {self.mib}MiB}}\n{sweep}"


def measure(quick: bool) -> list[Figure]:
    singles, runs = (2, 2) if quick else (12, 12)
    mixes = [_mix(seed, singles, runs) for seed in SEEDS[: 1 if quick else None]]
    name = f"mean time to completion of {singles} jobs and 2 sweeps of {runs}, half light and half busy"
    without_sweeps = [[load for load in mix if load.runs == 1] for mix in mixes]
    return [_compare(name, mixes, TARGET), _compare("the same without the sweeps", without_sweeps, None)]


def _mix(seed: int, singles: int, runs: int) -> list[Load]:
    chance = random.Random(seed)
    shapes = [(kind, count) for kind in ("light", "heavy") for count in [1] * (singles // 2) + [runs]]
    chance.shuffle(shapes)
    return [Load(kind, chance.randint(2000, 12_000), round(chance.uniform(8, 12), 1), count) for kind, count in shapes]


def _compare(name: str, mixes: list[list[Load]], target: float | None) -> Figure:
    ours, theirs = ([_mean_time(launch, mix) for mix in mixes] for launch in (LAUNCH, released.install()))
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    return Figure(
        name,
        duration(ours),
        f"version 0.1: {duration(theirs)}",
        f"{median(ratios):.2f} times ({', '.join(f'{each:.2f}' for each in ratios)})",
        f"at most {target} times" if target else "",
        median(ratios) <= target if target else None,
    )


def _mean_time(launch: Path, mix: list[Load]) -> float:
    with stage() as box:
        del box.env["PYTHONPATH"]  # It would give version 0.1 this checkout's code.
        began, typed_at = time.time(), {}
        for number, load in enumerate(mix):
            time.sleep(max(began + number * _SUBMITTED_EVERY_S - time.time(), 0))
            now = time.time()
            typed_at[box.succeed(launch, box.job(load.text, f"{number}.yaml"), "--detach").strip()] = now
        jobs = json.loads(box.succeed(launch, "wait", *typed_at, "--json"))
        return mean(run["finished_at"] - typed_at[job["id"]] for job in jobs for run in job.get("runs") or [job])
