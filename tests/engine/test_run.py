"""One job, from its file to its exit code, as the engine saw it."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.values import replace
from tests.bench import BASH_IMAGE, ENGINE_KIND, NGC_IMAGE, OTHER_USER, until
from tests.bench.runs import HOLD, detach, read_until, release, running_container


def test_the_engine_gets_the_right_request(box):
    box.occupy(0, 5000)
    (box.dir / "ogb, 1").mkdir()
    job = box.job(f"""
        command: {HOLD}
        gpus: {{ids: [3, 1]}}
        env: {{LR: 1e-3}}
        mounts: ["ogb, 1:/data:ro"]
        ram: 64MiB
        network: none
    """)
    run_id = detach(box, job, env={"CUDA_VISIBLE_DEVICES": "0,1,3"})
    seen = running_container(box)
    config, env = seen["HostConfig"], dict(each.split("=", 1) for each in seen["Config"]["Env"])
    cards = [box.uuids[3], box.uuids[1]]
    assert [start.uuids for start in box.referee().starts] == [cards]
    assert (config["IpcMode"], config["Init"], config["Privileged"]) == ("host", True, False)
    assert (config["Memory"], config["NetworkMode"]) == (64 * 2**20, "none")
    assert [(u["Soft"], u["Hard"]) for u in config["Ulimits"] if u["Name"].lower().endswith("stack")] == [(2**26,) * 2]
    assert (env["CUDA_DEVICE_ORDER"], env["CUDA_VISIBLE_DEVICES"]) == ("PCI_BUS_ID", ",".join(cards))
    assert (env["LR"], env["LAUNCH_JOB_ID"], env["PYTHONUNBUFFERED"]) == ("1e-3", run_id, "1")
    assert seen["Config"]["Entrypoint"][-1:] == ["/opt/nvidia/nvidia_entrypoint.sh"]
    mounts = {each["Destination"]: (each["Source"], each["RW"]) for each in seen["Mounts"]}
    assert mounts["/data"] == (f"{box.dir}/ogb, 1", False)
    assert mounts["/workspace/project"] == (str(box.dir), True)
    release(box)
    assert box.launch("wait", run_id).returncode == 0
    assert "cuda:0 = GPU 3 (NVIDIA A100-SXM4-40GB), cuda:1 = GPU 1" in box.launch("logs", run_id).stderr
    assert box.containers() == []


def test_output_arrives_unmixed_and_byte_for_byte(box):
    (box.dir / "noise").write_bytes(noise := os.urandom(3_000_000))
    result = box.launch(box.job("command: cat noise; printf '\\377bad\\r' >&2; exit 7"), text=False)
    assert result.returncode == 7
    assert hashlib.sha256(result.stdout).digest() == hashlib.sha256(noise).digest()
    assert b"\xffbad\r" in result.stderr
    assert box.launch("logs", "job", text=False).stdout == noise


def test_output_is_live_and_a_closed_pipe_does_not_stop_the_job(box):
    viewer = box.start(box.job(f"command: echo first; {HOLD}; seq 100000; exit 5"))
    read_until(viewer.stdout, "first")
    viewer.stdout.close()
    release(box)
    assert viewer.wait(60) == 5


def test_json_gives_one_record_and_moves_the_output_aside(box):
    subprocess.run(
        "git init -q && git -c user.name=t -c user.email=t@t commit -qm a --allow-empty",
        shell=True,
        cwd=box.dir,
        check=True,
    )
    result = box.launch(box.job("command: echo hello; exit 75"), "--json")
    record = result.json
    assert "hello" in result.stderr
    assert (result.returncode, record["state"], record["exit_code"], record["exit_source"]) == (
        75,
        "failed",
        75,
        "job",
    )
    assert record["gpus"] == [{"index": 0, "uuid": box.uuids[0], "name": "NVIDIA A100-SXM4-40GB"}]
    assert (record["image"], record["driver"], record["attempts"]) == (NGC_IMAGE, "535.129.03", 1)
    assert (record["diagnosis"], record["git_dirty"], len(record["git_commit"])) == (None, True, 40)
    assert record["image_digest"].startswith("sha256:")
    assert record["submitted_at"] < record["started_at"] <= record["finished_at"]
    assert box.launch("show", record["id"][:4], "--json").json == record
    assert box.launch("history", "--json").json == [record]


@pytest.mark.parametrize("image", [NGC_IMAGE, BASH_IMAGE])
def test_arguments_and_pipefail_with_either_shell(box, image):
    job = box.job(f"image: {image}\ncommand: |\n  (exit 3) | printf '[%s]'\n")
    result = box.launch(job, "--", "a b", "$HOME", "--json", "--")
    assert (result.returncode, result.stdout) == (3, "[a b][$HOME][--json][--]")


def test_files_belong_to_the_caller(box):
    job = box.job("""
        command: id -u; echo $USER; touch $HOME/a $XDG_CACHE_HOME/b /workspace/data/c /workspace/output/d e
        workdir: /workspace/output/new
        mounts: [/tmp:/workspace/data/inner/tmp:ro]
    """)
    result = box.launch(job, user=OTHER_USER)
    assert (result.returncode, result.stdout.split()) == (0, [str(OTHER_USER)] * 2), result.stderr
    assert {path.lstat().st_uid for path in (box.root / f"home-{OTHER_USER}").rglob("*")} == {OTHER_USER}


def test_what_a_root_job_wrote_becomes_the_callers(box):
    job = box.job("command: id -u; mkdir -p built/a /workspace/output/b\nuser: root")
    os.utime(job, (0, 0))
    assert box.launch(job, user=OTHER_USER).stdout == "0\n"
    written = [box.dir / "built/a", *box.root.glob("home-*/state/runs/*/output/b")]
    assert [path.stat().st_uid for path in (*written, job)] == [OTHER_USER, OTHER_USER, 0]


def test_a_job_under_another_uid_can_write_its_output(box):
    result = box.launch(box.job("command: id -u; id -g; touch /workspace/output/a $HOME/b\nuser: 1234:99"))
    assert (result.returncode, result.stdout) == (0, "1234\n99\n")


def test_a_secret_reaches_the_job_and_nothing_else(box):
    job = box.job('command: test "$(echo $KEY | rev)" = 2retnuh\nsecrets: [KEY]')
    results = [
        box.launch(*args, env={"KEY": "hunter2"}) for args in ([job], [job, "--dry-run"], ["show", "job", "--json"])
    ]
    assert [result.returncode for result in results] == [0, 0, 0]
    assert not any("hunter2" in result.stdout + result.stderr for result in results)
    assert not [file for file in box.root.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def test_a_job_without_gpus_sees_none_even_with_a_broken_driver(box):
    box.describe(init_error=18)
    result = box.launch(box.job("gpus: 0\ncommand: echo $NVIDIA_VISIBLE_DEVICES/$CUDA_VISIBLE_DEVICES/"))
    assert (result.stdout, box.referee().starts) == ("void//\n", [])


def test_cpus_and_a_private_ipc(box):
    job = box.job("command: nproc; echo $OMP_NUM_THREADS; df -m /dev/shm\ncpus: 1\nipc: private\nshm_size: 100M")
    cores, threads, *shm = box.launch(job).stdout.split()
    assert (cores, threads, "100" in shm) == ("1", "1", True)


@pytest.mark.skipif(ENGINE_KIND == "podman", reason="its socket, unlike its own command, splits a mount at commas")
def test_the_dry_run_line_works_and_asks_for_the_same(box):
    (box.dir / 'a,"b').mkdir()
    job = box.job(f"""
        command: echo "$A" $KEY; {HOLD}
        gpus: 2
        env: {{A: "it's $x"}}
        secrets: [KEY]
        mounts: ['a,"b:/d:ro']
        ram: 64M
    """)
    env = {"KEY": "k"}
    assert sorted(box.launch(job, "--dry-run", "--json", env=env).json) == [
        "command",
        "docker",
        "env",
        "gpus",
        "image",
        "warnings",
    ]
    line = box.launch(job, "--dry-run", env=env).stdout
    assert box.containers() == box.launch("history", "--json").json == []
    pasted = box.spawn(["sh", "-c", line], env=env)
    assert pasted.stdout.readline() == "it's $x k\n"
    by_hand = running_container(box)
    ours = running_container(box, detach(box, job, env=env))

    def essence(seen):
        text = json.dumps(seen).replace(seen["Config"]["Labels"]["pyg-launch.id"], "ID")
        seen = json.loads(text.replace("dry-run-files/runs/latest", "runs/ID").replace("dry-run", "runs/ID/output"))
        host = ("IpcMode", "Init", "Memory", "MemorySwap", "Ulimits", "LogConfig", "GroupAdd", "Tmpfs")
        return (
            [seen["HostConfig"][key] for key in host],
            [seen["Config"][key] for key in ("Cmd", "User", "WorkingDir", "StopTimeout")],
            sorted(each for each in seen["Config"]["Env"] if not re.search("VISIBLE|TINI|KEY_TAG", each)),
            sorted((each["Source"], each["Destination"], each["RW"]) for each in seen["Mounts"]),
        )

    assert essence(ours) == essence(by_hand)
    assert box.referee().starts[0].uuids == box.uuids[:2]
    busy = box.launch(job, "--dry-run", "--json", env=env).json
    assert (len(busy["gpus"]), "would wait" in busy["warnings"][0]) == (2, True)


def test_an_image_is_pulled_and_then_judged_by_what_it_says(box, registry):
    name = registry.publish(box.docker, box.image(env={"NVIDIA_REQUIRE_CUDA": "cuda>=13.0"}))
    job = box.job(f"image: {name}\ncommand: echo ran")
    try:
        first = box.launch(job, "--json")
        assert (first.returncode, first.json["exit_source"], box.referee().starts) == (78, "launcher", [])
        assert f"pulled {name}" in first.stderr
        assert "\r" not in first.stderr
        assert box.launch(job, "--skip-compat").stdout == "ran\n"
    finally:
        box.docker.remove_image(name)


def test_a_failed_pull_is_an_error(box, registry):
    name = registry.publish(box.docker, layer := box.image(files={"/unique": os.urandom(8).hex()}))
    absent = box.launch(box.job(f"image: {name}-absent\ncommand: x"), "--json")
    assert (absent.returncode, absent.json["error"]["kind"]) == (69, "image_missing")

    # With its layer damaged, the pull starts well and the error comes inside the stream.
    box.docker.remove_image(layer)
    blob = max(registry.storage.rglob("data"), key=lambda file: file.stat().st_size if file.is_file() else 0)
    blob.write_bytes(blob.read_bytes()[::-1])
    damaged = box.launch(box.job(f"image: {name}\ncommand: x"))
    assert (damaged.returncode, f"cannot pull {name}" in damaged.stderr) == (69, True), damaged.stderr


def test_rerun_resume_and_clean(box):
    job = box.job("command: echo $1 >> /workspace/output/n; cat /workspace/output/n; true")
    first = box.launch(job, "--json", "--", "x").json
    job.write_text("command: exit 1")
    assert box.launch("rerun", first["id"]).stdout == "x\n"
    assert box.launch("rerun", first["id"], "--resume").stdout == "x\nx\n"
    assert box.launch(job, "--output", "mine").returncode == 1
    waiting = detach(box, box.job(f"command: {HOLD}", "hold.yaml"))

    assert box.launch("clean", "--json", "--yes").json["runs"] == []
    preview = box.launch("clean", "--older-than", "0", "--json").json
    assert (preview["removed"], len(preview["runs"]), len(box.launch("history", "--json").json)) == (
        False,
        4,
        5,
    )
    box.launch("clean", "--older-than", "0", "--yes")
    assert [record["id"] for record in box.launch("history", "--json").json] == [waiting]
    assert [folder.name for folder in (box.root / "home-0/state/runs").iterdir()] == [waiting]
    assert (box.dir / "mine").is_dir()
    completion = {"_LAUNCH_COMPLETE": "bash_complete", "COMP_WORDS": "launch logs ", "COMP_CWORD": "2"}
    assert box.launch(env=completion).stdout == f"plain,{waiting}\n"


def test_odd_streams_and_broken_settings(box):
    def shell(line):
        return box.run(["sh", "-c", line.replace("launch", f"{sys.executable} -m launcher")])

    box.job("command: ls")
    assert shell("cat job.yaml | launch /dev/stdin").stdout == "job.yaml\n"
    assert shell("launch job.yaml >&- <&-").returncode == 0
    box.config.write_text("misspelt: 1")
    assert box.launch("cancel", "job").returncode == 0
    for line in ("launch logs job > /dev/full", "launch show job --json > /dev/full"):
        result = shell(line)
        assert (result.returncode, "No space left" in result.stderr, "Traceback" in result.stderr) == (69, True, False)


def test_the_supervisor_loads_the_same_copy_of_the_package_as_the_command(box):
    shutil.copytree(Path(__file__).parents[2] / "launcher", box.dir / "launcher")
    startup = box.dir / "launcher/supervisor/startup.py"
    startup.write_text(f"{startup.read_text()}\nopen({str(box.dir / 'loaded')!r}, 'w')")
    assert box.launch(box.job("command: test -e loaded"), env={"PYTHONPATH": None}).returncode == 0


def test_a_sweep_goes_on_although_the_package_is_removed(box):
    package = shutil.copytree(Path(__file__).parents[2] / "launcher", box.root / "installed/launcher")
    keys = "sweep: {n: [1, 2]}\nparallel: 1\nmetrics: {n: 'n={number}'}\ngpus: {memory: 1GiB}\nnotify: 'true'"
    job = box.job(f"{keys}\ncommand: {HOLD}; echo n=${{{{ n }}}}")
    sweep = box.launch(job, "--detach", env={"PYTHONPATH": str(package.parent)}).stdout.strip()
    supervisor = box.launch("show", sweep, "--json").json["supervisor_pid"]
    assert str(package.parent) in Path(f"/proc/{supervisor}/cmdline").read_text()
    shutil.rmtree(package)
    release(box)
    ended = box.launch("wait", sweep, "--json").json
    assert [run["metrics"] for run in ended["runs"]] == [{"n": 1}, {"n": 2}]
    assert set(ended["warnings"]) <= {"the job held a GPU and never used it"}
    assert "Error" not in (Path(ended["output_dir"]).parent / "debug.log").read_text()


def test_the_python_api(box, monkeypatch):
    import launcher

    box.enter(monkeypatch)
    job = launcher.load(box.job(f"command: echo $A; {HOLD}"), ["env.A=1"])
    assert launcher.dry_run(job).gpus[0].index == 0
    run = launcher.submit(job, wait=5)
    until(lambda: (launcher.Stream.STDOUT, b"1\n") in run.logs())
    with pytest.raises(TimeoutError):
        run.wait(0.1)
    assert (run.state, launcher.status().gpus[0].jobs) == ("running", (run.id,))
    assert (launcher.find("job").cancel().exit_code, run.wait().state) == (143, "cancelled")
    with pytest.raises(TypeError, match="no option require_gpus"):
        launcher.submit(job, require_gpus=True)
    with pytest.raises(TypeError, match="gpus"):
        launcher.submit(replace(job, gpus=2))
    with pytest.raises(TypeError, match="list of ids"):
        launcher.submit(job, after=[run])
    with pytest.raises(TypeError, match="list of ids"):
        launcher.submit(job, after=iter([run.id]))
    with pytest.raises(TypeError, match="takes a Record"):
        launcher.rerun(run.id)
    with pytest.raises(ValueError, match="SIGQUIT"):
        run.interrupt(signal.SIGKILL)
    with pytest.raises(launcher.LaunchError, match="does not run on slurm"):
        launcher.dry_run(job, on="slurm", after=[run.id])
    with pytest.raises(launcher.LaunchError, match="needs 9 GPUs"):
        launcher.submit(launcher.load(job.file, ["gpus=9"]))


def test_the_manuals_python_example(box):
    manual = (Path(__file__).parents[2] / "docs/python-api.md").read_text()
    box.job("command: echo")
    result = box.run([sys.executable, "-u", "-c", manual.split("```python")[1].split("```")[0]])
    assert result.stdout == "would run on NVIDIA A100-SXM4-40GB\n--epochs 5\nsucceeded 0\n", result.stderr
