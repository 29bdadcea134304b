"""What the Slurm back end hands to Slurm's commands, pyxis, enroot and Apptainer. Scripts stand in for them."""

import os
import re
from pathlib import Path

import pytest

import launcher
from launcher.backends.slurm import cluster, images
from launcher.backends.slurm.images import ImageFile
from launcher.backends.slurm.srun import Rendezvous, plan_for, request_for
from launcher.runs.record import Record
from launcher.settings.load import load_settings

DIGEST = "sha256:" + "ab" * 32
# pyxis: args.c
HELP_0_23 = "--container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH --container-env=NAME[,NAME...]"
HELP_0_24 = f"{HELP_0_23} --container-unshare=NS[,NS...]"


@pytest.fixture
def install(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")

    def install(name, script):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return install


@pytest.fixture
def step(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("{}")
    for name, path in {"CONFIG": "config.yaml", "STATE_DIR": "state", "DATA_DIR": "data"}.items():
        monkeypatch.setenv(f"LAUNCH_{name}", str(tmp_path / path))
    monkeypatch.chdir(tmp_path)

    def step(keys, image_env=(), tool="pyxis"):
        job = launcher.load({"command": "true", **keys})
        run = Record("a1", "job", job, 0, code_dir=str(tmp_path), output_dir=str(tmp_path / "output"))
        image = ImageFile("image", tmp_path / "image", tool, dict(image_env))
        plan = plan_for(run, load_settings(), image, Rendezvous())
        return request_for(run, plan, image, Rendezvous(), {})

    return step


def seen_by_hooks(request):
    """Slurm passes on what --export names, and enroot's conf/hooks/98-nvidia.sh prefers that to the image's."""
    (exported,) = [word.removeprefix("--export=") for word in request.srun() if word.startswith("--export=")]
    return {name: request.srun_env()[name] for name in exported.split(",") if name not in ("PATH", "HOME")}


@pytest.mark.parametrize(
    ("keys", "image_env", "capabilities"),
    [
        ({}, {}, "compute,utility"),
        ({}, {"NVIDIA_VISIBLE_DEVICES": "void", "NVIDIA_DRIVER_CAPABILITIES": "compute,video"}, "compute,video"),
        ({"env": {"NVIDIA_DRIVER_CAPABILITIES": "all"}}, {"NVIDIA_DRIVER_CAPABILITIES": "compute"}, "all"),
    ],
)
def test_enroot_is_told_to_add_the_gpus_and_libcuda(step, monkeypatch, keys, image_env, capabilities):
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "none")
    seen = seen_by_hooks(step(keys, image_env))
    assert seen == {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": capabilities}


def test_enroot_adds_no_gpu_to_a_job_without_one_and_sees_only_the_variables_for_its_hooks(step):
    for_hooks = {"NVIDIA_DISABLE_REQUIRE": "1", "MELLANOX_VISIBLE_DEVICES": "all"}
    request = step({"gpus": 0, "env": {"LD_PRELOAD": "/lib/a.so", **for_hooks}}, {"NVIDIA_VISIBLE_DEVICES": "all"})
    assert seen_by_hooks(request) == {"NVIDIA_VISIBLE_DEVICES": "void", **for_hooks}


# pyxis: enroot_create_start_config in pyxis_slurmstepd.c, and 0.24's fstab_escape in common.c
@pytest.mark.parametrize(("target", "listed"), [("/a$b", HELP_0_24), ("/a`b", HELP_0_24), ("/a b", HELP_0_23)])
def test_a_path_that_pyxis_would_change_is_refused(step, install, target, listed):
    install("srun", f"echo '{listed}'")
    with pytest.raises(launcher.LaunchError, match=f"mounts cannot be honoured .* {re.escape(target)}"):
        step({"mounts": [f".:{target}"]}).srun()


@pytest.mark.parametrize(("tool", "listed"), [("pyxis", HELP_0_24), ("pyxis", ""), ("apptainer", HELP_0_23)])
def test_a_space_in_a_path_is_refused_only_for_an_older_pyxis(step, install, tool, listed):
    install("srun", f"echo '{listed}'")
    assert ":/a b" in str(step({"mounts": [".:/a b"]}, tool=tool))


@pytest.mark.parametrize(("listed", "tool"), [(HELP_0_23, "pyxis"), ("--container-id --container-type", "apptainer")])
def test_slurms_own_container_options_are_not_taken_for_pyxis(step, install, listed, tool):
    install("srun", f"echo '{listed}'")
    install("apptainer", "")
    assert images.tool_for(step({}).plan.job) == tool


# enroot: the patterns of docker::import in 3.5's src/docker.sh, and docker::_parse_uri from 4.0.
# Apptainer: containers/image's docker_transport.go refuses a tag beside a digest.
@pytest.mark.parametrize(
    ("name", "for_enroot", "for_apptainer"),
    [
        ("nvcr.io/nvidia/pyg:23.11-py3", "nvcr.io#nvidia/pyg:23.11-py3", "nvcr.io/nvidia/pyg:23.11-py3"),
        ("docker.io/pytorch/pytorch", "pytorch/pytorch", "docker.io/pytorch/pytorch"),
        (f"ubuntu@{DIGEST}", f"ubuntu:{DIGEST}", f"ubuntu@{DIGEST}"),
        (f"nvcr.io/nvidia/pyg:23.11-py3@{DIGEST}", f"nvcr.io#nvidia/pyg:{DIGEST}", f"nvcr.io/nvidia/pyg@{DIGEST}"),
        (f"localhost:5000/pyg@{DIGEST}", f"localhost:5000#pyg:{DIGEST}", f"localhost:5000/pyg@{DIGEST}"),
    ],
)
def test_an_image_is_named_as_every_release_of_the_tool_takes_it(name, for_enroot, for_apptainer):
    named = [images.conversion(ImageFile(name, Path("a"), tool), Path("a"))[-1] for tool in ("pyxis", "apptainer")]
    assert named == [f"docker://{for_enroot}", f"docker://{for_apptainer}"]


# Slurm: src/sbatch/opt.c
@pytest.mark.parametrize(
    ("name", "passed"),
    [("SBATCH_WAIT", ""), ("SBATCH_ARRAY_INX", ""), ("SBATCH_CLUSTERS", ""), ("SBATCH_ACCOUNT", "1")],
)
def test_sbatch_gets_the_callers_defaults_but_none_that_would_lose_the_job(install, monkeypatch, name, passed):
    monkeypatch.setenv(name, "1")
    install("sbatch", f'echo "12${name}"')
    assert cluster.sbatch("", {}) == f"12{passed}"


# Slurm: src/squeue/opts.c
def test_squeue_lists_the_cluster_that_got_the_job(install, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "other")
    install("squeue", '[ -n "$SLURM_CLUSTERS" ] || echo "12|12|RUNNING|None|job"')
    assert [entry.id for entry in cluster.own_jobs()] == ["12"]
