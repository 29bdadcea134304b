"""Cancelled steps, and runners that share a host."""

import signal

import pytest

from tests.bench import A100, OTHER_USER, until
from tests.bench.runs import HOLD
from tests.ci.runner import LAUNCH, Step

POLITE = """
    command: trap 'touch checkpoint; exit' TERM; gpu-alloc 30000; touch up; sleep 3600 & wait
    stop_grace: 1h
"""
STUBBORN = """
    command: trap '' TERM; gpu-alloc 30000; touch up; sleep 3600
    stop_grace: 1h
"""


def running(box, job, script):
    box.job(job)
    step = Step(box, script)
    until((box.dir / "up").exists)
    return step


def test_a_cancelled_job_writes_its_checkpoint(box):
    step = running(box, POLITE, f"exec {LAUNCH} job.yaml")
    assert step.cancel() == [signal.SIGINT]
    assert (step.finish().code, step.outputs["state"], box.containers()) == (130, "cancelled", [])
    assert (box.dir / "checkpoint").exists()


@pytest.mark.parametrize("prefix", ["exec", ""], ids=["top process", "under a shell"])
def test_the_runners_sigterm_cuts_a_long_grace_short(box, prefix):
    step = running(box, STUBBORN, f"{prefix} {LAUNCH} job.yaml")
    assert step.cancel()[:2] == [signal.SIGINT, signal.SIGTERM]
    until(lambda: not box.containers())
    assert box.launch("wait", "job", "--json").json["state"] == "cancelled"


def test_the_runners_last_sweep_takes_the_job_along(box):
    step = running(box, POLITE, f"exec {LAUNCH} job.yaml")
    assert step.kill_orphans() == [step.process.pid]
    until(lambda: not box.containers() and not box.processes())
    assert box.launch("show", "job", "--json").json["state"] == "cancelled"
    assert (box.dir / "checkpoint").exists()


def test_a_detached_job_outlives_that_sweep(box):
    step = running(box, "command: touch up; until test -e go; do sleep 0.1; done", f"{LAUNCH} job.yaml -d")
    assert step.finish().kill_orphans() == []
    (box.dir / "go").touch()
    assert box.launch("wait", step.stdout.strip(), "--json").json["state"] == "succeeded"


def test_runners_and_a_person_share_the_cards(box):
    box.describe(gpus=[A100] * 2)
    box.job(f"command: gpu-alloc 30000 && {HOLD}\ngpus: {{memory: 30000MiB}}")
    person = box.start("job.yaml", user=OTHER_USER)
    until(lambda: box.referee().granted)
    steps = [
        Step(box, f"exec {LAUNCH} job.yaml", env={"LAUNCH_STATE_DIR": box.root / f"runner-{number}"})
        for number in range(3)
    ]

    def two_wait():
        return (len(box.containers()), len(box.launch("status", "--json").json["queued"])) == (2, 2)

    until(two_wait, 60)
    (box.dir / "go").touch()
    assert [person.wait(60), *(step.finish().code for step in steps)] == [0] * 4
    assert (len(box.referee().granted), box.referee().refused) == (4, [])
