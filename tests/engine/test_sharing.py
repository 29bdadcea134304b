"""Several jobs and users on one host."""

import os
import shutil
import signal
import subprocess

import pytest

from launcher.scheduling.queue_dir import QueueDir
from launcher.scheduling.shared_folder import EngineAccess
from tests.bench import A100, OTHER_USER, until
from tests.bench.runs import HOLD, detach, history, queued, reaches, release, running_container


@pytest.mark.parametrize("common_lock", [True, False], ids=["one lock", "no lock in common"])
def test_32_launches_at_once_by_two_users(box, common_lock):
    job = box.job("command: sleep 0.5; gpu-alloc 30000 && sleep 0.3\ngpus: {memory: 30000MiB}")
    viewers = [
        box.start(
            job,
            user=[None, OTHER_USER][n % 2],
            env={} if common_lock else {"LAUNCH_HOST_DIR": box.root / f"tmp/{n}"},
        )
        for n in range(32)
    ]
    outcomes = [(viewer.communicate(timeout=280)[1], viewer.returncode) for viewer in viewers]
    assert [said for said, code in outcomes if code or "warning" in said] == []
    referee = box.referee()
    assert (len(referee.granted), referee.refused, box.containers()) == (32, [], [])


def one_card(box, **host):
    box.describe(gpus=[A100], **host)


def share(box, mib, command=HOLD, name="job", more=""):
    return box.job(f"command: {command}\ngpus: {{memory: {mib}MiB}}\n{more}", f"{name}.yaml")


@pytest.mark.parametrize(("hidden", "available", "peak"), [(False, 20_336, 15_000), (True, 5336, None)])
def test_memory_counts_once_where_it_can_be_traced(box, hidden, available, peak):
    one_card(box, hidden_pids=hidden)
    run_id = detach(box, share(box, 20_000, f"gpu-alloc 15000; {HOLD}; sleep 1"))
    until(lambda: box.referee().granted)
    assert box.launch("status", "--json").json["gpus"][0]["available_mib"] == available
    release(box)
    record = box.launch("wait", run_id, "--json").json
    assert (record["peak_gpu_memory_mib"], record["warnings"]) == (peak, [])


def test_the_queue_is_fair_and_status_explains_it(box):
    box.describe(gpus=[A100, A100])
    job = box.job(f"command: {HOLD}")
    first, second = detach(box, job), detach(box, job)
    running_container(box, first), running_container(box, second)
    old, urgent = detach(box, job), detach(box, job, "--set", "priority=5", "--set", "name=a[red]x")
    theirs = detach(box, job, user=OTHER_USER)
    for each in (old, urgent, theirs):
        queued(box, each)
    line = box.launch("status", "--json", user=OTHER_USER).json["queued"]
    assert [each["id"] for each in line] == [theirs, urgent, old]
    screen = box.launch("status").stdout
    assert all(text in screen for text in (first, "a[red]x", "next in line", f"behind job ({OTHER_USER})", "▒"))

    release(box, first)
    reaches(box, theirs, "running", OTHER_USER)
    release(box, theirs)
    reaches(box, urgent, "running")
    assert history(box).get(old).state == "queued"
    release(box)
    assert box.launch("wait", first, second, old, urgent).returncode == 0


def test_a_waiter_starts_when_an_outside_process_leaves(box):
    one_card(box)
    outsider = box.occupy(0, 2000)
    run_id = detach(box, box.job("command: 'true'"))
    queued(box, run_id)
    assert box.launch("status", "--json").json["gpus"][0]["outside"][0]["pid"] == outsider.pid
    outsider.release()
    reaches(box, run_id, "succeeded")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_watcher_at_the_head_holds_nobody_up(box, number):
    one_card(box)
    job = box.job(f"command: {HOLD}")
    running_container(box, detach(box, job))
    head = queued(box, detach(box, job))
    behind = queued(box, detach(box, job))
    os.kill(history(box).get(head).supervisor_pid, number)
    release(box)
    until(lambda: history(box).get(behind).state == "succeeded", 40)


