"""What jobs have to do with each other: output folders, prepared data, `--after`, and what `clean` keeps."""

import os
import pty
import signal

import pytest

from tests.bench import until
from tests.bench.runs import HOLD, detach, history, read_until, recorded, release


def test_of_jobs_submitted_at_once_with_one_output_folder_only_one_is_accepted(box):
    job = box.job(f"gpus: 0\ncommand: {HOLD}; echo $LAUNCH_JOB_ID >> /workspace/output/ids")
    launches = [box.start(job, "--output", box.root / "out", "--detach") for _ in range(3)]
    assert sorted(each.wait(90) for each in launches) == [0, 2, 2]
    (first,) = recorded(box)
    second = detach(box, job, "--output", box.root / "out", "--after", first.id)
    release(box)
    box.launch("wait", second)
    assert (box.root / "out/ids").read_text().split() == [first.id, second]


def test_a_job_is_resumed_only_once_at_a_time(box):
    first = detach(box, box.job(f"gpus: 0\ncommand: {HOLD}"))
    box.launch("cancel", first)
    detach(box, "rerun", first, "--resume")
    assert box.launch("rerun", first, "--resume", "--detach", "--json").json["error"]["kind"] == "output_in_use"


def test_each_job_gets_what_its_own_recipe_makes(box):
    def project(name, value):
        box.job(f"mkdir /workspace/data/splits; echo {value} > /workspace/data/splits/f", f"{name}/prep.sh")
        keys = "gpus: 0\nprepare: {command: sh prep.sh, creates: splits}\ndata_at: /x\n"
        return box.job(f"{keys}command: cat /workspace/data/splits/f /x/splits/f", f"{name}/job.yaml")

    assert box.launch(project("other", "a")).stdout == "a\na\n"
    command = f"command={HOLD}; cat /workspace/data/splits/f"
    sweep = detach(box, project(".", "b"), "--set", command, "--set", "sweep.n=[1,2]", "--set", "parallel=1")
    until(lambda: history(box).get(f"{sweep}-1").state == "running", 60)
    assert box.launch(project(".", "c")).stdout == "c\nc\n"
    release(box)
    assert [box.launch("logs", "-f", f"{sweep}-{number}").stdout for number in (1, 2)] == ["b\n", "b\n"]
    shared = box.launch(project("third", "b"))
    assert (shared.stdout, "preparing the data" in shared.stderr) == ("b\nb\n", False)


def test_a_rerun_waits_again_and_gets_the_output_of_the_earlier_jobs_rerun(box):
    make = f"gpus: 0\ncommand: echo half > /workspace/output/f; {HOLD}; echo $LAUNCH_JOB_ID > /workspace/output/f"
    parent = detach(box, box.job(make, "make.yaml"))
    child = detach(box, box.job("gpus: 0\ncommand: cat /workspace/input/make/f"), "--after", parent)
    box.launch("cancel", child)
    again = detach(box, "rerun", child)
    until(lambda: history(box).get(again).waiting_for == f"job {parent}")
    box.launch("cancel", parent)
    assert box.launch("wait", again).returncode == 125
    second_parent = detach(box, "rerun", parent)
    last = detach(box, "rerun", again)
    release(box)
    assert box.launch("logs", "-f", last).stdout == f"{second_parent}\n"


def test_after_a_sweep_that_a_rerun_completed(box):
    job = box.job("""
        gpus: 0
        command: echo $LAUNCH_JOB_ID > /workspace/output/f; [ ${{ n }} = 1 ] || [ -e mended ]
        sweep: {n: [1, 2]}
    """)
    sweep = box.launch(job, "--json").json["id"]
    box.job("", "mended")
    again = box.launch("rerun", sweep, "--failed", "--json").json["id"]
    for name in (sweep, "job"):
        read = box.launch("--gpus=0", "--after", name, "--", "cat /workspace/input/job/*/f")
        assert read.stdout.split() == [f"{sweep}-1", f"{again}-2"], read.stderr


def test_clean_keeps_a_job_that_is_resumed_while_it_asks(box):
    old = box.launch(box.job("gpus: 0\ncommand: touch /workspace/output/checkpoint"), "--json").json
    keyboard, terminal = pty.openpty()
    clean = box.start("clean", "--older-than=0", stdin=terminal)
    read_until(clean.stdout, old["id"])
    detach(box, "rerun", old["id"], "--resume", "--set", f"command={HOLD}")
    os.write(keyboard, b"y\n")
    said = clean.communicate(timeout=60)[1]
    os.close(keyboard), os.close(terminal)
    assert "kept 1 of the listed jobs" in said
    assert sorted(os.listdir(old["output_dir"])) == ["checkpoint", "run.json"]


@pytest.mark.parametrize("killed", ["command", "supervisor"])
def test_clean_removes_the_folder_of_a_launch_only_once_all_of_it_is_killed(box, killed):
    runs = box.root / "home-0/state/runs"
    stop = "import launcher.runs.store as store, time; store.History.save = lambda *_: time.sleep(600)"
    before_its_record = box.job(stop, "../site/sitecustomize.py").parent
    launch = box.start(box.job("command: 'true'"), env={"PYTHONPATH": f"{before_its_record}:{box.env['PYTHONPATH']}"})
    until(lambda: list(runs.glob("*/output")), 60)
    (supervisor,) = set(box.processes()) - {launch.pid}
    if killed == "command":
        launch.kill(), launch.wait()
    box.launch("clean", "--older-than=0", "--yes")
    assert len(os.listdir(runs)) == 1
    os.kill(supervisor, signal.SIGKILL)
    launch.wait(60)
    until(lambda: supervisor not in box.processes())
    box.launch("clean", "--yes")
    assert os.listdir(runs) == []
