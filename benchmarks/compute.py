"""Light and busy jobs on four cards, beside version 0.1, which places by memory alone.

Kinds, shares, lengths and the order are drawn independently, and no job has run before. A run's time is from the
`launch` of its job to its own end.
"""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from benchmarks.figures import Figure, duration
from benchmarks.stage import LAUNCH, stage
from tests.bench import releases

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
    seeds, part = (SEEDS[:1], 4) if quick else (SEEDS, 1)
    singles = [("light", 1)] * (8 // part) + [("heavy", 1)] * (4 // part)
    sweeps = {kind: (kind, 16 // part) for kind in ("light", "heavy")}
    return [
        _compare(
            "8 light jobs, 4 busy ones and a busy sweep of 16, of 2 to 6 GB",
            [_mix(seed, [*singles, sweeps["heavy"]], 6000) for seed in seeds],
            TARGET,
        ),
        _compare(f"the same without the sweep (seed {seeds[0]})", [_mix(seeds[0], singles, 6000)]),
        _compare(
            f"the same with a light sweep too, and 2 to 12 GB (seed {seeds[0]})",
            [_mix(seeds[0], [*singles, *sweeps.values()], 12_000)],
        ),
    ]


def _mix(seed: int, jobs: list[tuple[str, int]], most_mib: int) -> list[Load]:
    chance = random.Random(seed)
    shuffled = chance.sample(jobs, len(jobs))
    return [
        Load(kind, chance.randint(2000, most_mib), round(chance.uniform(8, 12), 1), runs) for kind, runs in shuffled
    ]


def _compare(name: str, mixes: list[list[Load]], target: float | None = None) -> Figure:
    """Both versions play each mix at the same time, on cards of their own."""
    versions = LAUNCH, releases.install(releases.FIRST)
    with ThreadPoolExecutor(len(versions)) as pool:
        ours, theirs = zip(*[list(pool.map(_mean_time, versions, [mix, mix])) for mix in mixes], strict=True)
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    each = f" ({', '.join(f'{value:.2f}' for value in ratios)})" if ratios[1:] else ""
    return Figure(
        f"mean time to completion: {name}",
        duration(ours),
        f"version 0.1: {duration(theirs)}",
        f"{median(ratios):.2f} times{each}",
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
