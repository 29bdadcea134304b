"""What earlier releases have stored opens whole, and the jobs that the last one has begun go on."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from launcher.runtime import labels
from tests.bench import A100, OTHER_USER, until
from tests.bench.releases import FIRST, LAST, Release
from tests.bench.runs import (
    HOLD,
    detach,
    history,
    kill_supervisor,
    queued,
    reaches,
    read_until,
    release,
    running_container,
)
from tests.formats.make import HOST

FORMATS = Path(__file__).parents[1] / "formats"
each_release = pytest.mark.parametrize("commit", [FIRST, LAST])


def restore(box, commit):
    """Put a release's files on the box, as if they had been written there. Returns what that release said of them."""
    text = (FORMATS / commit / "answers.json").read_text()
    answers = json.loads(text)
    names = {answers["root"]: str(box.root), **dict(zip(answers["uuids"], box.uuids, strict=True))}

    def renamed(text):
        for theirs, ours in names.items():
            text = text.replace(theirs, ours)
        return text

    state, shared = Path(box.env["LAUNCH_STATE_DIR"]), Path(box.env["LAUNCH_HOST_DIR"])
    shutil.copytree(FORMATS / commit / "state", state)
    (state / "hosts" / HOST).rename(history(box).file.parent)
    with closing(sqlite3.connect(history(box).file)) as database, database:
        database.create_function("renamed", 1, renamed)
        database.execute("UPDATE runs SET record = renamed(record), lineage = renamed(lineage)")
    shared.mkdir()
    for file in (FORMATS / commit).glob("usage-*"):
        shutil.copy(file, shared)
    for file in (FORMATS / commit).glob("*.drains.json"):
        (box.root / file.name).write_text(renamed(file.read_text()))
    for file in (*state.rglob("*"), *shared.iterdir()):  # Git keeps no times.
        os.utime(file, (answers["at"], answers["at"]))
    return json.loads(renamed(text))


def only_fields_of(old, new):
    """The new document without the fields that the old one lacks."""
    if isinstance(old, dict):
        return {key: only_fields_of(value, new[key]) for key, value in old.items()}
    if isinstance(old, list):
        return [only_fields_of(*pair) for pair in zip(old, new, strict=True)]
    return new


@each_release
def test_the_history_has_every_field_of_every_job(box, commit):
    jobs = restore(box, commit)["history"]
    assert {job["state"] for job in jobs} == {"succeeded", "failed", "timed_out"}
    assert only_fields_of(jobs, box.launch("history", "--json").json) == jobs
    table = box.launch("history").stdout
    for job in jobs:
        assert job["id"] in table
        assert only_fields_of(job, box.launch("show", job["id"], "--json").json) == job
        assert job["state"] in box.launch("show", job["id"]).stdout


@each_release
def test_the_logs_have_every_byte(box, commit):
    for run_id, streams in restore(box, commit)["logs"].items():
        log = box.launch("logs", run_id, encoding="latin-1")
        assert [log.stdout, log.stderr] == streams


@each_release
def test_the_results_of_a_sweep_and_its_rerun(box, commit):
    answers = restore(box, commit)
    rerun, sweep = (job["id"] for job in answers["history"] if job["name"] == "sweep")
    rows = box.launch("results", sweep, rerun, "--json").json
    found = [(row["parameters"], row["metrics"]) for row in rows if row["metrics"]]
    assert found == [({"seed": "1"}, {"acc": 0.15}), ({"seed": "2"}, {"acc": 0.25})]
    for job_id, rows in answers.get("results", {}).items():
        assert only_fields_of(rows, box.launch("results", job_id, "--json").json) == rows


@each_release
def test_a_stored_sweep_runs_again(box, commit):
    *_, sweep = (job["id"] for job in restore(box, commit)["history"] if job["name"] == "sweep")
    (box.dir / "fixed").touch()
    runs = box.launch("rerun", sweep, "--json").json["runs"]
    assert [run["metrics"] for run in runs] == [{"acc": 0.15}, {"acc": 0.25}]


@each_release
def test_the_labels_of_a_container(commit):
    answers = json.loads((FORMATS / commit / "answers.json").read_text())
    (held,), (job,) = map(labels.read, answers["containers"]), answers["running"]
    assert (held.id, held.name, held.user, list(held.placement.gpus)) == tuple(
        map(job.get, ("id", "name", "user", "gpus"))
    )
    assert (held.placement.share_mib, len(held.placement.cores), held.placement.ram_mib) == (4096, 1, 256)
    assert held.ends_by == pytest.approx(held.created + 3600, abs=10)