def test_ram_is_reserved_and_kept_for_the_head_of_the_queue(own_box):
    box, fifth = own_box, own_box.docker.info()["MemTotal"] // 5 // 2**20
    job = box.job(f"command: {HOLD}\nram: {3 * fifth}MiB")
    running_container(box, detach(box, job))
    queued(box, detach(box, job))
    small = box.launch(job, "--set", "gpus=0", "--set", f"ram={fifth}MiB", "--no-wait")
    assert (small.returncode, "kept for job" in small.stderr) == (75, True)


def test_a_job_that_outgrows_its_share(box):
    job = share(box, 1000, "gpu-alloc 5000; sleep 2")
    warned = box.launch(job)
    assert (warned.returncode, "outgrown its share of 1000 MiB" in warned.stderr) == (0, True)
    box.config.write_text("stop_overgrown: true")
    stopped = box.launch(share(box, 1000, "gpu-alloc 5000; sleep 600"), "--json").json
    assert (stopped["state"], stopped["diagnosis"]["cause"]) == ("failed", "over_share")


def test_site_settings(box):
    box.config.write_text(f"exclude_gpus: [0, 1]\ngpus_per_user: 1\nmounts: [{box.root}/tmp:/scratch]")
    job = box.job(f"command: test -d /scratch && {HOLD}")
    assert running_container(box, detach(box, job))["HostConfig"]["DeviceRequests"][0]["DeviceIDs"] == [box.uuids[2]]
    assert "site's limit of 1 GPU" in box.launch(job, "--no-wait").stderr
    assert running_container(box, detach(box, job, user=OTHER_USER))


def test_a_card_that_is_excluded_is_kept_from_a_job_that_waits_already(box):
    box.describe(gpus=[A100] * 2)
    job = box.job(f"command: {HOLD}")
    first = detach(box, job, "--set", "gpus.ids=0")
    second = detach(box, job, "--set", "gpus.ids=1")
    running_container(box, first), running_container(box, second)
    waiting = queued(box, detach(box, job))
    box.config.write_text("exclude_gpus: [0]")
    box.launch("cancel", first)
    assert "site's settings" in box.launch("status", "--json").json["gpus"][0]["fault"]
    box.launch("cancel", second)
    assert reaches(box, waiting, "running").gpus[0].index == 1


def test_an_older_sweep_does_not_starve_a_job_that_needs_every_card(box):
    box.describe(gpus=[A100] * 2)
    sweep = detach(box, box.job(f"command: {HOLD}\nsweep: {{seed: [1, 2, 3, 4]}}", "sweep.yaml"))
    running_container(box, f"{sweep}-2")
    large = queued(box, detach(box, box.job(f"command: {HOLD}\ngpus: 2"), user=OTHER_USER))
    queue_dir = QueueDir(box.env["LAUNCH_HOST_DIR"], EngineAccess(str(box.engine.socket)))
    until(lambda: [ticket.id for ticket in queue_dir.tickets() if ticket.next_in_line_since] == [large])
    release(box, f"{sweep}-1"), release(box, f"{sweep}-2")
    reaches(box, large, "running", OTHER_USER)
    assert history(box).get(f"{sweep}-3").state == "queued"


def test_a_waiter_returns_to_a_queue_that_was_cleaned_away(box):
    one_card(box)
    job = box.job(f"command: {HOLD}")
    running_container(box, first := detach(box, job))
    waiting = queued(box, detach(box, job))
    (box.root / "tmp/pyg-launch").rename(box.root / "tmp/old")
    shutil.rmtree(box.root / "tmp/old")
    until((box.root / "tmp/pyg-launch/bells" / waiting).exists, 30)
    queued(box, waiting)
    release(box, first)
    reaches(box, waiting, "running")


def test_code_that_is_moved_during_the_wait_is_not_run_as_an_empty_folder(box):
    one_card(box)
    outsider = box.occupy(0, 2000)
    waiting = queued(box, detach(box, box.job("command: 'true'", "old/job.yaml")))
    (box.dir / "old").rename(box.dir / "new")
    outsider.release()
    assert "was moved or removed" in reaches(box, waiting, "failed").error.message
    assert (not (box.dir / "old").exists(), box.referee().starts) == (True, [])


