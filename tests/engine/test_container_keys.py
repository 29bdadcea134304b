"""The keys from Compose, and habits from Docker, in real containers."""

import os
import re
import subprocess
import sys

from tests.bench import OTHER_USER, until
from tests.bench.runs import HOLD, detach, release, running_container

KEYS = """
    env_file: .env
    entrypoint: [env, WRAPPED=yes]
    devices: ['/dev/zero:/dev/mine:r']
    cap_add: [IPC_LOCK]
    tmpfs: ['/scratch:size=3m', /workspace/project/fast]
    ulimits: {nofile: {soft: 100, hard: 200}}
"""
PROBE = """
    echo $WRAPPED $PLAIN $(head -c 2 /dev/mine | wc -c) $(ulimit -Sn) $(ulimit -Hn)
    echo $((0x$(awk '/CapBnd/ {print $2}' /proc/self/status) >> 14 & 1)) $(grep -c 'scratch.*size=3072k' /proc/mounts)
    touch fast/a && echo written
"""
SEEN = "yes 1 2 100 200\n1 1\nwritten\n"


def job_with_keys(box, more=""):
    box.job("PLAIN=1", ".env"), box.job(PROBE, "probe.sh")
    return box.job(f"{KEYS}    command: sh probe.sh\n    {more}")


def test_the_keys_reach_the_job_and_its_prepare_step(box):
    box.dir.chmod(0o777)
    result = box.launch(job_with_keys(box, "prepare: sh probe.sh"), user=OTHER_USER)
    assert (result.stdout, SEEN in result.stderr) == (SEEN, True), result.stderr
    assert (os.listdir(box.dir / "fast"), (box.dir / "fast").stat().st_uid) == ([], OTHER_USER)


def test_the_docker_line_the_line_to_repeat_and_a_rerun_have_the_keys(box):
    job = job_with_keys(box)
    assert box.run(box.launch(job, "--dry-run", "--json").json["docker"]).stdout == SEEN
    shown = box.launch("show", box.launch(job, "--json").json["id"]).stdout
    line = f'launch() {{ {sys.executable} -m launcher "$@"; }}; ' + re.search("to repeat +(.*)", shown)[1]
    assert box.run(["bash", "-c", line], cwd="/").stdout == SEEN
    assert box.launch("rerun", "job", "--set", "ulimits.nofile=50").stdout == SEEN.replace("100 200", "50 50")


def test_an_empty_entrypoint_drops_the_images(box):
    job = box.job(f"image: {box.image(entrypoint=['env', 'A=theirs'])}\ncommand: echo $A ours")
    assert [box.launch(job, *flags).stdout for flags in ([], ["--set", "entrypoint=[]"])] == [
        "theirs ours\n",
        "ours\n",
    ]


def test_an_env_files_values_reach_only_the_container(box):
    box.job('\ufeffexport TOKEN="hunter2"\r\nHOME=/hunter2\r\nPYTHONPATH=hunter2\r\nA=hunter2\r\n', "prod.env")
    job = box.job(f"env_file: prod.env\nenv: {{A: own}}\nsnapshot: true\ncommand: {HOLD}")
    subprocess.run(["git", "init", "-q"], cwd=box.dir, check=True)
    previews = [box.launch(job, "--dry-run", "--verbose", *flags) for flags in ([], ["--json"])]
    container = running_container(box, held := detach(box, job))
    assert {"TOKEN=hunter2", "HOME=/hunter2", "PYTHONPATH=/.pyg-launch:hunter2", "A=own"} <= set(
        container["Config"]["Env"]
    )
    printed = [*previews, box.launch("show", held, "--verbose"), box.launch("show", held, "--json")]
    assert "hunter2" not in str([container["Config"]["Labels"], *((each.stdout, each.stderr) for each in printed)])
    assert ("--env=TOKEN" in previews[0].stdout, "first export TOKEN" in previews[0].stderr) == (True, True)
    stored = ["grep", "-rlD", "skip", "hunter2", box.env["LAUNCH_STATE_DIR"], box.env["LAUNCH_HOST_DIR"]]
    assert box.run(stored).stdout == ""


def test_an_env_file_that_comes_to_name_a_card_while_the_job_waits_is_not_read_again(box):
    box.job("A=1", ".env")
    job = box.job("env_file: .env\nprepare: echo NVIDIA_VISIBLE_DEVICES=all > .env\ncommand: echo $A")
    assert box.launch(job).stdout == "1\n"
    assert [start.uuids for start in box.referee().starts] == [box.uuids[:1]]


def test_a_mount_on_workspace_names_the_hidden_data_and_leaves_nothing(box):
    box.job("", "data/own")
    job = box.job("mounts: [.:/workspace]\nworkdir: /workspace\ncommand: touch made output/result")
    holder = box.job(f"mounts: [.:/workspace]\ncommand: {HOLD}; touch ../output/late", "hold.yaml")
    assert box.launch(job, "--dry-run").returncode == 0
    assert sorted(os.listdir(box.dir)) == ["data", "hold.yaml", "job.yaml"]
    running_container(box, held := detach(box, holder))
    assert f"hides what is in {box.dir}/data/" in box.launch(job).stderr
    release(box)
    assert sorted(os.listdir(box.launch("wait", held, "--json").json["output_dir"])) == ["late", "run.json"]
    until(lambda: not {"project", "output", "cache"} & set(os.listdir(box.dir)))
    assert os.listdir(box.dir / "data") == ["own"]


def test_what_an_ordinary_user_installs_is_on_the_path(box):
    install = "mkdir -p ~/.local/bin && echo echo works > ~/.local/bin/my-tool && chmod +x ~/.local/bin/my-tool"
    assert box.launch(box.job(f"command: {install} && my-tool")).stdout == "works\n"
