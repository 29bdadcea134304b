"""The package as a stranger installs it: in a new environment, far from this checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import Distribution

import pytest

from tests.bench.programs import REPOSITORY
from tests.bench.torch_jobs import STAND_IN_TORCH, script

pytestmark = [pytest.mark.xdist_group("packaging"), pytest.mark.usefixtures("cpu_image")]

ALONE = {"PYTHONPATH": None}


def uv(*words):
    return subprocess.check_output([sys.executable, "-m", "uv", *map(str, words)], cwd="/", text=True)


def install(folder, python, *what):
    uv("venv", "--quiet", "--python", python, folder)
    uv("pip", "install", "--quiet", "--python", folder, *what)
    return folder / "bin/launch"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=REPOSITORY, text=True).split("\0")[:-1]:
        if os.path.lexists(REPOSITORY / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name, follow_symlinks=False)
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
    subprocess.run(commit, shell=True, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """Built from the source archive, so that is tried too."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--quiet", "--python", sys.executable, "--out-dir", folder, clone)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("env"), sys.executable, wheel)


@pytest.fixture
def from_git(clone, tmp_path):
    return install(tmp_path / "env", sys.executable, f"git+{clone.as_uri()}")


def test_the_wheel_holds_every_file_of_the_package_and_of_the_cpu_image(clone, wheel):
    tracked = subprocess.check_output(["git", "ls-files", "launcher", "docker/cpu"], cwd=clone, text=True).split()
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {name.replace("docker/cpu/", "launcher/cpu-image/") for name in tracked}


def test_the_guard_works_from_the_wheel(box, from_wheel):
    """Only the guard knows the peak of a job's tensors."""
    box.job(script("take(1500)"), "train.py")
    box.job(f"""
        image: pyg-launch-cpu
        command: python train.py
        gpus: {{memory: 4GiB}}
        mounts: [{STAND_IN_TORCH}:/stand-in:ro]
        env: {{PYTHONPATH: /stand-in}}
    """)
    result = box.run([from_wheel, "job.yaml", "--json"], env=ALONE)
    assert result.json["peak_tensor_memory_mib"] == 1500, result.stderr


@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_the_starter_project_trains(box, request, source):
    launch = request.getfixturevalue(source)
    box.no_driver()
    assert box.run([launch, "init"], env=ALONE).returncode == 0
    result = box.run([launch, "job.yaml", "--json", "--", "--epochs", "30"], env=ALONE)
    assert result.returncode == 0, result.stderr
    assert (result.json["image"], result.json["cpu_fallback"]) == ("pyg-launch-cpu", True)
    assert result.json["metrics"]["test_accuracy"] > 0.6


def test_the_wheel_builds_the_cpu_image_on_first_need(own_box, from_wheel):
    """On a tiny base, whose `python` notes what it is asked to install."""
    base = re.search(r"ARG BASE=(.+)", (REPOSITORY / "docker/cpu/Dockerfile").read_text())[1]
    python = '#!/bin/sh\nfor file; do :; done; cp "$file" /installed\n'
    own_box.image(base, files={"/usr/local/bin/python": python, "/usr/bin/install": "#!/bin/sh\n"})
    own_box.no_driver()
    own_box.job("command: cat /installed /workspace/examples/gcn.py\ncpu_fallback: pyg-launch-cpu")
    first, second = (own_box.run([from_wheel, "job.yaml"], env=ALONE) for _ in range(2))
    sources = [(REPOSITORY / "docker/cpu" / name).read_text() for name in ("requirements.txt", "gcn.py")]
    assert first.stdout == second.stdout == "".join(sources), first.stderr
    assert ["building pyg-launch-cpu" in each.stderr for each in (first, second)] == [True, False]


def test_the_oldest_python_and_dependencies_will_do(box, wheel, tools, tmp_path):
    (wheel_info,) = Distribution.discover(path=[str(wheel)])
    oldest = [requirement.replace(">=", "==") for requirement in wheel_info.requires]
    assert all("==" in requirement for requirement in oldest)
    assert wheel_info.metadata["Requires-Python"] == ">=3.10"
    launch = install(tmp_path / "env", tools / "python3.10", wheel, *oldest)

    def run(*words, code=0):
        result = box.run([launch, *words], env=ALONE | {"LAUNCH_STATE_DIR": None})
        assert result.returncode == code, result.stderr
        return result

    box.job("""
        command: gpu-alloc 3000; sleep 1.5; echo Val:\\ 1
        gpus: {count: 2, memory: 4GiB, order: fastest}
        prepare: "true"
        sweep: {lr: {min: 1, max: 2}}
        samples: 2
        search: tpe
        metrics: {val: 'Val: {number}'}
        objective: {max: val}
    """)
    record = run("job.yaml", "--json", "--junit", "junit.xml").json
    assert record["peak_gpu_memory_mib"] == 3000
    assert record["id"] in run("history").stdout
    assert "A100" in run("status").stdout
    assert run("doctor", "--json").json["ok"]
    assert "--dry-run" in run("run", "--help").stdout
    assert "complete" in run("completion", "bash").stdout
    assert "--wait" in run("job.yaml", "--wait", "soon", code=2).stderr
