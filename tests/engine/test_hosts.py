"""Odd hosts, with the 23.11 image."""

import socket
import sys

import pytest

from tests.bench import A100, A6000, BASH_IMAGE, K80, OTHER_USER, RTX3090, RTX5090, T4, card, until
from tests.bench.runs import HOLD, detach

JOB = f"command: echo $CUDA_VISIBLE_DEVICES\ncpu_fallback: {BASH_IMAGE}\n"


@pytest.mark.parametrize(
    ("host", "said"),
    [
        ({"driver": "470.42.01", "gpus": [T4]}, "470.57"),
        ({"driver": "470.82.01", "gpus": [RTX3090]}, "data-centre"),
        ({"driver": "520.61.05"}, "R520"),
        ({"driver": "470.82.01", "gpus": [K80]}, "3.7"),
        ({"driver": "570.86.10", "gpus": [RTX5090]}, "25.03"),
        ({"init_error": 18}, "reboot"),
        ({"gpus": [card(compute_mode=2)]}, "prohibited"),
    ],
)
def test_a_host_that_cannot_run_it_is_refused_and_never_falls_back(box, host, said):
    box.describe(**host)
    result = box.launch(box.job(JOB))
    assert (result.returncode, result.stdout) == (78, "")
    assert said.lower() in result.stderr.lower()
    assert box.launch("check").returncode == 78


def test_the_verdict_comes_before_the_pull(box):
    box.describe(driver="520.61.05")
    result = box.launch(box.job("command: x\nimage: 25.09"))
    assert (result.returncode, "pulling" in result.stderr) == (78, False)


@pytest.mark.parametrize(
    ("host", "gpus", "indices", "said"),
    [
        ({"driver": "470.82.01"}, "1", [0], "GPU 0"),
        ({"driver": "470.82.01", "gpus": [K80, T4]}, "all", [1], "GPU 0 (Tesla K80) is left out"),
        ({"gpus": [card(lost=True), A100]}, "1", [1], "fallen off the bus"),
        ({"gpus": [card(unified_memory=True)]}, "1", [0], "GPU 0"),
        (
            {"gpus": [RTX3090, A6000, A6000, RTX3090]},
            "{count: all, order: fastest}",
            [1, 2, 0, 3],
            "cuda:0 = GPU 1",
        ),
        ({"gpus": [RTX3090, A6000]}, "{model: '3090'}", [0], "3090"),
        ({"nvlink": [(1, 3)]}, "2", [1, 3], "cuda:1 = GPU 3"),
    ],
)
def test_the_job_gets_the_cards_that_work(box, host, gpus, indices, said):
    box.describe(**host)
    result = box.launch(box.job(f"{JOB}gpus: {gpus}"))
    assert result.stdout.strip().split(",") == [box.uuids[index] for index in indices]
    assert said in result.stderr


def test_mig_instances_are_handed_out(box):
    box.describe(gpus=[card(mig=(9856, 19968))])
    detach(box, box.job(f"command: {HOLD}\ngpus: {{memory: 15G}}", "big.yaml"))
    assert box.launch(box.job(JOB)).stdout.strip() == box.mig_uuids[0][0]


def test_the_callers_mask_narrows_the_pool(box):
    box.occupy(2, 100)
    assert box.launch(box.job(JOB), env={"CUDA_VISIBLE_DEVICES": "2,3"}).stdout.strip() == box.uuids[3]


def test_cpu_fallback_is_announced_recorded_and_can_be_forbidden(box):
    box.no_driver()
    result = box.launch(box.job(JOB), "--json")
    assert (result.json["image"], result.json["cpu_fallback"], result.json["gpus"]) == (BASH_IMAGE, True, [])
    assert "runs on the CPU" in result.stderr
    assert box.launch(box.job(JOB), "--require-gpu").returncode == 78
    assert box.launch(box.job("command: x")).returncode == 78


def test_busy_cards_are_75_and_say_who_has_them(box):
    box.describe(gpus=[A100, A100])
    outsider = box.occupy(0, 30_000)
    holder = detach(box, box.job(f"command: {HOLD}\ngpus: {{memory: 30G}}", "holder.yaml"))
    for flags in (["--no-wait"], ["--no-wait", "--detach"], ["--wait", "1s"]):
        result = box.launch(box.job(JOB), *flags, "--json")
        assert (result.returncode, result.json["error"]["kind"]) == (75, "busy")
        assert f"sleep (pid {outsider.pid}, root, 29.3 GiB)" in result.stderr
        assert f"holder ({holder}, root, 30 GiB)" in result.stderr


@pytest.mark.parametrize("keys", ["gpus: 5", "gpus: {memory: 41G}", "ram: 100T", "cpus: 4000"])
def test_what_can_never_fit_is_78(box, keys):
    assert box.launch(box.job(JOB + keys)).returncode == 78


def statuses(result):
    return {check["name"]: check["status"] for check in result.json["checks"]}


@pytest.mark.usefixtures("cpu_image")
def test_doctor_on_a_sound_host_and_a_probe_that_fails(box):
    sound = box.launch("doctor", "--json")
    assert (sound.returncode, statuses(sound)["toolkit"], statuses(sound)["GPU 3"]) == (0, "ok", "ok")
    probed = box.launch("doctor", "pyg-launch-cpu", "--probe", "--json")
    assert (probed.returncode, statuses(probed)["probe"]) == (78, "failed")
    assert "CUDA" in box.launch("logs", "probe").stderr


def test_doctor_knows_the_sites_settings(box):
    box.config.write_text("exclude_gpus: [0, 1, 2, 3, 7]\nmounts: [/no/such:/x]")
    result = box.launch("doctor")
    assert result.returncode == 78
    for said in (str(box.config), "/no/such, which does not exist", "names 7", "kept out of the pool"):
        assert said in result.stdout


def test_doctor_where_everything_is_broken(box):
    box.describe(init_error=9)
    box.config.write_text("nonsense: 1")
    result = box.launch("doctor", "--probe", "--json", user=OTHER_USER, docker_group=False)
    failed = {check["name"]: check["hint"] for check in result.json["checks"] if check["status"] == "failed"}
    assert (result.returncode, list(failed)) == (78, ["settings", "engine", "driver"])
    assert "usermod" in failed["engine"]


@pytest.mark.parametrize("own_engine", [{"hook": False}], indirect=True)
def test_a_missing_toolkit(own_box):
    result = own_box.launch(own_box.job(JOB), "--json")
    assert (result.returncode, result.json["diagnosis"]["cause"]) == (69, "toolkit_missing")
    assert own_box.containers() == []
    examined = own_box.launch("doctor", "--json")
    assert (examined.returncode, statuses(examined)["toolkit"]) == (69, "failed")


def test_an_engine_on_another_machine_is_refused(box):
    """Another machine is one that has another name, and is not reached through localhost."""
    with socket.create_server(("127.0.0.2", 0)) as probe:
        port = probe.getsockname()[1]
    box.spawn(["socat", f"TCP-LISTEN:{port},bind=127.0.0.2,reuseaddr,fork", f"UNIX-CONNECT:{box.engine.socket}"])
    env, job = {"DOCKER_HOST": f"tcp://127.0.0.2:{port}"}, box.job(JOB)
    until(lambda: box.launch(job, env=env).stdout.strip() == box.uuids[0])
    renamed = ["unshare", "--uts", "sh", "-c", 'hostname laptop && exec "$@"', "-"]
    result = box.run([*renamed, sys.executable, "-m", "launcher", job, "--json"], env=env)
    assert (result.returncode, result.json["error"]["kind"]) == (69, "remote_engine")
