"""Jobs that something else ends, and a queue that outlives its supervisors."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import launcher
from tests.bench import A100, NGC_IMAGE, OTHER_USER, until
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

SAVES_AND_EXITS_0 = f"""command: [sh, -c, "trap 'exit 0' TERM; test $LAUNCH_ATTEMPT = 2 && exit; echo up; {HOLD}"]\n"""


def up(box, *args, **options):
    run_id = detach(box, *args, **options)
    until(lambda: box.launch("logs", run_id, **options).stdout)
    return run_id


def outcome(record):
    return record["state"], record["exit_code"], (record["diagnosis"] or {}).get("cause")


@pytest.mark.parametrize("is_supervised", [True, False], ids=["supervised", "without a supervisor"])
def test_a_job_that_docker_stop_ends_has_not_succeeded(own_box, is_supervised):
    box = own_box
    job = up(box, box.job(SAVES_AND_EXITS_0 + "retries: 1"))
    dependant = detach(box, box.job("command: 'true'", "next.yaml"), "--after", job)
    for each in () if is_supervised else (dependant, job):
        kill_supervisor(box, each)
    box.docker.stop(running_container(box, job)["Id"])
    records = box.launch("wait", job, dependant, "--json").json
    assert list(map(outcome, records)) == [("failed", 143, "stopped_outside"), ("skipped", 125, None)]
    assert [each["exit_code"] for each in records[0]["attempt_results"]] == [0]


def test_a_signal_that_only_asks_for_a_checkpoint_does_not_spoil_a_success(box):
    job = up(box, box.job(f"""command: [sh, -c, "trap 'touch saved' USR1; echo up; {HOLD}"]"""))
    box.docker.kill(running_container(box, job)["Id"], "USR1")
    until((box.dir / "saved").exists)
    release(box)
    assert box.launch("wait", job).returncode == 0


def test_docker_stop_is_seen_also_where_the_image_has_its_own_stop_signal(box):
    created = box.docker.create_container(NGC_IMAGE, "true")
    box.docker.commit(created, *(image := box.image()).split(":"), conf={"StopSignal": "SIGUSR1"})
    box.docker.remove_container(created)
    job = up(box, box.job(SAVES_AND_EXITS_0.replace("TERM", "USR1") + f"image: {image}"))
    box.docker.stop(running_container(box, job)["Id"])
    assert outcome(box.launch("wait", job, "--json").json) == ("failed", 143, "stopped_outside")


def test_a_job_that_an_engine_restart_ends_has_not_succeeded(own_box):
    box = own_box
    job = box.job(SAVES_AND_EXITS_0)
    plain, retried, orphan = up(box, job), up(box, job, "--set", "retries=1"), up(box, job)
    dependant = detach(box, box.job("command: 'true'", "next.yaml"), "--after", plain)
    kill_supervisor(box, orphan)
    box.engine.restart()
    assert list(map(outcome, box.launch("wait", plain, retried, orphan, dependant, "--json").json)) == [
        ("failed", 143, "engine_restart"),
        ("succeeded", 0, None),
        ("failed", 143, "engine_restart"),
        ("skipped", 125, None),
    ]


def test_after_a_reboot_running_jobs_are_tried_again_and_the_queue_goes_on_in_order(own_box):
    box = own_box
    box.describe(gpus=[A100])
    box.dir.chmod(0o777)
    retried = up(box, box.job(SAVES_AND_EXITS_0 + "retries: 1", "first.yaml"))
    plain = up(box, box.job("command: echo up; sleep 600\ngpus: 0", "plain.yaml"))
    job = box.job("command: echo $LAUNCH_JOB_ID >> order")
    (box.dir / "order").touch()
    (box.dir / "order").chmod(0o666)
    waiting = [queued(box, detach(box, job, "--set", f"priority={priority}")) for priority in (0, 0, 1)]
    dependant = detach(box, job, "--after", waiting[1])
    box.reboot()

    recovered = box.launch("recover")
    assert recovered.returncode == 0, recovered.stderr
    assert all(each in recovered.stdout for each in (retried, plain, *waiting, dependant))
    assert box.launch("wait", retried, *waiting, dependant).returncode == 0
    assert (box.dir / "order").read_text().split() == [waiting[2], waiting[0], waiting[1], dependant]
    first = box.launch("show", retried, "--json").json
    assert [(each["diagnosis"] or {}).get("cause") for each in first["attempt_results"]] == ["engine_restart", None]
    assert outcome(box.launch("show", plain, "--json").json) == ("failed", 143, "engine_restart")
    assert (box.containers(), box.launch("recover").stdout) == ([], "")


def test_recover_waits_for_an_engine_that_is_not_up_yet(own_box):
    box = own_box
    box.describe(gpus=[A100])
    up(box, job := box.job(SAVES_AND_EXITS_0))
    waiting = queued(box, detach(box, job))
    kill_supervisor(box, waiting)
    box.engine.stop()
    refused = box.launch("recover", "--wait", "0")
    assert refused.returncode == 69
    assert f"cannot reach the engine at {box.engine.url}: Docker does not answer" in refused.stderr
    recovering = box.start("recover", "--wait", "5m")
    read_until(recovering.stderr, "waiting to try again")
    box.engine.start()
    assert recovering.wait(120) == 0
    reaches(box, waiting, "running")


def test_the_runs_of_a_sweep_outlive_its_supervisor(box):
    box.describe(gpus=[A100])
    sweep = detach(
        box, box.job(f"command: {HOLD}; echo $KEY\nsecrets: [KEY]\nsweep: {{n: [1, 2, 3]}}"), env={"KEY": "a"}
    )
    running_container(box, f"{sweep}-1")
    kill_supervisor(box, sweep)

    held = box.launch("show", sweep, "--json").json
    assert [run["phase"] for run in held["runs"]] == ["running", "held", "held"]
    assert "export KEY" in box.launch("status").stdout
    assert list((box.root / "tmp/pyg-launch/tickets").iterdir()) == []
    release(box)
    reaches(box, f"{sweep}-1", "succeeded")
    assert box.launch("recover", env={"KEY": "b"}).returncode == 0
    assert box.launch("wait", sweep).returncode == 0
    assert [box.launch("logs", f"{sweep}-{n}").stdout for n in (2, 3)] == ["b\n"] * 2


def test_after_a_day_without_a_supervisor_only_recover_lets_a_job_start(box):
    box.describe(gpus=[A100])
    outsider = box.occupy(0, 2000)
    job = queued(box, detach(box, box.job("command: 'true'")))
    kill_supervisor(box, job)
    outsider.release()
    lock = box.root / f"home-0/state/runs/{job}/lock"
    os.utime(lock, (0, lock.stat().st_mtime - 25 * 3600))
    follower = box.start("wait", job)
    read_until(follower.stderr, "`launch recover`")
    assert box.launch("show", job, "--json").json["phase"] == "held"
    assert box.launch("recover").returncode == 0
    assert follower.wait(60) == 0


def test_a_follower_that_has_the_secrets_releases_a_job_that_is_held_meanwhile(box, monkeypatch):
    box.describe(gpus=[A100])
    outsider = box.occupy(0, 2000)
    job = queued(box, detach(box, box.job("command: 'true'\nsecrets: [KEY]"), env={"KEY": "a"}))
    box.enter(monkeypatch)
    monkeypatch.setenv("KEY", "a")
    handle = launcher.find(job)
    kill_supervisor(box, job)
    assert box.launch("show", job, "--json").json["phase"] == "held"
    outsider.release()
    assert handle.wait(60).state == "succeeded"


def test_a_lost_run_keeps_its_metrics(box):
    job = up(box, box.job(f"""command: |\n  echo '{{"a": 1}}' > /workspace/output/metrics.json; echo up; {HOLD}"""))
    container = running_container(box, job)["Id"]
    until(lambda: history(box).get(job).phase == "running")
    kill_supervisor(box, job)
    box.docker.remove_container(container, force=True)
    record = box.launch("show", job, "--json").json
    assert (record["state"], record["metrics"]) == ("lost", {"a": 1})


def test_cancelling_jobs_without_supervisors_starts_none_of_them(box):
    box.describe(gpus=[A100])
    outsider = box.occupy(0, 2000)
    jobs = [queued(box, detach(box, box.job("command: 'true'"))) for _ in range(3)]
    for job in jobs:
        kill_supervisor(box, job)
    outsider.release()
    assert [each["state"] for each in box.launch("cancel", "--all", "--json").json] == ["cancelled"] * 3
    assert box.referee().starts == []


def test_a_tied_job_stays_with_its_viewer_but_not_without_it(box):
    job = box.job(f"command: echo up; {HOLD}")
    kept, orphaned = (box.start(job, "--set", f"name={name}", env={"CI": "true"}) for name in ("kept", "orphaned"))
    assert kept.stdout.readline() == orphaned.stdout.readline() == "up\n"
    ids = {record.name: record.id for record in recorded(box)}
    first = history(box).get(ids["kept"]).supervisor_pid
    kill_supervisor(box, ids["kept"])
    until(lambda: history(box).get(ids["kept"]).supervisor_pid != first)
    orphaned.send_signal(signal.SIGSTOP)
    kill_supervisor(box, ids["orphaned"])
    orphaned.kill()
    assert box.launch("wait", ids["orphaned"]).returncode == 143
    release(box)
    assert kept.wait(60) == 0


def test_the_init_systems_sigterm_is_no_cancel(box):
    job = up(box, box.job(f"command: echo up; {HOLD}"))
    pid = history(box).get(job).supervisor_pid
    shutil.copy(shutil.which("bash"), systemd := box.root / "systemd")
    box.spawn([systemd, "-c", f"kill {pid}; read", "-"], stdin=-1)
    until(lambda: pid not in box.processes())
    assert box.launch("show", job, "--json").json["state"] == "running"
    release(box)
    assert box.launch("wait", job).returncode == 0


def test_another_engine_does_not_judge_a_job(box, own_engine):
    job = up(box, box.job(f"command: echo up; {HOLD}"))
    kill_supervisor(box, job)
    elsewhere = {"DOCKER_HOST": own_engine.url}
    (record,) = box.launch("history", "--json", env=elsewhere).json
    assert (record["state"], f"DOCKER_HOST={box.engine.url}" in record["warnings"][-1]) == ("running", True)
    assert box.launch("wait", job, env=elsewhere).returncode == 69
    assert box.launch("cancel", job, "--json").json["state"] == "cancelled"
    assert box.containers() == []


def test_a_cancel_during_a_retrys_wait_keeps_the_first_attempt(box):
    box.describe(gpus=[A100])
    job = box.job(f"""
        command: |
          echo up; {HOLD}; echo "OSError: [Errno 98] Address already in use"; exit 7
        retries: 1
        sweep: {{n: [1]}}
    """)
    sweep = detach(box, job)
    container = running_container(box)["Id"]
    box.occupy(0, 2000)
    release(box)
    until(lambda: history(box).get(f"{sweep}-1").attempt_results)
    (run,) = box.launch("cancel", sweep, "--json").json["runs"]
    (first,) = run["attempt_results"]
    assert (run["state"], run["phase"], run["container"]) == ("cancelled", "finished", container)
    assert (first["number"], first["exit_code"], first["diagnosis"]["cause"]) == (1, 7, "port_in_use")
    assert (first["gpus"][0]["uuid"], first["started_at"] < first["finished_at"]) == (box.uuids[0], True)
    assert "cancelled (attempt 1: exit 7, port_in_use)" in box.launch("show", sweep).stdout
    why = box.launch("show", run["id"], "--verbose").stderr
    assert ("running -> queued: Exited(code=7" in why, "the job waits for 1 whole GPU" in why) == (True, True)


def test_a_supervisor_that_keeps_crashing_harms_no_container_and_its_log_is_named(box):
    job = up(box, box.job(f"command: echo up; {HOLD}"))
    kill_supervisor(box, job)
    (box.root / "bug").mkdir()
    (box.root / "bug/sitecustomize.py").write_text("import launcher.runs.lifecycle as m; m._RUN_TRANSITIONS = None")
    buggy = {"PYTHONPATH": f"{box.root}/bug:{box.env['PYTHONPATH']}"}
    results = [box.launch("wait", job, env=buggy) for _ in range(3)]
    log = Path(results[0].stderr.split()[-1])
    assert ([each.returncode for each in results], "Traceback" in log.read_text()) == ([70] * 3, True)
    assert "3 supervisors" in box.launch("wait", job).stderr
    assert box.launch("recover").returncode == 0
    release(box)
    assert box.launch("wait", job).returncode == 0


WRITE_TICKET = """
import fcntl, json, os, sys, time
folder, victim, uuid = sys.argv[1:]
open(f"{folder}/cancel/{victim}", "w").close()
open(f"{folder}/tickets/forged", "w").close()
os.chmod(f"{folder}/tickets/forged", 0o644)
with open(f"{folder}/tickets/forged", "w") as file:
    fcntl.flock(file, fcntl.LOCK_EX)
    json.dump({"id": "forged", "name": "x", "user": "ann", "since": 1, "demand": {"pool": [uuid], "count": 1}}, file)
    file.flush()
    with open(f"{folder}/bells/{victim}", "w") as fifo:
        fifo.write("!")
    print("done", flush=True)
    while True:
        os.utime(file.fileno())
        time.sleep(1)
"""


def test_an_account_that_may_not_use_the_engine_can_neither_cancel_nor_queue(box):
    box.describe(gpus=[A100] * 2)
    job = up(box, box.job(f"command: echo up; {HOLD}\ngpus: {{ids: [0]}}"))
    folder = box.env["LAUNCH_HOST_DIR"]
    command = [sys.executable, "-c", WRITE_TICKET, folder, job, box.uuids[1]]
    assert box.spawn(command, user=OTHER_USER + 7, docker_group=False).stdout.readline() == "done\n"
    until(lambda: "ignoring" in (box.root / f"home-0/state/runs/{job}/debug.log").read_text())
    assert box.launch("status", "--json").json["queued"] == []
    assert box.launch(box.job("command: 'true'", "next.yaml"), "--no-wait").returncode == 0
    assert history(box).get(job).phase == "running"
    assert box.launch("cancel", job, "--any-user", user=OTHER_USER).returncode == 0
    assert box.launch("wait", job, "--json").json["warnings"] == [f"cancelled by {OTHER_USER}"]
