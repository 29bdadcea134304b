"""Each way in which the NVIDIA Container Toolkit can be set up. `make test-engines` adds the cases that need CDI."""

import re
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from tests.bench import ENGINE_KIND, card
from tests.bench.programs import REPOSITORY
from tests.bench.proxy import RewritingReplies
from tests.bench.toolkit import ToolkitBox

pytestmark = pytest.mark.skipif(ENGINE_KIND == "podman", reason="it has only CDI, which test_engines.py tries")
has_cdi = pytest.mark.skipif(ENGINE_KIND == "docker", reason="it has no CDI")

JOB = "command: nvidia-smi -L\ngpus: {ids: [0]}\n"
SWAPPED = [card(minor=1), card(minor=0)]
BY_SPECIFICATION = "--runtime nvidia" if ENGINE_KIND == "docker" else "--device nvidia.com/gpu"


@pytest.fixture
def toolkit(engine):
    with ExitStack() as stack:

        def install(**options):
            box = stack.enter_context(closing(ToolkitBox(**options)))
            box.describe(gpus=[card(), card()])
            return box

        yield install


def gets_its_card(box, **options):
    """Run a job on the first card, and return what the launcher has said."""
    result = box.launch(box.job(JOB), **options)
    assert (result.returncode, result.stdout) == (0, f"GPU 0: Stand-in (UUID: {box.uuids[0]})\n"), result.stderr
    return result.stderr


def checks(box, name):
    found = box.launch("doctor", "--json").json["checks"]
    return [f"{check['status']}: {check['detail']} {check['hint']}" for check in found if check["name"] == name]


@pytest.mark.parametrize(
    ("options", "mode", "method"),
    [
        ({}, "auto", "--gpus"),
        ({"default": "nvidia"}, "auto", "--gpus"),
        ({"hook": False}, "auto", "--runtime nvidia"),
        ({}, "cdi", BY_SPECIFICATION),
        ({"default": "nvidia"}, "cdi", BY_SPECIFICATION),
        ({}, "csv", "--runtime nvidia"),
    ],
)
def test_a_job_starts_at_the_first_try_and_doctor_says_how(toolkit, options, mode, method):
    box = toolkit(**options)
    box.set_mode(mode)
    if mode == "cdi":
        box.generate("/var/run/cdi/nvidia.yaml")
    assert "did not start" not in gets_its_card(box)
    (check,) = checks(box, "toolkit")
    assert check.startswith(f"ok: GPU 0, 1: a container that asks by {method}")


def test_the_csv_mode_on_a_host_with_one_card(toolkit):
    box = toolkit()
    box.describe(gpus=[card()])
    box.set_mode("csv")
    gets_its_card(box)


def test_a_mode_that_the_launcher_cannot_read_is_learnt_from_the_hook(toolkit):
    box = toolkit()
    box.set_mode("cdi")
    box.generate("/etc/cdi/nvidia.yaml")
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /etc/nvidia-container-runtime && exec "$@"', "-"]
    result = box.run([*hide, sys.executable, "-m", "launcher", box.job(JOB + "sweep: {seed: [1, 2, 3]}\n")])
    assert result.returncode == 0, result.stderr
    assert [start.uuids for start in box.referee().starts] == [box.uuids[:1]] * 3


def test_a_mode_that_leaves_no_way_is_named(toolkit):
    box = toolkit(runtime=False)
    box.set_mode("csv")
    result = box.launch(box.job(JOB), "--json")
    assert (result.returncode, result.json["diagnosis"]["cause"]) == (69, "toolkit_mode")
    assert "nvidia-ctk runtime configure" in checks(box, "toolkit")[0]


@pytest.mark.parametrize("naming", [("index", "uuid"), ("index",)], ids=["1.15", "1.14"])
def test_a_job_gets_its_card_when_the_specification_that_wins_has_swapped_minor_numbers(toolkit, naming):
    box = toolkit(default="nvidia")
    box.set_mode("cdi")
    box.generate("/var/run/cdi/nvidia.yaml", naming=naming)
    box.describe(gpus=SWAPPED)
    box.generate("/etc/cdi/nvidia.yaml", naming=naming)
    gets_its_card(box)
    assert checks(box, "toolkit")[0].startswith("ok: GPU 0, 1")


def test_doctor_names_the_specification_that_is_out_of_date(toolkit):
    box = toolkit()
    box.set_mode("cdi")
    box.generate("/var/run/cdi/nvidia.yaml")
    box.describe(gpus=SWAPPED)
    assert checks(box, "CDI")[0].endswith("--output=/var/run/cdi/nvidia.yaml")


def test_a_job_does_not_start_where_it_could_only_get_another_card(toolkit):
    box = toolkit()
    box.set_mode("cdi")
    box.generate("/var/run/cdi/nvidia.yaml")
    box.describe(gpus=[card(minor=2), card(minor=0)])
    result = box.launch(box.job(JOB), "--json")
    assert (result.returncode, result.json["error"]["kind"], box.referee().starts) == (69, "cdi_outdated", [])
    assert "--output=/var/run/cdi/nvidia.yaml" in result.json["error"]["hint"]
    assert [check.split(":")[:2] for check in checks(box, "toolkit")] == [["failed", " GPU 0"], ["ok", " GPU 1"]]


@has_cdi
def test_doctor_finds_swapped_cards_in_a_specification_that_it_cannot_read(toolkit):
    box = toolkit(hook=False, runtime=False)
    box.generate("/var/run/cdi/nvidia.yaml")
    box.describe(gpus=SWAPPED)
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /run/cdi && exec "$@"', "-"]
    result = box.run([*hide, sys.executable, "-m", "launcher", "doctor"])
    assert (result.returncode, result.stdout.count("the container gets another card")) == (69, 2), result.stdout


def test_a_card_that_the_runtime_does_not_find(toolkit):
    box = toolkit(hook=False)
    box.tell_runtime(naming=["index"])
    result = box.launch(box.job(JOB), "--json")
    assert (result.returncode, result.json["diagnosis"]["cause"]) == (69, "gpu_unknown")


def test_under_systemd_the_engine_itself_allows_the_cards_nodes(toolkit):
    """No driver answers at these nodes, so opening one that is allowed says "No such device"."""
    box = toolkit()
    box.describe(gpus=SWAPPED)
    job = box.job("command: cat /dev/nvidia* || true\ngpus: {ids: [0]}")
    assert "'/dev/nvidia1': Operation not permitted" in box.launch(job).stderr
    with closing(RewritingReplies(box.root / "proxy.sock", box.engine.socket, b'"cgroupfs"', b'"systemd"')) as proxy:
        env = {"DOCKER_HOST": proxy.url}
        opened = re.findall(r"'/dev/(.*)': (No such device|Operation)", box.launch(job, env=env).stderr)
        assert opened == [("nvidia1", "No such device"), ("nvidiactl", "No such device")]
        assert "--device=/dev/nvidia1 " in box.launch(job, "--dry-run", env=env).stdout.replace("\n", " ")
        assert box.launch("doctor", env=env).returncode == 0


def test_the_checks_for_real_cards_pass_on_the_stand_ins(toolkit):
    box = toolkit()
    box.generate("/etc/cdi/nvidia.yaml")
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "tests/gpu/test_requests.py", "-k", "not cuda"]
    result = box.run(command, cwd=REPOSITORY, stderr=subprocess.STDOUT)
    assert result.returncode == 0, result.stdout
    assert len(box.referee().starts) >= 4
