"""What running jobs cost beyond their own work: supervisors, viewers, the engine, and the guard inside each job.

The jobs run in the foreground, four to a card. Each holds a tensor of the stand-in torch, so that its guard caps and
reports, and prints a line a second. They do nothing else, so all CPU time in their containers is put down to the guard.
A supervisor looks more often in a job's first minute, so that is measured apart. The same jobs under `docker run` show
how much of all that is the cost of their output.
"""

import json
import time
from itertools import cycle, islice
from pathlib import Path

from benchmarks import processes
from benchmarks.figures import Figure, cpu_load
from benchmarks.stage import LAUNCH, Stage, TrialError, cpu_image, docker_run, stage
from launcher.supervisor.sampler import EARLY_PERIOD_S
from launcher.values import replace
from tests.bench import until
from tests.bench.runs import read_until, recorded
from tests.bench.torch_jobs import STAND_IN_TORCH, script

_WINDOW_S = 20
_PROGRAM = """
    held = take(4000)
    for epoch in range(3600):
        print(f"Epoch: {epoch:03d}", flush=True)
        time.sleep(1)
"""


def measure(quick: bool) -> list[Figure]:
    count = 4 if quick else 16
    with stage() as box:
        early, late = _loads(box, [_job(box)] * count, count, quick)
    with stage() as box:
        sweep = _job(box, sweep={"seed": list(range(count))}, parallel=count)
        sweep_early, sweep_late = _loads(box, [sweep], count, quick)
    with stage() as box:
        bare = _bare_loads(box, count, quick)
    return [
        cpu_load(f"supervising {count} separate running jobs", late, at_most=0.05),
        cpu_load("the same in their first minute", early),
        cpu_load(f"supervising a sweep of {count} running jobs", sweep_late, at_most=0.05),
        cpu_load("the same in their first minute", sweep_early),
        replace(cpu_load(f"the same {count} jobs under `docker run`", bare), target="", met=None),
    ]


def _job(box: Stage, **keys: object) -> Path:
    box.job(script(_PROGRAM), "train.py")
    job = {"image": cpu_image(box), "command": "python train.py", "gpus": {"memory": "9000MiB"}}
    job |= {"mounts": [f"{STAND_IN_TORCH}:/stand-in:ro"], "env": {"PYTHONPATH": "/stand-in"}}
    return box.job(json.dumps(job | keys))


def _loads(box: Stage, jobs: list[Path], count: int, quick: bool) -> tuple[dict[str, float], dict[str, float]]:
    """From when every guard has reported, and again once the last job's first minute is over."""
    for job in jobs:
        box.spawn([LAUNCH, job])
    until(lambda: len(box.referee().starts) == count, 120)
    until(lambda: _count_guarded(box) == count, 60)
    groups, window = {"launchers": box.processes(), **_engine_and_containers(box)}, 2 if quick else _WINDOW_S
    early = processes.loads(groups, window)
    if not quick:
        starts = [start.time for start in box.referee().starts]
        if time.time() > min(starts) + EARLY_PERIOD_S:
            raise TrialError("the jobs took too long to start for their first minute to be measured")
        time.sleep(max(starts) + EARLY_PERIOD_S + 1 - time.time())
    late = processes.loads(groups, window)
    if set(box.processes()) != set(groups["launchers"]) or _count_guarded(box) != count:
        raise TrialError(f"not all of {count} jobs went on running")
    return early, late


def _bare_loads(box: Stage, count: int, quick: bool) -> dict[str, float]:
    options = "--init", "-v", f"{STAND_IN_TORCH}:/stand-in:ro", "-e", "PYTHONPATH=/stand-in"
    clients = [
        box.spawn([*docker_run(uuid, *options, image=cpu_image(box)), "python", "-c", script(_PROGRAM)])
        for uuid in islice(cycle(box.uuids), count)
    ]
    try:
        for client in clients:
            read_until(client.stdout, "Epoch")
        groups = {"clients": box.processes(), **_engine_and_containers(box)}
        return processes.loads(groups, 2 if quick else _WINDOW_S)
    finally:
        for start in box.referee().starts:
            box.docker.kill(start.container)


def _engine_and_containers(box: Stage) -> dict[str, list[int]]:
    inits = [box.docker.inspect_container(start.container)["State"]["Pid"] for start in box.referee().starts]
    engine = [*processes.of_engine(box.engine), *map(processes.parent, inits)]
    return {"engine": engine, "containers": [*inits, *processes.descendants(inits)]}


def _count_guarded(box: Stage) -> int:
    runs = (run for job in recorded(box) for run in job.runs_or_self)
    return sum(run.state == "running" and bool(run.peak_tensor_memory_mib) for run in runs)
