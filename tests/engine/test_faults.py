"""Killed processes, a restarted engine and a full disk."""

import os
import random
import signal
import subprocess
import time
from contextlib import closing, suppress

from tests.bench import A100, NGC_IMAGE, until
from tests.bench.proxy import DeafToStarts
from tests.bench.runs import (
    HOLD,
    detach,
    kill_supervisor,
    queued,
    reaches,
    read_until,
    recorded,
    release,
    running_container,
)


def test_a_viewer_survives_its_supervisor(box):
    viewer = box.start(box.job(f"command: echo one; {HOLD}; echo two >&2; exit 3"))
    read_until(viewer.stdout, "one")
    kill_supervisor(box, recorded(box)[0].id)
    release(box)
    assert viewer.wait(60) == 3
    assert viewer.stdout.read() in ("", "one\n")  # The engine's log may repeat the last lines, as the warning says.
    assert ("two\n" in viewer.stderr.read(), box.containers()) == (True, [])


def test_records_tell_the_truth_after_their_supervisors_are_killed(box):
    box.describe(gpus=[A100] * 3)
    job = box.job(f"command: {HOLD}; echo late; exit 9")
    ends, goes_on, vanishes = (detach(box, job) for _ in range(3))
    containers = [running_container(box, each)["Id"] for each in (ends, goes_on, vanishes)]
    waits = queued(box, detach(box, job))
    for each in (waits, ends, goes_on, vanishes):
        kill_supervisor(box, each)
    release(box, ends)
    box.docker.wait(containers[0])
    box.docker.remove_container(containers[2], force=True)

    found = {each["id"]: (each["state"], each["exit_code"]) for each in box.launch("history", "--json").json}
    assert found == {
        ends: ("failed", 9),
        goes_on: ("running", None),
        vanishes: ("lost", 125),
        waits: ("running", None),
    }
    assert box.launch("logs", ends).stdout == "late\n"
    assert [each["state"] for each in box.launch("cancel", goes_on, waits, "--json").json] == ["cancelled"] * 2
    assert (box.containers(), list((box.root / "tmp/pyg-launch").glob("*/*"))) == ([], [])


def test_a_supervisor_killed_in_the_middle_of_a_start(box):
    referee = box.root / "gpus/referee"
    referee.unlink()
    os.mkfifo(referee)  # The hook, and so the start, now waits for a reader.
    try:
        viewer = box.start(box.job("command: sleep 1; exit 3"))
        run_id = reaches(box, until(lambda: recorded(box))[0].id, "running").id
        time.sleep(1)
        kill_supervisor(box, run_id)
        time.sleep(2)
    finally:
        with open(referee, "r+b", buffering=0):
            referee.unlink()
            referee.touch()
            viewer.wait(60)
    assert viewer.returncode == 3


def test_any_launcher_enforces_a_deadline_and_clears_a_stale_reservation(box):
    box.describe(gpus=[A100] * 2)
    overdue = detach(box, box.job("command: sleep 600\ntimeout: 5s\nstop_grace: 0\ngpus: {ids: [0]}", "overdue.yaml"))
    labels = running_container(box)["Config"]["Labels"]
    kill_supervisor(box, overdue)
    stale = labels | {
        "pyg-launch.gpus": box.uuids[1],
        "pyg-launch.id": "x",
        "pyg-launch.container": f"stale-{overdue}",
    }
    box.docker.create_container(NGC_IMAGE, "true", labels=stale, name=f"stale-{overdue}")
    assert box.launch(box.job("command: 'true'\ngpus: 2")).returncode == 0
    assert box.launch("wait", overdue).returncode == 124


def test_an_engine_restart(own_box):
    box = own_box
    box.describe(gpus=[A100] * 2)
    plain = detach(box, box.job("command: sleep 600", "plain.yaml"))
    retried = detach(box, box.job("command: test $LAUNCH_ATTEMPT = 2 || sleep 600\nretries: 1", "retried.yaml"))
    running_container(box, plain), running_container(box, retried)
    waiting = queued(box, detach(box, box.job("command: 'true'\ngpus: 2")))
    box.engine.restart()
    records = box.launch("wait", plain, retried, waiting, "--json").json
    assert [(each["state"], each["attempts"]) for each in records] == [
        ("failed", 1),
        ("succeeded", 2),
        ("succeeded", 1),
    ]
    assert (records[0]["diagnosis"]["cause"], box.containers()) == ("engine_restart", [])


def test_a_full_disk(box):
    state = box.root / "home-0/state"
    state.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", state], check=True)
    try:
        # Its record changes while the disk is full, and then it takes whatever space that has freed.
        fill = "cat /dev/zero >> /workspace/output/all"
        result = box.launch(
            box.job(f"command: {fill} || gpu-alloc 1000; sleep 3; {fill} || seq 500000; exit 6"), "--json"
        )
        assert (result.returncode, result.json["state"], box.containers()) == (6, "failed", [])
        assert "the disk was full" in result.json["warnings"][0]
        assert "the disk was full" in result.stderr
        subprocess.run(f"cat /dev/zero > {state}/rest", shell=True, check=False, capture_output=True)
        refused = box.launch(box.dir / "job.yaml")
        assert (refused.returncode, "Free some disk space" in refused.stderr) == (69, True)
    finally:
        subprocess.run(["umount", "--lazy", state], check=True)


def test_random_kills_leak_nothing(box):
    chance = random.Random(1)
    job = box.job("""
        command: gpu-alloc 30000 && sleep 1 && touch /workspace/output/done && exit 3
        gpus: {memory: 30000MiB}
    """)
    detach(box, job, "--set", "name=free")  # On a slow machine, the kills can come before any other is recorded.
    for _ in range(16):
        is_tied = chance.random() < 0.5
        box.start(job, "--set", f"name={'tied' if is_tied else 'free'}", env={"CI": "true" if is_tied else None})
        time.sleep(chance.uniform(0.2, 1.2))
        with suppress(ProcessLookupError, IndexError):
            os.kill(chance.choice(sorted(box.processes())), signal.SIGKILL)

    def settled():
        return not box.processes() and not any(each["supervisor_pid"] for each in box.launch("history", "--json").json)

    until(settled, 200)
    records = recorded(box)
    assert (box.containers(), box.referee().refused) == ([], [])
    assert list((box.root / "tmp/pyg-launch").glob("*/*")) == []
    assert "failed" in {record.state for record in records}
    for record in records:
        finished = os.path.exists(f"{record.output_dir}/done")
        if record.name == "free" or record.state != "cancelled":
            assert (record.state, record.exit_code, finished) == ("failed", 3, True), record


def test_a_job_whose_start_got_no_reply_is_followed_all_the_same(box):
    with closing(DeafToStarts(box.root / "proxy.sock", box.engine.socket)) as proxy:
        viewer = box.start(box.job("command: echo up; sleep 600"), env={"DOCKER_HOST": proxy.url})
        read_until(viewer.stdout, "up")
        viewer.terminate()
        assert (viewer.wait(60), proxy.dropped, box.containers()) == (143, 1, [])
