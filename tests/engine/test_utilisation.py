"""Compute and idleness, as users see them."""

import pytest

from tests.bench import A100, OTHER_USER, until
from tests.bench.runs import detach


def test_a_light_job_is_recorded_charted_and_told_what_would_help(box):
    result = box.launch(box.job("command: gpu-alloc 2048 && gpu-work light 5.5"), "--json")
    assert 10 <= result.json["gpu_busy_percent"] <= 14
    assert "its GPU was mostly idle" in result.stderr
    shown = box.launch("show", "job").stdout
    assert "█  up to 2 GiB\nGPU busy    " in shown
    assert "▂▂" in shown


def test_a_share_goes_to_the_least_busy_card_and_status_shows_why(box):
    box.describe(gpus=[A100] * 2)
    box.occupy(0, 1000).work("heavy")
    box.occupy(1, 20_000).work("light")
    assert [gpu["busy_percent"] for gpu in box.launch("status", "--json").json["gpus"]] == [98, 14]
    assert "available, 98% busy" in box.launch("status").stdout
    assert box.launch(box.job("command: 'true'\ngpus: {memory: 4GiB}"), "--json").json["gpus"][0]["index"] == 1


def test_a_sweeps_busy_runs_take_turns_and_what_they_showed_is_passed_on(box):
    box.describe(gpus=[A100])
    job = box.job("command: gpu-alloc 1000 && gpu-work heavy 4\ngpus: {memory: 4GiB}\nsweep: {seed: [0, 1]}")
    first, second = box.launch(job, "--json").json["runs"]
    assert second["started_at"] > first["finished_at"]
    assert (
        f"busy-percent={max(first['gpu_busy_percent'], second['gpu_busy_percent'])}"
        in box.launch(job, "--dry-run").stdout
    )


def test_every_user_sees_for_how_long_a_job_has_been_idle(box):
    idle = detach(box, box.job("command: gpu-alloc 1000; sleep 99"))
    busy = detach(box, box.job("command: gpu-alloc 1000; gpu-work light 99", "busy.yaml"))

    def idle_seconds():
        running = box.launch("status", "--json", user=OTHER_USER).json["running"]
        return {job["id"]: job["idle_seconds"] for job in running}

    until(lambda: (idle_seconds().get(idle) or 0) >= 5, 90)
    until(lambda: idle_seconds().get(busy) is not None)
    assert idle_seconds()[busy] == 0
    assert box.launch("status").stdout.count("idle for") == 1
    box.launch("cancel", "--all")
    assert (box.launch("show", idle, "--json").json["state"], [*(box.root / "tmp/pyg-launch/activity").iterdir()]) == (
        "cancelled",
        [],
    )


@pytest.mark.parametrize("gpus", [0, 1])
def test_idle_timeout_stops_a_job_that_hangs(box, gpus):
    result = box.launch(box.job(f"command: sleep 99\ngpus: {gpus}\nidle_timeout: 1s"), "--json")
    assert (result.returncode, result.json["state"], result.json["diagnosis"]["cause"]) == (124, "timed_out", "stalled")


@pytest.mark.parametrize(
    "command", ["for i in $(seq 50); do echo; sleep 0.1; done", "timeout 5 md5sum /dev/zero || true"]
)
def test_output_or_cpu_time_keeps_a_job_from_being_idle(box, command):
    assert box.launch(box.job(f"command: {command}\nidle_timeout: 2s")).returncode == 0
