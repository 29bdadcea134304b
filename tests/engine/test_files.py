"""Logs and folders: what is kept, what is freed, and whose files change."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.bench import A100, NGC_IMAGE, OTHER_USER, card, until
from tests.bench.proxy import Proxy
from tests.bench.runs import HOLD, detach, history, queued, read_until, recorded, release, running_container


def test_output_after_a_broken_stream_still_arrives_with_a_warning(box):
    with closing(Proxy(box.root / "proxy.sock", box.engine.socket)) as proxy:
        viewer = box.start(box.job(f"command: echo one; {HOLD}; echo two"), env={"DOCKER_HOST": proxy.url})
        read_until(viewer.stdout, "one")
        proxy.cut()
        release(box)
        stdout, stderr = viewer.stdout.read(), viewer.stderr.read()
    assert (viewer.wait(), stdout in ("two\n", "one\ntwo\n")) == (0, True)
    assert "the connection to the engine broke" in stderr


def test_a_run_whose_folder_is_deleted_keeps_its_log_and_its_one_supervisor(box):
    job = detach(box, box.job(f"command: echo one; {HOLD}; echo two"))
    until(lambda: box.launch("logs", job).stdout)
    pid = history(box).get(job).supervisor_pid
    shutil.rmtree(box.root / f"home-0/state/runs/{job}")
    assert box.launch("show", job, "--json").json["supervisor_pid"] == pid
    release(box)
    record = box.launch("wait", job, "--json").json
    assert (record["state"], "folder was deleted" in record["warnings"][0]) == ("succeeded", True)
    assert box.launch("logs", job).stdout == "one\ntwo\n"


def test_a_log_limit_keeps_the_start_and_the_end(box):
    (box.root / "config.d").mkdir()
    (box.root / "config.d/logs.yaml").write_text("log_limit: 1MiB")
    job = detach(box, box.job("command: echo first; seq 2000000; echo last\ngpus: 0"))
    record = box.launch("wait", job, "--json").json
    shown = box.launch("logs", job)
    assert (shown.stdout[:6], shown.stdout[-5:], "of the log are missing here" in shown.stderr) == (
        "first\n",
        "last\n",
        True,
    )
    assert "log_limit" in record["warnings"][0]
    assert sum(file.stat().st_size for file in box.root.glob(f"home-0/state/runs/{job}/log*")) <= 2**20


def test_the_json_of_a_long_history_is_streamed(box):
    sweep = box.launch(box.job("command: 'true'\ngpus: 0\nsweep: {n: [1, 2]}"), "--json").json
    printed = box.launch("history", "--json").stdout
    assert printed == json.dumps([sweep], indent=2) + "\n"

    def peak_kib():
        code = "import os, sys; print(os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss)"
        line = f'{sys.executable} -c "$0" {sys.executable} -m launcher history --json | tail -1'
        return int(box.run(["sh", "-c", line, code]).stdout)

    small = peak_kib()
    with closing(sqlite3.connect(history(box).file)) as database, database:
        copy = "INSERT INTO runs SELECT ?, ?, name, 0, submitted, lineage, NULL, record FROM runs WHERE id = ?"
        database.executemany(
            copy, [(f"x{n}", (n % 2 and sweep["id"]) or None, f"{sweep['id']}-1") for n in range(6000)]
        )
    assert peak_kib() < 1.2 * small


def test_clean_frees_a_full_disk(box):
    state = box.root / "home-0/state"
    state.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", state], check=True)
    try:
        for size in (1_000_000, 0, 0):
            assert box.launch(box.job(f"command: head -c {size} /dev/zero > /workspace/output/f")).returncode == 0
        subprocess.run(f"cat /dev/zero > {state}/rest", shell=True, check=False, capture_output=True)
        cleaned = box.launch("clean", "--older-than", "0", "--yes")
        assert (cleaned.returncode, list((state / "runs").iterdir()), recorded(box)) == (0, [], []), cleaned.stderr
    finally:
        subprocess.run(["umount", "--lazy", state], check=True)


def test_clean_spares_an_old_output_that_is_mounted_or_about_to_be(box):
    box.describe(gpus=[A100])
    old = [box.launch(box.job("command: touch /workspace/output/model"), "--json").json for _ in range(4)]
    job = box.job(f"command: {HOLD}")
    running_container(box, detach(box, job, "--set", f"mounts={old[0]['output_dir']}:/in"))
    queued(box, detach(box, job, "--set", f"mounts={old[1]['output_dir']}/model:/in"))
    by_hand = {"Binds": [f"{old[2]['output_dir']}:/in"], "NetworkMode": "none"}
    box.docker.start(box.docker.create_container(NGC_IMAGE, ["sleep", "600"], host_config=by_hand))
    removed = box.launch("clean", "--older-than", "0", "--yes", "--json").json["runs"]
    assert [each["id"] for each in removed] == [old[3]["id"]]


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_only_an_output_folder_that_we_made_is_opened_to_another_uid(box, flags):
    job = box.job("command: 'true'\nuser: 1234:1234")
    (box.dir / "mine").mkdir(mode=0o750)
    assert "may not be able to write" in box.launch(job, "--output", "mine", *flags).stderr
    box.launch(job, "--output", "new", *flags)
    assert [(box.dir / name).stat().st_mode & 0o777 for name in ("mine", "new")] == [0o750, 0o777]


def test_a_root_job_is_not_given_what_other_root_processes_wrote_beside_it(box):
    box.dir.chmod(0o1777)
    job = detach(box, box.job(f"command: touch ours; {HOLD}\nuser: root\ngpus: 0"), user=OTHER_USER)
    until((box.dir / "ours").exists, 60)
    (box.dir / "theirs").touch()
    release(box)
    assert box.launch("wait", job, "--json", user=OTHER_USER).json["warnings"] == []
    assert [path.stat().st_uid for path in (box.dir / "ours", box.dir / "theirs", box.dir)] == [OTHER_USER, 0, 0]


def test_where_a_setgid_folder_hides_who_wrote_a_file_it_stays_roots_with_a_warning(box):
    box.dir.chmod(0o2777)
    record = box.launch(box.job("command: touch ours\nuser: root"), "--json", user=OTHER_USER).json
    assert ((box.dir / "ours").stat().st_uid, "may still be root's" in record["warnings"][0]) == (0, True)


@pytest.mark.alone
def test_a_card_that_is_lost_under_a_job(box):
    box.describe(gpus=[A100])
    job = box.job(f"command: {HOLD}")
    running_container(box, running := detach(box, job))
    queued(box, detach(box, job))
    box.describe(gpus=[card(lost=True)])
    screen = box.launch("status").stdout
    assert f"({running}) has lost a GPU: GPU 0 has fallen off the bus" in screen
    assert [text for text in ("Without a GPU", "not started through launch") if text in screen] == []
    assert "fallen off the bus" in until(lambda: history(box).get(running).warnings)[0]
