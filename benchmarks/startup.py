"""From the start of a short command to its exit."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.figures import Figure, duration, interleaved, ratio
from benchmarks.stage import LAUNCH, PEERS, Stage, docker_run, stage


def git_project(box: Stage, name: str) -> Path:
    """Commits 200 modules of 8 kB and a job file, and returns that."""
    for number in range(200):
        box.job(f"# {number}\n" + "x = 1\n" * 1300, f"../{name}/package{number % 20}/module{number}.py")
    box.job("ignored/\nckpt/\n", f"../{name}/.gitignore")
    job = box.job("command: [gpu-alloc, '1000']", f"../{name}/job.yaml")
    commit = 'cd "$0" && git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm first'
    box.succeed("sh", "-c", commit, job.parent)
    return job


def large_projects(quick: bool) -> list[Figure]:
    """The large files are sparse. A copy of one would not be, and would show in the state folder's size."""
    with stage() as box:
        plain, many, large = (git_project(box, name) for name in ("plain", "many", "large"))
        for number in range(500 if quick else 50_000):
            box.job("{}", f"../many/ignored/{number // 100}/{number}.json")
        for name in ("data/graph.bin", "ckpt/last.pt", "best.pt", "weights/model.pt"):
            os.truncate(box.job("", f"../large/{name}"), 5 * 10**9)
        figures = []
        for where, options in {"in the project": (), "in a view": ("--set", "sweep.n=[1]")}.items():
            launches = (partial(box.timed, LAUNCH, job, *options) for job in (plain, many, large))
            without, *samples = interleaved(2 if quick else 15, *launches)
            for what, ours in zip(("50,000 ignored files", "20 GB of data and checkpoints"), samples, strict=True):
                more, beside = median(ours) - median(without), f"without: {duration(without)}"
                result = f"{more * 1000:.0f} ms more"
                figures.append(
                    Figure(f"a launch {where} with {what}", duration(ours), beside, result, "0.2 s", more < 0.2)
                )
        sizes = [_state_mb(box, job) for job in (plain, many, large)]
    ours, is_met = f"{max(sizes):.1f} MB", max(sizes) < sizes[0] + 1
    return [
        *figures,
        Figure(
            "the state folder while a run has a view of either",
            ours,
            f"without: {sizes[0]:.1f} MB",
            "",
            "the same",
            is_met,
        ),
    ]


def _state_mb(box: Stage, job: Path) -> float:
    size = ("--set", "sweep.n=[1]", "--set", f"mounts=[{box.env['LAUNCH_STATE_DIR']}:/state:ro]")
    sweep = json.loads(box.succeed(LAUNCH, job, *size, "--set", "command=[du, -sk, /state]", "--json"))
    return int(box.succeed(LAUNCH, "logs", sweep["runs"][0]["id"]).split()[0]) / 1000


def whole_launch(quick: bool) -> list[Figure]:
    with stage() as box:
        job = git_project(box, "project")

        def by_hand() -> float:
            run = " ".join(docker_run("$uuid"))
            pair = f'uuid=$("$0" --count 1 --min-free-memory 1000MiB --format uuid) && {run} gpu-alloc 1000'
            return box.timed("sh", "-c", pair, PEERS / "nvisel")

        ours, pair, bare = interleaved(
            2 if quick else 45,
            lambda: box.timed(LAUNCH, job),
            by_hand,
            lambda: box.timed(*docker_run(box.uuids[0]), "gpu-alloc", "1000"),
        )
    return [
        ratio(
            "whole `launch` of a trivial GPU job, from a git project of 200 files",
            ours,
            "`nvisel`, then `docker run`",
            pair,
            at_most=1.5,
        ),
        ratio("the same", ours, "a bare `docker run`", bare),
    ]


def without_a_job(quick: bool) -> list[Figure]:
    with stage() as box:
        job = box.job("command: python train.py\ngpus: {memory: 10GiB}\nenv: {LR: 1e-3}\ntimeout: 12h")
        helping, validating, imports = interleaved(
            3 if quick else 30,
            lambda: box.timed(LAUNCH, "--help"),
            lambda: box.timed(LAUNCH, "validate", job),
            lambda: box.timed(sys.executable, "-c", "import click, yaml"),
        )
    peer = '`python -c "import click, yaml"`'
    return [
        ratio("`launch --help`", helping, peer, imports, at_most=2),
        ratio("`launch validate`", validating, peer, imports, at_most=2),
    ]
