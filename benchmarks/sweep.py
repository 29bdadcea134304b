"""A sweep of equal runs, from the first command typed until all have ended and the prompt is back."""

import time

from benchmarks.figures import Figure, duration, ratio
from benchmarks.spooler import spool
from benchmarks.stage import LAUNCH, TrialError, stage
from benchmarks.startup import git_project

MIB = 9000
TARGETS = {"light": 2.2, "heavy": 0.95}
"""How many times sooner. Four light runs on a card do 2.5 times the work of one, and busy ones gain nothing."""


def measure(quick: bool) -> list[Figure]:
    runs, seconds = (8, 1) if quick else (32, 10)
    scripts = {kind: f"gpu-alloc {MIB} && gpu-work {kind} {seconds}" for kind in TARGETS}
    with stage() as box:
        git_project(box, "project")
        keys = f"gpus: {{memory: {MIB}MiB}}\nsweep: {{seed: {list(range(runs))}}}"
        ours = {
            kind: box.timed(LAUNCH, box.job(f"command: {scripts[kind]}\n{keys}", f"{kind}.yaml")) for kind in TARGETS
        }
        shared = box.timed(LAUNCH, box.dir / "light.yaml", "--set", "snapshot=false")
        began = time.perf_counter()
        spool(box, [scripts["heavy"]] * runs)  # With a card to itself, either kind takes as long.
        theirs = time.perf_counter() - began
        if (granted := len(box.referee().granted)) != 4 * runs:
            raise TrialError(f"{granted} of {4 * runs} runs got their memory")
    views = ratio("the light sweep, with a view for each run", [ours["light"]], "`snapshot: false`", [shared], 1.05)
    return [views] + [
        Figure(
            f"a sweep of {runs} {kind} runs of {MIB:,} MiB and {seconds} s",
            duration([ours[kind]]),
            f"task-spooler, one slot a GPU: {duration([theirs])}",
            f"{theirs / ours[kind]:.2f} times sooner",
            f"at least {target:g} times",
            theirs / ours[kind] >= target,
        )
        for kind, target in TARGETS.items()
    ]
