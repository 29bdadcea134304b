"""A command without a file, one's own images and packages, and jobs that build on earlier ones."""

import json
import os
import re
import subprocess
import sys
from uuid import uuid4

import pytest

import launcher
from tests.bench import NGC_IMAGE, OTHER_USER, RTX3090
from tests.bench.runs import HOLD, detach, release, running_container


def commit(folder):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.org"]
    subprocess.run(
        f"git init -q && git add . && git {' '.join(identity)} commit -qm x", shell=True, cwd=folder, check=True
    )


def test_a_command_needs_no_file_and_init_writes_one_for_it(box):
    box.job("echo $A $CUDA_VISIBLE_DEVICES $1", "train.sh")
    line = ["--gpus", "2", "--gpu-memory", "3GiB", "--name", "[x] y", "--", "A=1", "sh", "train.sh", "$B;"]
    typed = box.launch(*line)
    assert typed.stdout == f"1 {','.join(box.uuids[:2])} $B;\n", typed.stderr
    assert box.launch("init", *line).returncode == 0
    assert box.launch("job.yaml").stdout == typed.stdout
    records = box.launch("history", "--json").json
    assert [(each["name"], each["gpu_memory_mib"]) for each in records] == [("[x] y", 3072)] * 2
    overridden = box.launch("job.yaml", "--gpus", "1", "--json").json
    assert (len(overridden["gpus"]), overridden["gpu_memory_mib"]) == (1, 3072)


def test_a_job_from_python_needs_no_file(box, monkeypatch):
    box.enter(monkeypatch)
    monkeypatch.chdir(box.dir)
    job = launcher.load({"command": "echo Test: ${{ n }}", "sweep": {"n": range(2)}, "metrics": {"t": r"Test: (\d)"}})
    sweep = launcher.submit(job).wait()
    assert launcher.results(sweep.id, mean_over="n")[0].metrics["t"].mean == 0.5


def test_the_line_that_show_prints_repeats_a_run(box):
    job = box.job("""
        command: echo "${{ m.text }}" "$A" "$TOKEN"
        env: {A: "it's ${{ m.n }}"}
        secrets: [TOKEN]
        sweep: {m: [{text: a, n: 1}, {text: "$(id) \\"\\n", n: 2}]}
    """)
    sweep = box.launch(job, "--json", "--", "x y", env={"TOKEN": "hunter2"}).json
    shown = box.launch("show", f"{sweep['id']}-2").stdout
    assert ("A='it'\"'\"'s 2'" in shown, "TOKEN (a secret" in shown, "hunter2" in shown) == (True, True, False)
    job.unlink()
    line = f'launch() {{ {sys.executable} -m launcher --json "$@"; }}; ' + re.search("to repeat +(.*)", shown)[1]
    again = box.run(["bash", "-c", line], env={"TOKEN": "t"}, cwd="/").json
    assert box.launch("logs", again["runs"][0]["id"]).stdout == "$(id) \"\n it's 2 t x y\n"


def test_data_at_shares_the_cache_with_prepare_and_with_other_projects(box):
    box.job("""
        prepare: {command: mkdir data/Set && echo 1 > data/Set/f, creates: Set}
        data_at: data
        command: cat data/Set/f
    """)
    box.job(
        "code: ..\nworkdir: examples\ndata_at: [data, /x]\ncommand: cat ../data/Set/f /x/Set/f",
        "other/examples/job.yaml",
    )
    assert [box.launch(file).stdout for file in ("job.yaml", "other/examples/job.yaml")] == ["1\n", "1\n1\n"]
    assert list((box.dir / "data").iterdir()) == []


def test_after_mounts_the_earlier_outputs_read_only(box):
    job = box.job(f"name: make\ngpus: 0\ncommand: {HOLD}; echo $LAUNCH_JOB_ID > /workspace/output/f")
    first, second, other = detach(box, job), detach(box, job), detach(box, job, "--name", "other")
    reader = box.job("command: cd /workspace/input; grep . */f; touch other/x", "read.yaml")
    viewer = box.start(reader, *(f"--after={each}" for each in (first, second, other)))
    release(box)
    out, err = viewer.communicate(timeout=60)
    assert (sorted(out.split()), "Read-only" in err) == (
        sorted([f"{first}/f:{first}", f"{second}/f:{second}", f"other/f:{other}"]),
        True,
    )
    assert box.launch("rerun", "read").stdout == out
    box.job("mine", "own/f")
    assert box.launch(reader, "--after", other, "--set", "mounts=own:/workspace/input/other").stdout == "mine\n"


