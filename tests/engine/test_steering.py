"""A queue that people steer: hold, release, update, backfill, and what status says of the future."""

import time

import pytest

from launcher.values import replace
from tests.bench import A100, OTHER_USER, until
from tests.bench.runs import HOLD, detach, history, queued, reaches, release, running_container


def line(box, **options):
    return {each["id"]: each for each in box.launch("status", "--json", **options).json["queued"]}


@pytest.fixture
def blocker(box):
    """A job that holds the box's only card."""
    box.describe(gpus=[A100])
    running_container(box, run_id := detach(box, box.job(f"command: {HOLD}\ngpus: {{memory: 30GiB}}", "blocker.yaml")))
    return run_id


def test_a_held_job_lets_others_go_first_and_then_has_its_place_back(box, blocker):
    job = box.job(f"command: {HOLD}")
    first, second, third = (queued(box, detach(box, job)) for _ in range(3))
    held = box.launch("hold", first, "--json").json
    assert (held["state"], held["phase"], held["hold_reason"]) == ("queued", "held", "user")
    assert "launch release" in line(box)[first]["reason"]
    release(box, blocker)
    reaches(box, second, "running")
    assert box.launch("release", first, "--json").json["phase"] == "queued"
    queued(box, first)
    assert list(line(box)) == [first, third]


def test_an_update_changes_what_a_job_asks_for_and_what_it_runs(box, blocker):
    job = queued(box, detach(box, box.job("command: echo $WORD\nenv: {WORD: old}\ngpus: {memory: 20GiB}")))
    changes = ["--set", "env.WORD=new $(id)", "--set", "priority=3", "--set", "timeout=1h"]
    assert box.launch("update", job, *changes, "--json").json["job"]["timeout"] == 3600
    until(lambda: line(box)[job]["priority"] == 3)
    box.launch("update", job, "--set", "gpus.memory=5GiB")
    done = box.launch("wait", job, "--json").json
    assert (done["state"], done["gpu_memory_mib"], box.launch("logs", job).stdout) == ("succeeded", 5120, "new $(id)\n")


def test_an_update_that_cannot_work_is_refused_and_changes_nothing(box, blocker):
    job = queued(box, detach(box, box.job("command: 'true'")))
    before = history(box).get(job).job
    refusals = {
        (job, "gpus=2"): (78, "this host can give it 1"),
        (job, "gpus=0"): (2, "uses a GPU at all"),
        (job, "timeout=soon"): (65, "not a duration"),
        (job, "priorty=1"): (65, "priority"),
        (job, "image=24.01"): (2, "`image` cannot change"),
        (blocker, "priority=1"): (2, "it is running"),
    }
    for (run_id, change), (code, said) in refusals.items():
        result = box.launch("update", run_id, "--set", change)
        assert (result.returncode, said in result.stderr) == (code, True), result.stderr
    assert (history(box).get(job).job, box.launch("hold", blocker).returncode) == (before, 2)
    assert box.launch("hold", job, user=OTHER_USER).returncode == 2


def test_a_sweeps_backlog_is_shown_and_its_runs_are_steered_together_and_alone(box):
    sweep = detach(box, box.job(f"command: {HOLD}\nparallel: 1\nsweep: {{n: [1, 2, 3, 4]}}"))
    running_container(box, f"{sweep}-1")
    until(lambda: line(box, user=OTHER_USER).get(sweep, {}).get("runs") == 3)
    assert "`parallel` is 1" in box.launch("status").stdout
    box.launch("hold", f"{sweep}-2")
    until(lambda: line(box, user=OTHER_USER)[sweep]["runs"] == 2)
    assert (line(box)[sweep]["runs"], line(box)[sweep]["reason"].endswith("1 of them held")) == (3, True)
    assert box.launch("update", f"{sweep}-4", "--set", "gpus.memory=2GiB").returncode == 0
    assert box.launch("update", sweep, "--set", "parallel=4").returncode == 0
    running_container(box, f"{sweep}-4")
    release(box)
    until(lambda: history(box).get(sweep).phase == "held")
    box.launch("release", sweep)
    runs = box.launch("wait", sweep, "--json").json["runs"]
    assert [(run["state"], run["gpu_memory_mib"]) for run in runs] == [("succeeded", None)] * 3 + [("succeeded", 2048)]


def test_short_jobs_use_the_cards_that_are_held_for_a_job_with_a_latest_start(box):
    job = box.job(f"command: {HOLD}")
    long = detach(box, job, "--set", "timeout=1h")
    running_container(box, long)
    large = queued(box, detach(box, job, "--gpus", "4"))
    too_long, unlimited = (queued(box, detach(box, job, "--set", f"timeout={limit}")) for limit in ("2h", "0"))
    assert box.launch("--set", "timeout=10m", "--wait", "1m", "--", "true", user=OTHER_USER).returncode == 0
    status = box.launch("status", "--json", user=OTHER_USER).json
    waiting = {each["id"]: each for each in status["queued"]}
    (ends_by,) = [each["ends_by"] for each in status["running"] if each["id"] == long]
    assert ends_by == pytest.approx(history(box).get(long).started_at + 3600, abs=30)
    assert ends_by < waiting[large]["starts_by"] < ends_by + 20
    assert [waiting[each]["starts_by"] for each in (too_long, unlimited)] == [None, None]
    assert all(word in box.launch("status").stdout for word in ("latest start", " left"))
    release(box, long)
    reaches(box, large, "running")


def test_the_expected_start_comes_from_earlier_runs(box):
    box.describe(gpus=[A100])
    job = box.job(f"command: {HOLD}")
    release(box)
    record = history(box).get(box.launch(job, "--json").json["id"])
    history(box).save([replace(record, started_at=record.finished_at - 5000)])
    (box.dir / "go").unlink()
    running_container(box, detach(box, job))
    second = queued(box, detach(box, job))
    waiting = line(box, user=OTHER_USER)[second]
    assert (waiting["expected_start"], waiting["starts_by"]) == (pytest.approx(time.time() + 5000, abs=120), None)


def test_a_job_that_was_submitted_while_a_card_was_excluded_gets_it_when_it_is_back(box):
    box.describe(gpus=[A100, A100])
    job = box.job(f"command: {HOLD}")
    box.config.write_text("exclude_gpus: [0, 1]")
    refused = box.launch(job)
    assert (refused.returncode, "`exclude_gpus`" in refused.stderr) == (78, True)
    box.config.write_text("exclude_gpus: [1]")
    running_container(box, detach(box, job))
    second = queued(box, detach(box, job))
    box.config.write_text("{}")
    assert [gpu.index for gpu in reaches(box, second, "running").gpus] == [1]
