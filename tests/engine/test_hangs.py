"""A driver, an engine, git or a history that does not answer."""

import os
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.bench import A100, OTHER_USER, until
from tests.bench.runs import (
    HOLD,
    detach,
    history,
    kill_supervisor,
    queued,
    reaches,
    read_until,
    recorded,
    release,
    running_container,
)

IMPATIENT = """
import launcher.api.handle, launcher.backends.local.backend as backend, launcher.host.gpu_reader as gpus
import launcher.project.git as git, launcher.runtime.docker.client as client
gpus.START_TIMEOUT_S = gpus.READ_TIMEOUT_S = git._STATUS_TIMEOUT_S = backend._GIVE_UP_AFTER_S = 3
client.Client.call.__defaults__ = ({}, None, 3)
client.Client.open.__defaults__ = ({}, None, 3, False)
"""


@pytest.fixture
def impatient(tmp_path):
    """The variables for a launcher whose time limits are 3 s, so that a test sees it give up."""
    (tmp_path / "sitecustomize.py").write_text(IMPATIENT)
    return lambda box: {"PYTHONPATH": f"{tmp_path}:{box.env['PYTHONPATH']}"}


def test_cancels_and_time_limits_work_while_the_driver_hangs(box):
    box.describe(gpus=[A100] * 2)
    job = box.job(f"command: {HOLD}")
    cancelled, limited = detach(box, job), detach(box, job, "--set", "timeout=8s")
    running_container(box, cancelled), running_container(box, limited)
    waiting = queued(box, detach(box, job, "--set", "gpus=2"))
    with box.hung_driver():
        assert [each["state"] for each in box.launch("cancel", cancelled, waiting, "--json").json] == ["cancelled"] * 2
        assert (box.launch("wait", limited).returncode, box.containers()) == (124, [])


@pytest.mark.parametrize(("words", "code"), [(["job.yaml"], 69), (["status"], 0), (["check"], 69), (["doctor"], 69)])
def test_a_command_says_that_it_waits_for_the_driver_and_gives_up(box, impatient, words, code):
    box.job("command: 'true'")
    with box.hung_driver():
        result = box.launch(*words, env=impatient(box))
    assert "waiting for the NVIDIA driver" in result.stderr
    assert (result.returncode, "gave no answer within 3s" in result.stdout + result.stderr) == (code, True)


def test_a_frozen_engine(own_box, impatient):
    box, env = own_box, impatient(own_box)
    box.describe(gpus=[A100] * 2)
    job = box.job(f"command: {HOLD}\nstop_grace: 0")
    ends, cancelled = detach(box, job), detach(box, job)
    running_container(box, ends), running_container(box, cancelled)
    waiting, dropped = queued(box, detach(box, job)), queued(box, detach(box, job))
    with box.engine.frozen():
        for result in (box.launch("status", env=env), box.launch(job, env=env)):
            assert "waiting for the Docker engine" in result.stderr
            assert (result.returncode, "no answer in time" in result.stderr) == (69, True)
        assert box.launch("cancel", dropped, "--json").json["state"] == "cancelled"
        stuck = box.launch("cancel", cancelled, env=env)
        assert (stuck.returncode, "waiting for job" in stuck.stderr, "request stands" in stuck.stderr) == (
            69,
            True,
            True,
        )
        waited = box.launch("wait", cancelled, env=env)
        assert (waited.returncode, "waiting for the engine to stop" in waited.stderr) == (69, True)
        release(box, ends), release(box, waiting)
    records = box.launch("wait", ends, cancelled, waiting, "--json").json
    assert [each["state"] for each in records] == ["succeeded", "cancelled", "succeeded"]


def test_a_start_that_the_engine_fails_in_passing_is_tried_again(box):
    box.describe(gpus=[A100])
    link = box.engine.dir / "gpus" / box.uuids[0]
    host = link.readlink()
    link.unlink()  # The hook no longer finds the card.
    try:
        viewer = box.start(box.job("command: echo attempt $LAUNCH_ATTEMPT"))
        read_until(viewer.stderr, "the run is queued again")
    finally:
        link.symlink_to(host)
    assert (viewer.stdout.read(), viewer.wait(60), box.containers()) == ("attempt 1\n", 0, [])


def test_a_slow_git_holds_up_neither_a_start_nor_a_cancel(box, impatient):
    box.describe(gpus=[A100])
    (box.dir / ".git").mkdir()
    (box.dir / "git").write_text("#!/bin/sh\nexec sleep 600")
    (box.dir / "git").chmod(0o755)
    outsider = box.occupy(0, 2000)
    env = impatient(box) | {"PATH": f"{box.dir}:{box.env['PATH']}"}
    viewer = box.start(box.job("command: echo up; sleep 600"), env=env)
    assert "waiting for `git status`" in read_until(viewer.stderr, "commit is not recorded")
    outsider.release()
    read_until(viewer.stdout, "up")
    viewer.terminate()
    assert viewer.wait(60) == 143


