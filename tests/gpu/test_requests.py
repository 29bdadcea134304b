"""Each way of asking for a GPU that this host offers, on its real cards and toolkit.

They need the image that $TEST_IMAGE names, by default NGC's 23.11. A way that the host does not offer is skipped.
"""

import os
import stat

import pytest

from launcher.errors import LaunchError
from launcher.host.nvml import Driver
from launcher.job.keys import image_reference
from launcher.runtime.docker import Runtime
from launcher.runtime.gpu_access import GpuMethod
from launcher.runtime.gpu_proof import GpuProof
from launcher.runtime.request import OneShotRequest
from launcher.values import replace

IMAGE = image_reference(os.environ.get("TEST_IMAGE") or "23.11")
KERNEL = "import torch; print(torch.cuda.device_count(), torch.ones(8, device='cuda').sum().item())"


@pytest.fixture(scope="module")
def host():
    host = Driver().read()
    if not host.gpus:
        pytest.fail("These tests need an NVIDIA GPU, and this machine has none.", pytrace=False)
    return host


@pytest.fixture(scope="module")
def cards(host):
    return [gpu for gpu in host.gpus if not gpu.fault]


@pytest.fixture
def runtime():
    runtime = Runtime.on_this_host()
    if not runtime.find_image(IMAGE):
        pytest.fail(f"These tests need an image: docker pull {IMAGE}", pytrace=False)
    return runtime


@pytest.fixture(params=GpuMethod, ids=lambda method: method.name)
def access(request, runtime, cards):
    for access in runtime.gpu_accesses():
        if access.method is request.param:
            try:
                runtime.run_once(OneShotRequest(IMAGE, ("true",), gpus=access.request(cards[:1])))
            except LaunchError as error:
                if error.kind not in ("toolkit_missing", "toolkit_mode") and " is next" not in error.message:
                    raise
                pytest.skip(error.message)
            return access
    return pytest.skip(f"this host does not offer {request.param.value}")


def test_some_way_gives_each_card_to_a_job(runtime, host, cards):
    proof = GpuProof(runtime, IMAGE, host)
    assert len([proof.prove_as_a_job(gpu) for gpu in cards]) == len(cards) > 0


def test_a_container_gets_exactly_the_cards_that_it_asks_for(runtime, host, cards, access):
    proof = GpuProof(runtime, IMAGE, host)
    for wanted in [*([gpu] for gpu in cards), cards]:
        proof.prove(access.request(wanted))


def test_naming_the_device_nodes_does_no_harm(runtime, host, cards, access):
    GpuProof(runtime, IMAGE, host).prove(replace(access, adds_nodes=True).request(cards[-1:]))


def test_a_container_that_asks_for_no_card_gets_none(runtime):
    code, listed = runtime.run_once(OneShotRequest(IMAGE, ("ls", "/dev")))
    assert (code, "nvidia" in listed) == (0, False), listed


def test_the_device_nodes_that_nvml_names_exist(host, cards):
    if host.wsl:
        pytest.skip("WSL has one node for all cards")
    for gpu in cards:
        node = os.stat(gpu.device_nodes[0])
        assert (stat.S_ISCHR(node.st_mode), f"/dev/nvidia{os.minor(node.st_rdev)}") == (True, gpu.device_nodes[0])


def test_cuda_runs_on_the_card_by_its_uuid(runtime, cards, access):
    idle = [gpu for gpu in cards if not gpu.processes]
    assert idle, "This test needs an idle card."
    command = ("env", f"CUDA_VISIBLE_DEVICES={idle[-1].uuid}", "python", "-c", KERNEL)
    code, output = runtime.run_once(OneShotRequest(IMAGE, command, gpus=access.request(idle[-1:])))
    assert (code, output.splitlines()[-1]) == (0, "1 8.0"), output
