"""What differs between engines. `make test-engines` runs this on a current Docker and on Podman too."""

import json
import threading
from contextlib import closing

import pytest

from launcher.runtime.docker import Runtime
from tests.bench import ENGINE_KIND, NGC_IMAGE, OTHER_USER, card
from tests.bench.proxy import Rewriting, SlowToSubscribe

JOB = "command: echo $CUDA_VISIBLE_DEVICES\ngpus: {memory: 1GiB}\n"


def check_named(name, result):
    return next(check for check in result.json["checks"] if check["name"] == name)


def rewriting(box, old, new):
    return closing(Rewriting(box.root / "proxy.sock", box.engine.socket, old, new))


def test_the_same_job_file_gets_its_card(box):
    result = box.launch(box.job(JOB), user=OTHER_USER)
    assert (result.returncode, result.stdout.split()) == (0, box.uuids[:1]), result.stderr
    assert [start.uuids for start in box.referee().starts] == [box.uuids[:1]]


def test_doctor_proves_that_each_card_arrives(box):
    check = check_named("toolkit", box.launch("doctor", "--json", user=OTHER_USER))
    assert check["status"] == "ok", check
    assert ("--gpus" if ENGINE_KIND == "docker" else "nvidia.com/gpu") in check["detail"]
    assert [start.uuids for start in box.referee().starts] == [[uuid] for uuid in box.uuids]


def test_doctor_proves_mig_instances(box):
    box.describe(gpus=[card(mig=(4864, 4864))])
    check = check_named("toolkit", box.launch("doctor", "--json"))
    assert (check["status"], check["detail"][:13]) == ("ok", "GPU 0:0, 0:1:"), check


@pytest.mark.parametrize("given", ["{1}", "{0},{1}"], ids=["instead", "as well"])
def test_doctor_names_the_card_whose_container_sees_another(box, given):
    box.describe(gpus=[card(), card()])
    image = box.image(files={"/usr/bin/nvidia-smi": f"#!/bin/sh\necho '{given.format(*box.uuids)}'"})
    result = box.launch("doctor", image, "--json")
    failed = [check["detail"] for check in result.json["checks"] if check["status"] == "failed"]
    assert (result.returncode, failed[0][:5], "nvidia-smi says" in failed[0]) == (69, "GPU 0", True), failed


def test_doctor_pulls_no_image_and_says_that_it_has_tried_no_card(box):
    check = check_named("toolkit", box.launch("doctor", "absent:1", "--json"))
    assert ("no card was tried" in check["detail"], box.referee().starts) == (True, [])


def test_without_the_image_doctor_uses_that_of_an_earlier_job(box):
    box.launch(box.job(JOB))
    assert "gets exactly its card" in check_named("toolkit", box.launch("doctor", "absent:1", "--json"))["detail"]


def test_a_card_with_uncorrectable_ecc_errors_is_named_and_gets_no_job(box):
    box.describe(gpus=[card(ecc_errors={"volatile": 2}), card()])
    box.occupy(1, 20000)
    assert box.launch(box.job(JOB)).stdout.split() == box.uuids[1:]
    check = check_named("GPU 0", box.launch("doctor", "--json"))
    assert (check["status"], "uncorrectable ECC errors" in check["detail"]) == ("warning", True)


def test_an_event_before_the_engine_has_subscribed_is_not_missed(box, monkeypatch):
    labels = {"pyg-launch.version": "1", "pyg-launch.gpus": box.uuids[0]}

    def reserve_and_release():
        box.docker.remove_container(box.docker.create_container(NGC_IMAGE, "true", labels=labels))

    with closing(SlowToSubscribe(box.root / "proxy.sock", box.engine.socket, reserve_and_release)) as proxy:
        monkeypatch.setenv("DOCKER_HOST", proxy.url)
        with closing(Runtime().ledger_events(box.uuids)) as events:
            giving_up = threading.Timer(60, events.close)
            giving_up.start()
            first = next(iter(events), "no event")
            giving_up.cancel()
    assert first is None


def test_doctor_is_not_fooled_by_an_engine_that_accepts_a_request_and_gives_no_card(box):
    with rewriting(box, b'"DeviceRequests"', b'"Ignored"') as proxy:
        result = box.launch("doctor", "--json", env={"DOCKER_HOST": proxy.url})
    assert (result.returncode, check_named("toolkit", result)["status"]) == (69, "failed")
    assert "does not arrive" in check_named("toolkit", result)["detail"]


@pytest.mark.skipif(ENGINE_KIND != "docker-current", reason="only it can be asked in two ways")
def test_the_other_kind_of_request_is_tried_when_the_likelier_one_is_refused(box):
    """A hook on the caller's PATH, which the engine does not have, makes `--gpus` look likelier."""
    hook = box.job("", "bin/nvidia-container-runtime-hook")
    hook.chmod(0o755)
    # From 29.2 Docker turns `--gpus` into a CDI request by itself, so the driver that it lacks is named.
    with rewriting(box, b'"Capabilities": [["gpu"]]', b'"Driver": "absent"') as proxy:
        env = {"DOCKER_HOST": proxy.url, "PATH": f"{hook.parent}:{box.env['PATH']}"}
        assert "--gpus" in box.launch(box.job(JOB), "--dry-run", env=env).stdout
        result = box.launch(box.job(JOB), env=env)
    assert (result.returncode, result.stdout.split()) == (0, box.uuids[:1]), result.stderr


@pytest.mark.skipif(ENGINE_KIND == "docker", reason="it has no CDI")
@pytest.mark.alone
def test_a_card_that_the_cdi_specification_lacks(box):
    spec = json.loads(box.cdi_spec.read_text())
    box.cdi_spec.write_text(json.dumps(spec | {"devices": spec["devices"][1:]}))
    result = box.launch(box.job("command: echo\ngpus: {ids: [0]}"), "--json")
    assert (result.returncode, result.json["diagnosis"]["cause"]) == (69, "cdi_outdated")
    assert box.containers() == []


@pytest.mark.skipif(ENGINE_KIND == "podman", reason="it gives no warning for this")
def test_what_the_engine_discards_is_a_warning(box):
    """A rootless engine says in the same way that it has discarded the cpuset."""
    with rewriting(box, b'"NetworkMode": "bridge"', b'"NetworkMode": "host"') as proxy:
        job = box.job(JOB + "network: bridge\nports: [6006]")
        result = box.launch(job, "--json", env={"DOCKER_HOST": proxy.url})
    assert [each for each in result.json["warnings"] if "the engine says: Published ports are discarded" in each]


@pytest.mark.parametrize(
    ("key", "cause"), [("ulimits: {nofile: 2000000000}", "ulimit_refused"), ("network: absent", "network_missing")]
)
def test_a_key_that_the_engine_refuses_is_named(box, key, cause):
    result = box.launch(box.job(JOB + key), "--json")
    assert (result.returncode, result.json["error"]["kind"]) == (69, cause), result.stderr
