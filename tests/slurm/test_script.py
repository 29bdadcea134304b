"""The script and the refusals. They need no cluster."""

import json
import shlex
import subprocess
import sys

import pytest

import launcher
from launcher.backends.slurm.nodes import granted
from launcher.host import Gpu
from tests.bench.programs import REPOSITORY


@pytest.fixture
def preview(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("{}")
    for name, path in {"CONFIG": "config.yaml", "STATE_DIR": "state", "DATA_DIR": "data"}.items():
        monkeypatch.setenv(f"LAUNCH_{name}", str(tmp_path / path))

    def preview(job, **options):
        if isinstance(job, dict):
            (tmp_path / "job.yaml").write_text(json.dumps({"command": "python t.py", **job}))
            job = tmp_path / "job.yaml"
        return launcher.dry_run(launcher.load(job), on="slurm", **options)

    return preview


def directives(script):
    return [line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")]


def srun(script):
    comment = "\n".join(line[2:] for line in script.splitlines() if line.startswith("# "))
    return shlex.split(comment.partition("\n")[2].replace("\\\n", ""))


def test_keys_become_directives(preview):
    slurm = {
        "partition": "gpu",
        "account": "lab",
        "qos": "long",
        "constraint": "a100|h100",
        "tasks": "per-gpu",
    }
    job = {
        "nodes": 2,
        "gpus": 4,
        "cpus": 16,
        "ram": "64GiB",
        "timeout": "13h30m",
        "retries": 1,
        "priority": -5,
    }
    script = preview(job | {"slurm": slurm, "sweep": {"x": [1, 2, 3]}, "parallel": 2}).script
    assert " ".join(directives(script)[1:]) == (
        "--nodes=2 --ntasks-per-node=4 --cpus-per-task=4 --gpus-per-node=4 --array=1-3%2 --time=27:00:00 "
        "--partition=gpu --qos=long --constraint=a100|h100 --mem=65536M --account=lab --nice=5 "
        "--dependency=afterok:SETUP_JOB --kill-on-invalid-dep=yes --no-requeue --export=ALL --chdir=/ "
        "--output=/dev/null"
    )


def test_the_set_up_job_holds_no_gpu_and_may_go_elsewhere(preview):
    shown = preview({"slurm": {"partition": "gpu", "constraint": "a100", "setup_partition": "cpu"}})
    assert " ".join(directives(shown.warnings[-1])[1:5]) == "--nodes=1 --ntasks=1 --partition=cpu --no-requeue"


def test_pyxis_gets_a_converted_image_and_secrets_by_name(preview, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    shown = preview({"slurm": {"runtime": "pyxis"}, "secrets": ["TOKEN"], "mounts": [f"{tmp_path}:/in:ro"]})
    flags = dict(word.partition("=")[::2] for word in srun(shown.script) if word.startswith("--"))
    assert flags["--container-image"].startswith(f"{tmp_path}/data/.images/pyg-23.11-py3-")
    assert f"{flags['--container-image']} 'docker://nvcr.io#nvidia/pyg:23.11-py3'" in shown.warnings[-1]
    assert f"{tmp_path}:/in:ro" in flags["--container-mounts"].split(",")
    assert flags["--export"] == "PATH,HOME,TOKEN,NVIDIA_VISIBLE_DEVICES,NVIDIA_DRIVER_CAPABILITIES"
    assert flags["--container-env"] == "TOKEN,NVIDIA_VISIBLE_DEVICES,NVIDIA_DRIVER_CAPABILITIES,CUDA_VISIBLE_DEVICES"
    assert "hunter2" not in repr(shown)


def test_torchrun_meets_at_the_first_node(preview):
    command = preview({"command": ["python", "t.py"], "torchrun": True, "nodes": 3, "gpus": 2}).command
    assert command[:4] == (
        "torchrun",
        "--nnodes=3",
        "--rdzv_backend=c10d",
        "--rdzv_endpoint=FIRST_NODE:FREE_PORT",
    )
    assert command[-2:] == ("--nproc_per_node=2", "t.py")


def test_user_text_adds_neither_a_directive_nor_a_command(preview):
    text = "x\n#SBATCH --hold\r\ntouch pwned\\\n'"
    script = preview({"name": "$(id) 'x", "command": text[:-1], "env": {"A": text}}).script
    assert "--hold" not in directives(script)
    (command,) = [line for line in script.splitlines() if line and not line.startswith("#")]
    assert command.startswith("exec ")
    assert subprocess.run(["sh", "-n"], input=script, text=True).returncode == 0


@pytest.mark.parametrize(
    ("job", "key"),
    [
        ({"gpus": "all"}, "gpus"),
        ({"gpus": {"ids": [0]}}, "gpus.ids"),
        ({"gpus": {"model": "A100"}}, "gpus.model"),
        ({"gpus": {"order": "fastest"}}, "gpus.order"),
        ({"pip": ["ogb"]}, "pip"),
        ({"ports": [6006]}, "ports"),
        ({"image": {"build": str(REPOSITORY / "docker/cpu")}}, "image.build"),
        ({"idle_timeout": "5m"}, "idle_timeout"),
        ({"priority": 1}, "priority"),
        ({"ipc": "private"}, "ipc"),
        ({"ipc": "private", "shm_size": "1G"}, "shm_size"),
        ({"network": "none"}, "network"),
        ({"user": "root"}, "user"),
        ({"torchrun": True, "slurm": {"tasks": "per-gpu"}}, "slurm.tasks"),
        ({"gpus": 0, "slurm": {"tasks": "per-gpu"}}, "slurm.tasks"),
        ({"slurm": {"account": "lab --hold"}}, "slurm.account"),
        ({"mounts": [".:/a,b"]}, "mounts"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(preview, job, key):
    with pytest.raises(launcher.LaunchError, match=f": {key} cannot be honoured") as refusal:
        preview(job)
    assert refusal.value.exit_code == 65


def test_the_back_end_loads_neither_the_docker_sdk_nor_nvml():
    modules = "launcher.api.submit, launcher.backends.slurm.__main__"
    code = f"import sys, {modules}; print({{'docker', 'pynvml'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_no_wait_is_refused(preview):
    with pytest.raises(launcher.LaunchError, match="--no-wait") as refusal:
        preview({}, wait=0)
    assert refusal.value.exit_code == 2


@pytest.mark.parametrize("name", ["distributed-sampling-multinode", "papers100m-multinode"])
def test_the_multi_node_examples_get_a_task_per_gpu(preview, name):
    shown = preview(REPOSITORY / f"jobs/{name}.yaml")
    assert {"--nodes=2", "--ntasks-per-node=2", "--gpus-per-node=2"} <= set(directives(shown.script))
    assert shown.env["WORLD_SIZE"] == "4"


@pytest.mark.parametrize(("visible", "uuids"), [("2,0", ["GPU-c", "GPU-a"]), ("MIG-b", ["MIG-b"]), ("", [])])
def test_only_the_cards_that_slurm_granted_are_judged(visible, uuids):
    gpus = [Gpu(0, "GPU-a", "T4"), Gpu(1, "MIG-b", "A100", mig_instance=0), Gpu(2, "GPU-c", "T4")]
    assert [gpu.uuid for gpu in granted(gpus, visible)] == uuids


@pytest.mark.parametrize(
    "job",
    [
        {"cap_add": "IPC_LOCK"},
        {"tmpfs": "/a"},
        {"ulimits": {"core": 0}},
        {"devices": "/dev/null:/dev/a"},
        {"env_file": ".env"},
    ],
    ids=lambda job: next(iter(job)),
)
def test_keys_from_compose_are_refused_by_name(preview, tmp_path, job):
    (tmp_path / ".env").write_text("LD_PRELOAD=a.so")
    with pytest.raises(launcher.LaunchError, match=f"{next(iter(job))} cannot be honoured on Slurm"):
        preview(job | {"slurm": {"runtime": "pyxis"}})


def test_keys_from_compose_under_pyxis(preview, tmp_path):
    (tmp_path / ".env").write_text("TOKEN=hunter2")
    keys = {"env_file": ".env", "entrypoint": "nsys profile", "devices": "/dev/infiniband"}
    shown = preview(keys | {"slurm": {"runtime": "pyxis"}})
    words = srun(shown.script)
    assert "--no-container-entrypoint" in words
    assert any(word.startswith("--container-env=TOKEN,") for word in words)
    assert (words[-4:], "/dev/infiniband:/dev/infiniband" in shown.script) == (
        ["nsys", "profile", "python", "t.py"],
        True,
    )
    assert "hunter2" not in repr(shown)
