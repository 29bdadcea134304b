"""Suspension and preemption, through the stand-in's libcuda and a real `docker pause`."""

import subprocess
import sys

import pytest

from launcher.suspension import program
from tests.bench import A100, OTHER_USER, until
from tests.bench.runs import HOLD, detach, history, kill_supervisor, reaches, release, running_container
from tests.bench.torch_jobs import STAND_IN_TORCH, script

DRIVER, WHOLE_HOSTS_ONLY = "580.178.04", "575.51.03"
TRAINS = f"command: echo begun; gpu-alloc 1000; {HOLD}; gpu-alloc 1001; echo ended\n"


@pytest.fixture(autouse=True)
def _one_card(box):
    box.describe(DRIVER, [A100])


def training(box, more="", **options):
    before = len(box.referee().granted)
    run_id = detach(box, box.job(TRAINS + more, "trains.yaml"), **options)
    until(lambda: len(box.referee().granted) > before)
    reaches(box, run_id, "running", options.get("user"))
    return run_id


def running(status):
    return {each["id"]: each for each in status["running"]}


def phase_is(box, run_id, phase, user=None):
    until(lambda: history(box, user).get(run_id).phase == phase, 90)


def ends_unharmed(box, run_id, **options):
    release(box)
    record = box.launch("wait", run_id, "--json", **options).json
    assert (record["state"], record["attempts"], box.referee().refused) == ("succeeded", 1, [])
    assert box.launch("logs", run_id, **options).stdout.endswith("begun\nended\n")


def test_a_suspended_job_frees_its_card_and_goes_on_when_that_is_free_again(box):
    job = training(box, user=OTHER_USER)
    record = box.launch("suspend", job, "--json", user=OTHER_USER).json
    assert (record["state"], record["phase"], box.containers()[0]["State"]) == ("running", "suspended", "paused")
    status = box.launch("status", "--json").json
    assert (status["gpus"][0]["idle"], running(status)[job]["phase"]) == (True, "suspended")
    assert "launch resume" in box.launch("exec", job, "--", "true", user=OTHER_USER).stderr

    other = detach(box, box.job(f"command: gpu-alloc 40000; {HOLD}"), "--no-wait")
    running_container(box, other)
    assert "waits for its own GPU" in box.launch("resume", job, user=OTHER_USER).stderr
    assert "to resume: next in line" in box.launch("status").stdout
    release(box, other)
    phase_is(box, job, "running", OTHER_USER)
    ends_unharmed(box, job, user=OTHER_USER)


def test_a_job_is_not_restored_while_an_outsider_has_its_memory(box):
    job = training(box, "gpus: {memory: 500MiB}")
    box.launch("suspend", job)
    outsider = box.occupy(0, 39_600)
    assert box.launch("resume", job, "--json").json["phase"] == "suspended"
    outsider.release()
    ends_unharmed(box, job)


@pytest.mark.parametrize("user", [None, OTHER_USER], ids=["its owner", "somebody else"])
def test_a_suspended_job_is_cancelled_without_a_restore(box, user):
    job = training(box, "stop_grace: 10m")
    box.launch("suspend", job)
    assert box.launch("cancel", job, "--any-user", user=user).returncode == 0
    reaches(box, job, "cancelled")
    until(lambda: not box.containers() and not list((box.root / "tmp/pyg-launch").glob("*/*")))
    assert box.referee().restored == []


@pytest.mark.parametrize("action", ["suspend", "resume"])
def test_a_supervisor_may_die_in_the_middle_of_the_drivers_work(box, action):
    job = training(box, "gpus: {memory: 2GiB}")
    if action == "resume":
        box.launch("suspend", job)
    command = box.start(action, job)
    state = box.root / "gpus/cuda"
    until(lambda: box.referee().restored if action == "resume" else list(state.glob("[0-9]*")))
    kill_supervisor(box, job)
    assert command.wait(90) == 0, command.stderr.read()
    assert history(box).get(job).phase == {"suspend": "suspended", "resume": "running"}[action]
    box.launch("resume", job)
    ends_unharmed(box, job)