def test_the_drains_hold(box):
    drains = [gpu["drain"] for gpu in restore(box, LAST)["gpus"]]
    assert only_fields_of(drains, [gpu["drain"] for gpu in box.launch("status", "--json").json["gpus"]]) == drains
    refused = box.launch(box.job("command: 'true'\ngpus: {ids: [0]}"), "--no-wait")
    assert (refused.returncode, "a new fan" in refused.stderr) == (75, True), refused.stderr


def test_the_usage_is_counted(box):
    usage = restore(box, LAST)["usage"]
    assert only_fields_of(usage, box.launch("usage", "--since", "2000-01-01", "--json").json) == usage


@pytest.fixture
def old(box):
    box.describe(gpus=[A100])
    return Release(box, LAST)


def test_containers_and_waiting_runs_whose_supervisors_were_killed_are_taken_over(box, old):
    job = box.job(f"command: echo one; {HOLD}; echo two; exit $CODE\ngpus: {{memory: 12GiB}}\nenv: {{CODE: 0}}")
    running_container(box, goes_on := detach(old, job))
    running_container(box, fails := detach(old, job, "--set", "env.CODE=3"))
    sweep = detach(old, job, "--set", "sweep.n=[1, 2]")
    running_container(box, f"{sweep}-1")
    waits = queued(box, detach(old, job))
    for run_id in (waits, sweep, fails, goes_on):
        kill_supervisor(box, run_id)
    release(box, fails)
    until(lambda: "exited" in [each["State"] for each in box.containers()])

    assert box.launch("recover").returncode == 0
    release(box)
    records = box.launch("wait", goes_on, fails, sweep, waits, "--json").json
    runs = [run for record in records for run in record.get("runs", [record])]
    assert [(run["exit_code"], run["attempts"]) for run in runs] == [(0, 1), (3, 1), (0, 1), (0, 1), (0, 1)]
    for run in runs:  # A line may come twice at a takeover.
        assert box.launch("logs", run["id"]).stdout in ("one\ntwo\n", "one\none\ntwo\n")
    until(lambda: not box.containers() and not list(box.root.glob("tmp/pyg-launch/*/*")))


def test_a_job_whose_supervisor_lives_is_followed_and_keeps_its_gpu(box, old):
    job = box.job(f"command: echo one; {HOLD}; gpu-alloc 40000; echo two")
    supervisor = reaches(box, theirs := detach(old, job), "running").supervisor_pid
    follower = box.start("logs", "-f", theirs)
    read_until(follower.stdout, "one")
    assert box.launch(job, "--no-wait").returncode == 75
    ours = queued(box, detach(box, job))
    assert history(box).get(theirs).supervisor_pid == supervisor
    release(box)
    assert follower.stdout.read() == "two\n"
    assert [each["state"] for each in box.launch("wait", theirs, ours, "--json").json] == ["succeeded"] * 2
    assert box.referee().refused == []


def test_jobs_whose_supervisors_live_are_cancelled(box, old):
    job = box.job(f"command: {HOLD}\ngpus: {{memory: 9GiB}}")
    single, sweep = detach(old, job), detach(old, job, "--set", "sweep.n=[1, 2]")
    others = detach(old, job, user=OTHER_USER)
    for run_id in (single, f"{sweep}-1", f"{sweep}-2", others):
        running_container(box, run_id)
    waits = queued(box, detach(old, job))
    cancelled = box.launch("cancel", waits, single, f"{sweep}-1", "--json").json
    assert [each["state"] for each in cancelled] == ["cancelled"] * 3
    assert history(box).get(f"{sweep}-2").state == "running"
    assert box.launch("cancel", others, "--any-user").returncode == 0
    assert reaches(box, others, "cancelled", OTHER_USER).warnings == ("cancelled by root",)


def test_waiting_jobs_keep_their_places_in_the_queue(box, old):
    job = box.job(f"command: {HOLD}")
    running_container(box, first := detach(old, job))
    line = [queued(box, detach(version, job)) for version in (box, old, box)]
    line.append(detach(old, job, "--set", "preemptible=true"))
    until(lambda: [each["id"] for each in box.launch("status", "--json", user=OTHER_USER).json["queued"]] == line, 90)
    for ends, starts in zip([first, *line], line, strict=False):
        release(box, ends)
        reaches(box, starts, "running")