def test_cancels_and_time_limits_work_while_the_history_is_locked(box):
    job = box.job(f"command: echo up; {HOLD}")
    cancelled = detach(box, job, "--set", "name=mine")
    limited = box.start(job, "--set", "timeout=5s")
    read_until(limited.stdout, "up")
    running_container(box, cancelled)
    with closing(sqlite3.connect(history(box).file, timeout=60)) as database:
        database.execute("BEGIN EXCLUSIVE")
        reader = box.start("history")
        read_until(reader.stderr, "waiting for the history")
        assert box.launch("cancel", "mine").returncode == 0
        assert limited.wait(100) == 124
        until(lambda: not box.containers(), 60)
    until(lambda: not box.processes(), 60)
    assert sorted(each["state"] for each in box.launch("history", "--json").json) == ["cancelled", "timed_out"]
    assert list(box.root.glob("home-0/state/runs/*/unsaved*")) == []


def test_a_damaged_history(box):
    job = box.job(f"command: {HOLD}")
    cancelled, kept = detach(box, job), detach(box, job)
    reaches(box, cancelled, "running"), reaches(box, kept, "running")
    until(lambda: {record.phase for record in recorded(box)} == {"running"})
    file = history(box).file
    file.write_bytes(damaged := b"rubbish" * 1000)
    for words in (["history"], ["doctor"], [job]):
        result = box.launch(*words)
        assert (result.returncode, "is damaged" in result.stdout + result.stderr) == (69, True), words
    assert box.launch("cancel", cancelled).returncode == 0
    until(lambda: len(box.processes()) == 1)
    assert (box.launch("wait", cancelled).returncode, file.read_bytes()) == (143, damaged)
    file.rename(f"{file}.damaged")
    until(lambda: kept in box.launch("history").stdout)
    release(box)
    assert box.launch("wait", kept).returncode == 0


def test_a_read_only_history(box):
    job, as_them = box.job(f"command: {HOLD}; exit 4"), {"user": OTHER_USER}
    ends, cancelled = detach(box, job, **as_them), detach(box, job, **as_them)
    running_container(box, ends), running_container(box, cancelled)
    os.chmod(history(box, OTHER_USER).file, 0o400)
    assert box.launch("cancel", cancelled, "--json", **as_them).json["state"] == "cancelled"
    release(box)
    waited = box.launch("wait", ends, **as_them)
    assert (waited.returncode, "readonly" in waited.stderr, box.containers()) == (4, True, [])
    for words in (["doctor"], [job]):
        result = box.launch(*words, **as_them)
        assert (result.returncode, "writable" in result.stdout + result.stderr) == (69, True), words


def test_cancelling_works_while_the_whole_state_folder_is_read_only(box):
    as_them, state = {"user": OTHER_USER}, box.root / f"home-{OTHER_USER}/state"
    job = detach(box, box.job(f"command: {HOLD}"), **as_them)
    running_container(box, job)
    kill_supervisor(box, job, OTHER_USER)
    subprocess.run(["chmod", "-R", "a-w", state], check=True)
    assert box.launch("cancel", job, **as_them).returncode == 0
    assert [each["State"] for each in box.containers()] == ["exited"]
    subprocess.run(["chmod", "-R", "u+w", state], check=True)
    assert box.launch("wait", job, "--json", **as_them).json["state"] == "cancelled"
    assert (box.containers(), list((box.root / "tmp/pyg-launch").glob("*/*"))) == ([], [])


def test_a_sweep_writes_itself_into_a_history_that_was_emptied(box):
    sweep = detach(box, box.job(f"command: {HOLD}\nsweep: {{n: [1, 2]}}\nparallel: 1"))
    running_container(box)
    until(lambda: history(box).get(f"{sweep}-1").phase == "running")
    history(box).file.write_bytes(b"")
    until(lambda: [len(each["runs"]) for each in box.launch("history", "--json").json] == [2])


def test_ctrl_c_while_the_driver_hangs_leaves_no_job_to_be_recovered(box):
    with box.hung_driver():
        viewer = box.start(box.job("command: 'true'"))
        read_until(viewer.stderr, "waiting for the NVIDIA driver")
        viewer.terminate()
        assert viewer.wait(60) == 143
    until(lambda: not box.processes())
    assert (box.launch("history", "--json").json, box.referee().starts) == ([], [])