@pytest.mark.parametrize(
    ("host", "more", "said"),
    [
        ({"driver": "535.129.03"}, "", "driver 570 or later"),
        ({"driver": WHOLE_HOSTS_ONLY, "gpus": [A100, A100]}, "", "takes 575.57.08 or later"),
        ({}, "ram: 512MiB", "beyond its `ram`"),
        ({"errors": {"cuCheckpointProcessLock": 801}}, "", "CUDA error 801"),
        ({"errors": {"cuCheckpointProcessCheckpoint": 2}}, "", "CUDA error 2"),
        ({"hidden_pids": True}, "gpus: {memory: 2GiB}", "cannot be told apart"),
    ],
    ids=["old driver", "one of two cards", "ram", "no lock", "no checkpoint", "hidden PIDs"],
)
def test_a_job_that_cannot_be_suspended_runs_on_unharmed(box, host, more, said):
    box.config.write_text("idle_threshold: 500MiB")
    box.describe(**{"driver": DRIVER, "gpus": [A100], **host})
    job = training(box, more)
    result = box.launch("suspend", job)
    assert (result.returncode, said in result.stderr) == (69, True), result.stderr
    ends_unharmed(box, job)


def test_a_failed_restore_is_reported_and_no_success(box):
    job = training(box)
    box.launch("suspend", job)
    box.describe(DRIVER, [A100], errors={"cuCheckpointProcessRestore": 999})
    assert box.launch("resume", job).returncode == 69
    assert reaches(box, job, "failed").diagnosis.cause == "checkpoint_failed"


@pytest.mark.parametrize(("driver", "cards", "gpus"), [("570.86.10", 1, 1), ("570.86.10", 2, 2), ("575.57.08", 2, 1)])
def test_a_job_is_suspended_where_the_driver_can_restore_it(box, driver, cards, gpus):
    box.describe(driver, [A100] * cards)
    job = training(box, f"gpus: {gpus}")
    assert [box.launch(action, job, "--json").json["phase"] for action in ("suspend", "resume")] == [
        "suspended",
        "running",
    ]
    ends_unharmed(box, job)


def test_a_restore_that_hangs_is_given_up(box):
    box.describe(DRIVER, [A100, A100])
    job = training(box)
    box.launch("suspend", job)
    box.describe(WHOLE_HOSTS_ONLY, [A100, A100])
    command = [
        sys.executable,
        "-I",
        program.__file__,
        "1",
        "restore",
        str(history(box).get(job).suspension.process.pid),
    ]
    said = subprocess.check_output(command, env=box.env, text=True, timeout=90)
    assert said == "broken the driver did not restore it within 1 s\n"


def test_a_container_that_somebody_paused_by_hand_keeps_its_card(box):
    job = detach(box, box.job(f"command: {HOLD}"))
    box.docker.pause(running_container(box, job)["Id"])
    assert box.launch("--no-wait", "--", "true").returncode == 75
    assert "somebody has paused" in box.launch("suspend", job).stderr


@pytest.mark.parametrize(("driver", "attempts"), [(DRIVER, 1), (WHOLE_HOSTS_ONLY, 2), ("535.129.03", 2)])
def test_a_preemptible_sweep_takes_the_whole_box_and_gives_way(box, driver, attempts):
    box.describe(driver, [A100, A100])
    sweep = detach(box, box.job(TRAINS + "preemptible: true\nsweep: {n: [1, 2, 3]}"), user=OTHER_USER)
    until(lambda: len(box.referee().granted) == 2)
    assert box.launch("--no-wait", "--gpus", "2", "--", "gpu-alloc", "40000").returncode == 0
    release(box)
    record = box.launch("wait", sweep, "--json", user=OTHER_USER).json
    assert [(run["state"], run["attempts"]) for run in record["runs"][:2]] == [("succeeded", attempts)] * 2
    assert (record["state"], box.referee().refused) == ("succeeded", [])