def test_cancel_all_takes_only_the_callers_jobs(box):
    one_card(box)
    job = box.job(f"command: {HOLD}")
    running_container(box, running := detach(box, job))
    waiting, theirs = queued(box, detach(box, job)), detach(box, job, user=OTHER_USER)
    ended = [(each["id"], each["state"]) for each in box.launch("cancel", "--all", "--json").json]
    assert ended == [(waiting, "cancelled"), (running, "cancelled")]
    reaches(box, theirs, "running", OTHER_USER)
    assert box.launch("cancel", "--all", "--json").json == []


def test_another_users_cancel_leaves_a_checkpoint_its_whole_grace(box):
    job = box.job("""
        command: [sh, -c, "trap 'echo saving; sleep 12; exit 0' TERM; echo up; while :; do sleep 0.1; done"]
        stop_grace: 1m
    """)
    run_id = detach(box, job)
    until(lambda: box.launch("logs", run_id).stdout)
    assert box.launch("cancel", run_id, "--any-user", user=OTHER_USER).returncode == 0
    assert box.launch("logs", run_id).stdout == "up\nsaving\n"


def test_records_are_true_when_another_user_cancels_behind_the_supervisors_back(box):
    job = box.job(f"command: [sh, -c, \"trap 'exit 0' TERM; echo up; {HOLD}\"]\nsweep: {{seed: [1, 2]}}")
    sweep = detach(box, job)
    early = running_container(box, f"{sweep}-1")["Id"]
    running_container(box, f"{sweep}-2")
    until(lambda: box.launch("logs", f"{sweep}-2").stdout)
    os.kill(history(box).get(sweep).supervisor_pid, signal.SIGKILL)
    release(box, f"{sweep}-1")
    box.docker.wait(early)
    assert box.launch("cancel", sweep, "--any-user", user=OTHER_USER).returncode == 0
    record = box.launch("wait", sweep, "--json").json
    assert [run["state"] for run in record["runs"]] == ["succeeded", "cancelled"]
    assert f"cancelled by {OTHER_USER}" in record["warnings"]


def test_a_data_folder_with_a_default_acl_is_writable_for_the_whole_group(box):
    data = box.root / "datasets"
    data.mkdir()
    os.chown(data, 0, box.engine.socket.stat().st_gid)
    data.chmod(0o2775)
    box.config.write_text(f"data_dir: {data}")
    shared = {"LAUNCH_DATA_DIR": None}
    assert f"setfacl -R -m g::rwX -m d:g::rwX {data}" in box.launch("doctor", env=shared).stdout
    subprocess.run(["setfacl", "-R", "-m", "g::rwX", "-m", "d:g::rwX", data], check=True)
    assert "setfacl" not in box.launch("doctor", env=shared).stdout
    job = box.job("""
        command: touch /workspace/data/Set/$USER
        prepare: {command: cd /workspace/data; mkdir Set; touch Set/f, creates: Set}
    """)
    assert [box.launch(job, env=shared, user=user).returncode for user in (None, OTHER_USER)] == [0, 0]


def test_cancelling_another_users_job_takes_a_flag(box):
    one_card(box)
    job = box.job(f"command: {HOLD}")
    running_container(box, running := detach(box, job))
    waiting = queued(box, detach(box, job))
    refused = box.launch("cancel", running, user=OTHER_USER)
    assert (refused.returncode, "--any-user" in refused.stderr) == (2, True)
    assert box.launch("cancel", waiting, running[:6], "--any-user", user=OTHER_USER).returncode == 0
    for record in box.launch("wait", waiting, running, "--json").json:
        assert (record["state"], record["warnings"]) == ("cancelled", [f"cancelled by {OTHER_USER}"])


def test_an_unusable_shared_folder_costs_only_the_queue(box):
    one_card(box)
    (box.root / "tmp/pyg-launch").mkdir(mode=0o700)
    job = box.job(f"command: {HOLD}")
    running_container(box, detach(box, job))
    theirs = detach(box, job, user=OTHER_USER)
    until(lambda: history(box, OTHER_USER).get(theirs).waiting_for)
    release(box)
    assert "no place in the queue" in reaches(box, theirs, "succeeded", OTHER_USER).warnings[0]
