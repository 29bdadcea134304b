"""When a sweep can only fail."""

import pytest

import launcher
from launcher.diagnosis import Failure
from launcher.runs.record import Phase, Record
from launcher.scheduling.fail_fast import reason_to_skip
from launcher.values import replace

NOW = 1000.0
OUTCOMES = {
    "x": {"phase": Phase.FINISHED, "state": "failed", "failure": Failure("NameError: modle"), "finished_at": NOW},
    "y": {"phase": Phase.FINISHED, "state": "failed", "failure": Failure("KeyError: 'a'"), "finished_at": NOW},
    "+": {"phase": Phase.FINISHED, "state": "succeeded", "finished_at": NOW},
    "r": {"phase": Phase.RUNNING, "state": "running"},
    "R": {"phase": Phase.RUNNING, "state": "running", "started_at": NOW - 100},
    ".": {"phase": Phase.QUEUED, "started_at": None},
}


@pytest.mark.parametrize(
    ("sweep", "outcomes", "is_skipped"),
    [
        ("{seed: [1, 2, 3, 4]}", "xxx.", True),
        ("{seed: [1, 2, 3, 4]}", "xx..", False),
        ("{seed: [1, 2, 3, 4]}", "xxy.", False),
        ("{n: {from: 1, to: 5}}", "xxxr.", True),
        ("{n: {from: 1, to: 5}}", "xxxR.", False),
        ("{n: {from: 1, to: 5}}", "xxx+.", False),
        ("{n: [1, 2, 3, 4]}", "xxx.", False),
        ("{n: {min: 0, max: 1}}\nsamples: 4", "xxx.", True),
        ("{model: [a, b], seed: [1, 2, 3]}", "xxx...", False),
        ("{model: [a, b], seed: [1, 2, 3]}", "xx.x..", True),
        ("{model: [a, b], seed: [1, 2, 3]}", "xxxy..", False),
        ("{model: [{name: a}, {name: b}], seed: [1, 2, 3]}", "xxx...", False),
        ("{seed: [1, 2, 3, 4]}\nfail_fast: false", "xxx.", False),
    ],
)
def test_the_rest_is_skipped_once_each_listed_value_has_failed_alike(tmp_path, sweep, outcomes, is_skipped):
    (tmp_path / "job.yaml").write_text(f"command: train\nsweep: {sweep}")
    job = launcher.load(tmp_path / "job.yaml")
    runs = [
        replace(Record("id", "name", each, 0, parameters=each.parameters, started_at=NOW - 10), **OUTCOMES[outcome])
        for each, outcome in zip(job.runs(), outcomes, strict=True)
    ]
    assert (reason_to_skip(job, runs, NOW) is not None) == is_skipped
