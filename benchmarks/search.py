"""How many epochs a search with pruning takes to reach the best validation accuracy of 60 blind draws.

The blind draws are those that the same job makes without `search`. Every epoch that any run has printed counts, also
those of pruned runs and of the one that is under way at the end. A search that never gets there counts as endless.
"""

import json
import math
import os
import shutil
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import launcher
from benchmarks.figures import Figure
from benchmarks.stage import LAUNCH, Stage, cpu_image, stage
from launcher.runs.log import LogReader
from launcher.runs.paths import RunFolder
from tests.bench.programs import REPOSITORY
from tests.bench.runs import history

_EPOCHS, _SIDE_BY_SIDE = 200, 2
_SPACE = {
    "hidden": {"values": [16, 32, 64], "distribution": "categorical"},
    "lr": {"min": 1e-4, "max": 1e-1, "log": True},
    "dropout": {"min": 0, "max": 0.9},
    "decay": {"min": 1e-6, "max": 1e-2, "log": True},
}
_SEARCH = {
    "command": "python search_task.py ${{ args }}",
    "sweep": _SPACE,
    "metrics": {"epoch": "Epoch: {number}", "val": "Val: {number}", "test": "Test: {number}"},
    "objective": {"max": "val"},
    "search": "tpe",
    "prune": True,
    "parallel": _SIDE_BY_SIDE,
}


def measure(quick: bool) -> list[Figure]:
    draws, seeds = (2, range(1)) if quick else (60, range(5))
    with stage() as box, ThreadPoolExecutor(_SIDE_BY_SIDE) as pool:
        keys = _set_up(box)
        sweep = launcher.load({"command": "true", "sweep": _SPACE, "samples": draws})
        settings = [run.parameters for run in sweep.runs()]
        parts = [{"settings": settings[at::_SIDE_BY_SIDE]} for at in range(_SIDE_BY_SIDE)]
        val, test = max(pool.map(lambda part: _peer(box, "blind", part), parts))
        request = {"target": val, "trials": 2 * draws, "space": _SPACE}
        limit = list(pool.map(lambda seed: _peer(box, "optuna", request | {"seed": seed}), seeds))
        ours = [_search(box, keys | _SEARCH | {"name": f"seed-{seed}", "samples": 2 * draws}, val) for seed in seeds]
    blind = f"{draws} blind draws: {draws * _EPOCHS:,} epochs, validation {val:.1%}, test {test:.1%}"
    figures = []
    for name, results in (("search with pruning", ours), ("Optuna in one process", limit)):
        epochs = sorted(count if best >= val else math.inf for count, best, _ in results)
        scores = f"validation {median(each[1] for each in results):.1%}, test {median(each[2] for each in results):.1%}"
        part = median(epochs) / (draws * _EPOCHS)
        verdict = ("at most 50%", part <= 0.5) if results is ours else ()
        counts = ", ".join(f"{each:,.0f}" for each in epochs)
        figures.append(Figure(name, f"{counts} epochs; {scores}", blind, f"{part:.0%} of the epochs", *verdict))
    return figures


def _set_up(box: Stage) -> dict:
    """Makes the project, and returns the keys of a job in it."""
    for file in ("jobs/cora.py", "jobs/gcn.py", "benchmarks/search_task.py", "benchmarks/search_peers.py"):
        shutil.copy(REPOSITORY / file, box.dir)
    if cora := os.environ.get("CORA_DIR"):  # Otherwise the first run downloads it.
        shutil.copytree(cora, Path(box.env["LAUNCH_DATA_DIR"], "Planetoid/Cora/raw"))
    keys = {"image": cpu_image(box), "gpus": 0, "env": {"OMP_NUM_THREADS": 1}}
    mounts = [f"{sysconfig.get_path('purelib')}:/host-packages:ro"]
    box.job(json.dumps(keys | {"command": ["python", "search_peers.py"], "mounts": mounts}), "peer.yaml")
    return keys


def _peer(box: Stage, name: str, request: dict) -> list[float]:
    return json.loads(box.succeed(LAUNCH, box.dir / "peer.yaml", "--", name, json.dumps(request)))


def _search(box: Stage, keys: dict, target: float) -> tuple[int, float, float]:
    """Returns the epochs until a complete trial has reached the target, and the best one's accuracies."""
    (job_id,), store = box.detach([box.job(json.dumps(keys))]), history(box)
    while (root := store.get(job_id, with_runs=False)).active:
        if root.best and root.best[0].metrics["val"] >= target:
            box.succeed(LAUNCH, "cancel", job_id)
        time.sleep(0.2)
    logs = (RunFolder(box.env["LAUNCH_STATE_DIR"], run.id).log for run in store.get(job_id).runs)
    epochs = sum(data.count(b"Epoch") for log in logs for _, data in LogReader(log).frames())
    return epochs, root.best[0].metrics["val"], root.best[0].metrics["test"]