def test_a_preemptible_job_gives_way_without_its_supervisor_and_runs_again(box):
    job = training(box, "preemptible: true", user=OTHER_USER)
    kill_supervisor(box, job, OTHER_USER)
    assert box.launch("--wait", "1m", "--", "gpu-alloc", "40000").returncode == 0
    release(box)
    record = box.launch("wait", job, "--json", user=OTHER_USER).json
    assert (record["state"], record["attempt_results"][0]["diagnosis"]["cause"]) == ("succeeded", "preempted")


def test_any_launcher_keeps_the_time_limit_of_a_preemptible_job_without_a_supervisor(box):
    job = training(box, "preemptible: true\ntimeout: 15s\nstop_grace: 0", user=OTHER_USER)
    until(lambda: list(box.root.glob(f"tmp/pyg-launch/deadlines/{job}-*")))
    kill_supervisor(box, job, OTHER_USER)
    until(lambda: job not in running(box.launch("status", "--json").json), 120)
    record = box.launch("wait", job, "--json", user=OTHER_USER).json
    assert (record["state"], record["attempts"]) == ("timed_out", 1)
    until(lambda: not list(box.root.glob("tmp/pyg-launch/deadlines/*")))


def test_the_site_suspends_an_idle_job_for_a_waiter_and_tells_its_owner(box):
    box.config.write_text("suspend_idle_after: 2s")
    job = detach(box, box.job("command: gpu-alloc 1000; sleep 600"), user=OTHER_USER)
    until(lambda: (running(box.launch("status", "--json").json).get(job, {}).get("idle_seconds") or 0) > 3, 60)
    assert history(box, OTHER_USER).get(job).phase == "running"
    assert box.launch("--wait", "1m", "--", "gpu-alloc", "40000").returncode == 0
    record = history(box, OTHER_USER).get(job)
    assert (record.phase, f"launch resume {job}" in record.warnings[0]) == ("suspended", True)
    assert box.launch("resume", job, "--json", user=OTHER_USER).json["phase"] == "running"


@pytest.mark.parametrize(
    ("driver", "said"),
    [(DRIVER, "works here"), (WHOLE_HOSTS_ONLY, "only some of"), ("535.129.03", "driver 570 or later")],
)
def test_doctor_says_whether_this_host_can_suspend(box, driver, said):
    box.describe(driver, [A100, A100])
    (check,) = [each for each in box.launch("doctor", "--json").json["checks"] if each["name"] == "suspension"]
    assert said in check["detail"]


@pytest.mark.usefixtures("cpu_image")
@pytest.mark.parametrize(("processes", "code"), [(1, 0), (2, 69)])
def test_the_calls_are_made_in_the_container_and_only_for_one_cuda_process(box, processes, code):
    (box.dir / "train.py").write_text(script("held = take(100); step('go'); take(200)"))
    box.env["LD_LIBRARY_PATH"] = box.env["LD_LIBRARY_PATH"].partition(":")[0]  # The host has no libcuda now.
    command = "python train.py & " * (processes - 1) + "python train.py && wait"
    keys = f"image: pyg-launch-cpu\nmounts: ['{STAND_IN_TORCH}:/stand-in:ro']\nenv: {{PYTHONPATH: /stand-in}}"
    job = detach(box, box.job(f"command: {command}\n{keys}"), user=OTHER_USER)
    until(lambda: box.launch("logs", job, user=OTHER_USER).stdout.count("go") == processes, 60)
    result = box.launch("suspend", job, user=OTHER_USER)
    assert (result.returncode, "NCCL" in result.stderr) == (code, bool(code)), result.stderr
    box.launch("resume", job, user=OTHER_USER)
    release(box)
    assert (box.launch("wait", job, user=OTHER_USER).returncode, len(box.referee().restored)) == (0, not code)
