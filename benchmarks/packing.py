"""Jobs of mixed sizes, each from a `launch --detach` of its own, beside the least time that they could take.

That bound is memory times duration, summed, over what four idle cards have free. Every time here ends when the
last job gives its memory back. It begins in one of three ways:

- "all queued": outside processes hold the cards until every job has its ticket, in the order of the seed. The time
  begins as they let go, so it includes noticing that, but no start of a launcher.
- "one after another": the time begins before the first `launch` of a loop.
- "at once": likewise, but all of them start together and compete for the host's cores.

Durations are known when the same files are queued a second time, so that the launcher has them from its history.
"""

import json
import random
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.figures import Figure, duration, ratio
from benchmarks.simulation import makespan
from benchmarks.spooler import spool
from benchmarks.stage import FREE_MIB, LAUNCH, PEERS, Stage, TrialError, stage
from launcher.scheduling.queue_dir import QueueDir
from launcher.scheduling.shared_folder import EngineAccess
from tests.bench.programs import REPOSITORY

SEEDS = (1, 2, 3)
CAPACITY_MIB = 4 * FREE_MIB
TARGET, TARGET_IF_KNOWN = 1.45, 1.35

Curve = list[tuple[float, int]]
"""Seconds since the beginning, and the MiB in use on all cards from then on."""


class Load(NamedTuple):
    mib: int
    seconds: float

    @property
    def script(self) -> str:
        return f"gpu-alloc {self.mib} && sleep {self.seconds} && gpu-alloc 0"


def measure(quick: bool) -> list[Figure]:
    count = 8 if quick else 60
    seeds = SEEDS[:1] if quick else SEEDS
    mixes = [_mix(seed, count) for seed in seeds]
    queued, known = zip(*map(_queued_twice, mixes), strict=True)
    in_turn = [_submitted(mix, at_once=1) for mix in mixes]
    at_once = _submitted(mixes[0], at_once=count)
    spooled = _spooled(mixes[0])
    _draw(in_turn[0], spooled, REPOSITORY / (".bench" if quick else "docs") / "gpu-memory.png")
    simulated = [_mix(seed, count) for seed in range(1, 3 if quick else 101)]

    name = f"{count} jobs of 4,000 to 30,000 MiB and 2 to 8 s"
    return [
        _beside_bound(f"{name}, all queued (seeds {', '.join(map(str, seeds))})", _ends(queued), mixes),
        _beside_bound("the same again, with their durations known", _ends(known), mixes, TARGET_IF_KNOWN),
        _beside_bound("with no history, submitted one after another", _ends(in_turn), mixes),
        ratio(f"the same (seed {seeds[0]})", _ends(in_turn[:1]), "task-spooler, one slot a GPU", _ends([spooled])),
        _beside_bound(f"with no history, submitted at once (seed {seeds[0]})", _ends([at_once]), mixes[:1]),
        _beside_bound(
            f"the policy alone, simulated on {len(simulated)} seeds",
            [makespan(mix, knows_durations=False) for mix in simulated],
            simulated,
        ),
        _beside_bound(
            "the same, with durations known",
            [makespan(mix, knows_durations=True) for mix in simulated],
            simulated,
            TARGET_IF_KNOWN,
        ),
    ]


def _mix(seed: int, count: int) -> list[Load]:
    chance = random.Random(seed)
    return [Load(chance.randint(4000, 30_000), round(chance.uniform(2, 8), 1)) for _ in range(count)]


def _queued_twice(mix: list[Load]) -> tuple[Curve, Curve]:
    with stage() as box:
        return _all_queued(box, mix, known=0), _all_queued(box, mix, known=len(mix))


def _all_queued(box: Stage, mix: list[Load], known: int) -> Curve:
    with box.gate():
        ids = box.detach(_job_files(box, mix))
        box.await_tickets(len(mix))
        tickets = QueueDir(box.env["LAUNCH_HOST_DIR"], EngineAccess(None)).tickets()
        if (found := sum(ticket.expected_s is not None for ticket in tickets)) != known:
            raise TrialError(f"{found} jobs have an expected duration, and {known} should")
        began = time.time()
    box.succeed(LAUNCH, "wait", *ids)
    return _curve(box, began, mix)


def _submitted(mix: list[Load], at_once: int) -> Curve:
    with stage() as box:
        files = _job_files(box, mix)
        began = time.time()
        box.succeed(LAUNCH, "wait", *box.detach(files, at_once))
        return _curve(box, began, mix)


def _spooled(mix: list[Load]) -> Curve:
    with stage() as box:
        began = time.time()
        spool(box, (load.script for load in mix))
        return _curve(box, began, mix)


def _job_files(box: Stage, mix: list[Load]) -> list[Path]:
    return [
        box.job(f"command: {load.script}\ngpus: {{memory: {load.mib}MiB}}", f"{number}.yaml")
        for number, load in enumerate(mix)
    ]


def _curve(box: Stage, began: float, mix: list[Load]) -> Curve:
    held: dict[str, int] = {}
    curve = [(0.0, 0)]
    for event in (each for each in box.referee().granted if each.time >= began):
        held[event.container] = event.mib
        curve.append((event.time - began, sum(held.values())))
    if list(held.values()) != [0] * len(mix):
        raise TrialError(f"{len(mix)} jobs should have come and gone, but the referee saw {held}")
    return curve


def _ends(curves: Sequence[Curve]) -> list[float]:
    return [curve[-1][0] for curve in curves]


def _beside_bound(name: str, times: list[float], mixes: list[list[Load]], target: float = TARGET) -> Figure:
    bounds = [sum(load.mib * load.seconds for load in mix) / CAPACITY_MIB for mix in mixes]
    ratios = [took / bound for took, bound in zip(times, bounds, strict=True)]
    each = f" ({', '.join(f'{value:.2f}' for value in ratios)})" if 1 < len(ratios) <= len(SEEDS) else ""
    return Figure(
        name,
        duration(times),
        f"memory times duration over capacity: {duration(bounds)}",
        f"{median(ratios):.2f} times{each}",
        f"at most {target} times",
        median(ratios) <= target,
    )


def _draw(ours: Curve, theirs: Curve, file: Path) -> None:
    curves = {"launch": ours, "task-spooler, one job a GPU": theirs}
    with stage() as box:
        box.succeed(PEERS / "python", "-m", "benchmarks.plot", json.dumps(curves), str(CAPACITY_MIB), file)
