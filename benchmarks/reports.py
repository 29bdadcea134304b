"""`launch results` and `launch usage`, at the usual size and at ten times that."""

import json
import os
import random
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.figures import Figure, interleaved, ratio
from benchmarks.stage import LAUNCH, Stage, TrialError, stage
from launcher.results.series import PRINTED, Segment
from launcher.results.stored import SeriesFile
from launcher.runs.record import new_id
from launcher.scheduling.queue_dir import QueueDir
from launcher.scheduling.shared_folder import EngineAccess
from launcher.scheduling.usage import Amount
from launcher.values import replace
from tests.bench.runs import history, recorded

RATES, SEEDS, PAST, USERS, STEPS = 10, 10, 500, 10, 1000

_RESULTS = "results", "grid", "--mean-over", "seed", "--sort", "test"
_USAGE = "usage", "--since", "365d"
_HOUR_S, _FIRST_UID = 3600, 20_000


def measure(quick: bool) -> list[Figure]:
    factor, rounds = (2, 2) if quick else (10, 9)
    with _filled(1) as small, _filled(factor) as large:
        commands = {
            f"`launch results` of {RATES * SEEDS * factor:,} runs among {PAST * factor:,} past jobs": _RESULTS,
            f"`launch usage` of {USERS * factor} users with a year of data each": _USAGE,
        }
        samples = {
            name: interleaved(rounds, *(partial(box.timed, LAUNCH, *words) for box in (large, small)))
            for name, words in commands.items()
        }
        selecting, plain = interleaved(
            rounds, *(partial(large.timed, LAUNCH, *_RESULTS, *more) for more in (("--max", "val"), ()))
        )
    return [
        *(ratio(name, ours, f"1/{factor} of that", base, at_most=factor) for name, (ours, base) in samples.items()),
        ratio(f"that `results` with `--max`, over {STEPS:,} steps a run", selecting, "without", plain, at_most=2),
        _following(quick),
    ]


def _following(quick: bool) -> Figure:
    """The supervisor's peak, as it reports to its own `notify` command when the job has ended."""
    keys = "gpus: 0\nmetrics: {epoch: 'Epoch: {number}', val: 'Val: {number}'}\nobjective: {max: val}"
    lines, peaks = (1000, 10_000) if quick else (30_000, 300_000), []
    with stage() as box:
        for count in lines:
            notify = f"notify: grep VmHWM /proc/$PPID/status >{box.root}/peak"
            job = box.job(f"{keys}\n{notify}\ncommand: |\n  seq {count} | sed 's/.*/Epoch: & Val: &/'")
            if json.loads(box.succeed(LAUNCH, job, "--json"))["best_step"] != count:
                raise TrialError("the best step was not found")
            peaks.append(int((box.root / "peak").read_text().split()[1]) / 1024)
    ours, beside = f"{peaks[1]:.0f} MB", f"a tenth of that: {peaks[0]:.0f} MB"
    measure, times = f"peak RSS of the supervisor of a run with {lines[1]:,} steps", peaks[1] / peaks[0]
    return Figure(measure, ours, beside, f"{times:.2f} times", "constant", times < 1.1)


@contextmanager
def _filled(factor: int) -> Iterator[Stage]:
    with stage() as box:
        _add_usage(box, USERS * factor)
        _add_history(box, RATES * factor, PAST * factor)
        rows, users = (json.loads(box.succeed(LAUNCH, *words, "--json")) for words in (_RESULTS, _USAGE))
        if [row["metrics"]["test"]["n"] for row in rows] != [SEEDS] * RATES * factor or len(users) != USERS * factor:
            raise TrialError(f"the commands show {len(rows)} means and {len(users)} users, which is not all")
        yield box


def _add_usage(box: Stage, users: int) -> None:
    """One file is written as a supervisor would over a year of work, and the other users get copies."""
    folder, now = Path(box.env["LAUNCH_HOST_DIR"]), time.time()
    usage = QueueDir(str(folder), EngineAccess(str(box.engine.socket))).usage
    for hours_ago in [*range(365 * 24, 7 * 24, -24), *range(7 * 24, 0, -1)]:
        at = now - hours_ago * _HOUR_S
        usage.add(Amount(1, 2345.678, 123.456), at, at)
    (own,) = folder.glob("usage-*")
    for uid in range(_FIRST_UID + 1, _FIRST_UID + users):
        os.chown(shutil.copy(own, folder / f"usage-{uid}-0"), uid, box.engine.socket.stat().st_gid)


def _add_history(box: Stage, rates: int, past: int) -> None:
    """Past jobs are copies of one that ran. The sweep is cancelled while it waits, and its runs get that outcome."""
    box.succeed(LAUNCH, box.job("command: gpu-alloc 1000 && sleep 1"))
    (done,) = recorded(box)
    history(box).save(replace(done, id=new_id()) for _ in range(past - 1))
    grid = {"lr": [(number + 1) / 1000 for number in range(rates)], "seed": list(range(SEEDS))}
    command = "python train.py --lr ${{ lr }} --seed ${{ seed }}"
    with box.gate():
        (sweep_id,) = box.detach([box.job(json.dumps({"name": "grid", "command": command, "sweep": grid}))])
        box.succeed(LAUNCH, "cancel", sweep_id)
    chance = random.Random(1)
    fields = "state", "phase", "exit_code", "started_at", "finished_at", "gpus", "attempt_results", "samples"
    outcome = {name: getattr(done, name) for name in fields}
    history(box).save(
        replace(run, **outcome, metrics={name: chance.random() for name in ("loss", "val", "test")})
        for run in history(box).get(sweep_id).runs_or_self
    )
    for run in history(box).get(sweep_id).runs_or_self:
        columns = {name: [chance.random() for _ in range(STEPS)] for name in ("loss", "val", "test")}
        series = SeriesFile(run, box.env["LAUNCH_STATE_DIR"])
        series.path.parent.mkdir(exist_ok=True)
        series.write([Segment(PRINTED, 0, 0, list(range(STEPS)), columns | {"epoch": list(range(STEPS))}, True)])
