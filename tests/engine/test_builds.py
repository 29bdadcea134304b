"""Builds of a job's Dockerfile with BuildKit."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from uuid import uuid4

import pytest

from tests.bench import NGC_IMAGE, RTX3090, until
from tests.bench.runs import detach

JOB = "image: {build: .}\ncommand: "


@pytest.fixture(autouse=True)
def _remove_images(box):
    yield
    box.launch("clean", "--images", "--older-than=0", "--yes")


def test_a_step_runs_again_only_when_what_it_takes_has_changed(box):
    step = f"RUN --mount=type=bind,source=a,target=/a cat /a > /made # {uuid4()}"
    box.job(f"FROM {NGC_IMAGE}\n{step}\nENV A=1", "Dockerfile")
    job, seen, images = box.job(JOB + "cat /made"), [], []
    for a, b in ("11", "12", "22"):
        box.job(a, "a"), box.job(b, "b")
        result = box.launch(job)
        seen.append((result.stdout, ": RUN" in result.stderr))
        images.append(box.launch("show", "job", "--json").json["image"])
    assert seen == [("1", True), ("1", False), ("2", True)], result.stderr
    assert images[0] == images[1] != images[2]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("RUN echo the cause; exit 3", "exit code 3\n  Step 2/2 : RUN echo the cause; exit 3\n  the cause\n"),
        ("RUN echo unauthorized; exit 3", "Correct the Dockerfile"),
        ("RUM x", "RUM"),
        ("COPY none /", "none"),
    ],
)
def test_a_failed_build_says_why(box, text, said):
    box.job(f"FROM {NGC_IMAGE}\n{text}", "Dockerfile")
    failed = box.launch(box.job(JOB + "'true'"))
    assert failed.returncode == 69, failed.stderr
    assert said in failed.stderr.partition("cannot build")[2], failed.stderr


def test_the_built_image_is_judged_against_the_driver(box):
    box.job(f"FROM {NGC_IMAGE}\nLABEL a={uuid4()}", "Dockerfile")
    box.describe("470.82.01", [RTX3090])
    refused = box.launch(box.job(JOB + "echo ran"))
    assert (refused.returncode, refused.stdout) == (78, ""), refused.stderr


def test_a_base_is_pulled_once_and_kept(box, registry):
    name = registry.publish(box.docker, box.image(files={"/mark": "1"}))
    box.job(f"FROM {name}\nRUN cp /mark /made", "Dockerfile")
    job = box.job(JOB + "cat /made")
    first = box.launch(job)
    assert (first.stdout, f"pulled {name}" in first.stderr) == ("1", True), first.stderr
    registry.close()
    assert box.launch(job).stdout == "1"
    box.docker.remove_image(name)


@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_a_build_ends_with_its_supervisor_and_leaves_no_files(box, how):
    def step_runs():
        return subprocess.run(f"grep -qsaP '^sleep\\x00{seconds}' /proc/[0-9]*/cmdline", shell=True).returncode == 0

    seconds, temporary = uuid4().int % 10**8 + 10**8, box.root / "temporary"
    temporary.mkdir()
    box.env["TMPDIR"] = str(temporary)
    box.job(f"FROM {NGC_IMAGE}\nRUN sleep {seconds}", "Dockerfile")
    job_id = detach(box, box.job(JOB + "'true'"))
    until(step_runs, 60)
    if how == "cancel":
        box.launch("cancel", job_id)
    else:
        os.kill(box.launch("show", job_id, "--json").json["supervisor_pid"], 9)
    until(lambda: not step_runs() and not list(temporary.glob("pyg-launch-*")), 60)
    box.launch("cancel", job_id)


@pytest.mark.parametrize(("missing", "cure"), [("docker", "not on PATH"), ("buildx", "docker-buildx")])
def test_a_job_and_doctor_name_what_a_build_lacks(box, missing, cure):
    def builds():
        return next(each for each in box.launch("doctor", "--json").json["checks"] if each["name"] == "builds")

    assert builds()["status"] == "ok"
    if missing == "docker":
        (folder := box.root / "bin").mkdir()
        (folder / "env").symlink_to(shutil.which("env"))
        box.env["PATH"] = str(folder)
    else:
        (Path(box.env["HOME"]) / ".docker/cli-plugins/docker-buildx").unlink()
        if box.run(["docker", "build", "--help"], env={"DOCKER_BUILDKIT": "1"}).returncode == 0:
            pytest.skip("this machine's `docker` has BuildKit without the user's plugin")
    box.job(f"FROM {NGC_IMAGE}", "Dockerfile")
    failed, check = box.launch(box.job(JOB + "'true'")), builds()
    assert (failed.returncode, cure in failed.stderr) == (69, True), failed.stderr
    assert (check["status"], cure in check["detail"] + check["hint"]) == ("warning", True), check


def test_a_build_names_a_missing_credential_helper(box, registry):
    (Path(box.env["HOME"]) / ".docker/config.json").write_text(json.dumps({"credsStore": "absent"}))
    box.job(f"FROM {registry.address}/base:1", "Dockerfile")
    result = box.launch(box.job(JOB + "'true'"))
    assert (result.returncode, "remove `credsStore`" in result.stderr) == (69, True), result.stderr


@pytest.mark.parametrize("ignore_file", [".dockerignore", "Dockerfile.dockerignore"])
def test_no_line_of_an_ignore_file_brings_an_env_file_back(box, ignore_file):
    box.job(f"FROM {NGC_IMAGE}\nCOPY . /copied", "Dockerfile")
    box.job("*\n!*.env\n!kept", ignore_file), box.job("", "kept"), box.job("A=1", "#a+[b] é.env")
    result = box.launch(box.job(f"env_file: '#a+[b] é.env'\n{JOB}ls -A /copied"))
    assert result.stdout == "kept\n", result.stderr


def test_packages_go_on_an_image_that_has_no_name(box):
    python = f"#!/bin/sh\necho {uuid4()} installed > /made\n"
    name = box.image(files={"/usr/local/bin/python": python})
    image_id = box.docker.inspect_image(name)["Id"]
    box.docker.tag(NGC_IMAGE, *name.rsplit(":", 1))
    result = box.launch(box.job(f"image: '{image_id}'\npip: [a]\ncommand: cat /made"))
    assert result.stdout.endswith(" installed\n"), result.stderr
    box.docker.remove_image(image_id)