def test_rerun_changes_keys_and_fills_in_the_table(box):
    job = box.job(r"""
        command: 'gpu-alloc ${{ mib }} && [ $(echo $CUDA_VISIBLE_DEVICES | wc -c) -gt ${{ length }} ] && echo Test: 1'
        sweep: {mib: 10, length: [1, 50]}
        metrics: {test: 'Test: (\d)'}
    """)
    sweep = box.launch(job, "--json").json
    assert [run["state"] for run in sweep["runs"]] == ["succeeded", "failed"]
    assert box.launch("rerun", sweep["id"], "--failed", "--set", "sweep.length=[2]").returncode == 2
    assert box.launch("rerun", sweep["id"], "--set", "gpus.memory=x").returncode == 65
    again = box.launch("rerun", sweep["id"], "--failed", "--set", "gpus=2", "--json").json
    (row,) = box.launch("results", "job", "--mean-over", "length", "--json").json
    assert (row["runs"], row["metrics"]["test"]["n"]) == ([f"{sweep['id']}-1", f"{again['id']}-2"], 2)
    assert (
        box.launch("rerun", f"{sweep['id']}-1", "--set", "sweep.mib=[1, 2]", "--json").json["runs"][1]["parameters"][
            "mib"
        ]
        == "2"
    )


def test_same_code_runs_the_snapshot_without_what_the_job_left_in_it(box):
    job = box.job("snapshot: true\ncommand: cat version checkpoint || true; echo saved > checkpoint")
    box.job("1", "version"), commit(box.dir)
    first = box.launch(job, "--json").json
    box.job("2", "version"), commit(box.dir)
    assert [box.launch("rerun", "job", *flags).stdout for flags in (["--same-code"], ["--same-code"], [])] == [
        "1",
        "1",
        "2",
    ]
    assert box.launch("rerun", first["id"], "--same-code", "--json").json["git_commit"] == first["git_commit"]
    box.launch(job, "--set", "snapshot=false")
    box.job("3", "version")
    assert box.launch("rerun", "job", "--same-code").stdout.startswith("2")


def test_a_dockerfile_is_built_once_and_clean_offers_only_the_callers_unused_images(box):
    def offered(*flags, **options):
        return [each["name"] for each in box.launch("clean", "--images", "--json", *flags, **options).json["images"]]

    step = f"RUN cat /proc/sys/kernel/random/uuid > /mark # {uuid4()}"
    box.job(f"FROM {NGC_IMAGE}\nCOPY . /copied\n{step}", "image/Dockerfile")
    box.job("*.log", "image/.dockerignore"), box.job("", "image/big.log")
    job = box.job("image: {build: image}\ncommand: ls -A /copied; cat /mark")
    assert "would first build" in box.launch(job, "--dry-run").stderr
    viewers = [box.start(job) for _ in range(2)]
    outputs = [viewer.communicate(timeout=100) for viewer in viewers]
    assert outputs[0][0] == outputs[1][0], outputs
    assert outputs[0][0].split()[:2] == [".dockerignore", "Dockerfile"], outputs
    theirs, first = (box.launch(job, "--json", user=user).json["image"] for user in (OTHER_USER, None))
    box.job("", "image/more")
    running_container(box, held := detach(box, job, "--set", f"command={HOLD}"))
    assert (offered(), offered("--older-than=0", "--yes"), box.docker.images(first)) == ([], [first], [])
    assert box.launch("--dry-run", job, "--json").json["image"] == box.launch("show", held, "--json").json["image"]
    release(box), box.launch("wait", held)
    assert offered("--older-than=0", "--yes", user=OTHER_USER) == [theirs]
    assert len(offered("--older-than=0", "--yes")) == 1


def test_a_dockerfile_is_judged_by_its_base_before_the_build(box):
    box.job(f"FROM {NGC_IMAGE}\nRUN true", "Dockerfile")
    job = box.job("image: {build: .}\ncommand: 'true'")
    box.describe("470.82.01", [RTX3090])
    refused = box.launch(job)
    assert (refused.returncode, "Step" in refused.stderr, box.launch("check", job).returncode) == (78, False, 78)


@pytest.mark.usefixtures("cpu_image")
def test_an_editable_project_runs_as_it_is_now_without_another_build(box):
    project = {"name": "mine", "version": "1", "dependencies": ["scipy"], "description": str(uuid4())}
    lines = [
        "[project]",
        *(f"{key} = {json.dumps(value)}" for key, value in project.items()),
        'scripts = {my-tool = "mine:main"}',
    ]
    box.job("\n".join(lines), "pyproject.toml")
    job = box.job("image: pyg-launch-cpu\ngpus: 0\npip: [--no-index, -e .]\ncommand: my-tool")
    results = []
    for version in "12":
        box.job(f"def main(): print({version})", "src/mine/__init__.py")
        results.append(box.launch(job, user=OTHER_USER, timeout=250))
    assert [(each.stdout, "Successfully installed mine-1" in each.stderr) for each in results] == [
        ("1\n", True),
        ("2\n", False),
    ]
    assert os.listdir(box.dir / "src") == ["mine"]
    assert box.launch("clean", "--images", "--older-than=0", "--yes", user=OTHER_USER).returncode == 0
