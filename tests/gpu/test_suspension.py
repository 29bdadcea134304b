"""Suspension with the real driver. They need one card that is idle."""

import pytest

from launcher.host.nvml import Driver
from launcher.suspension.checks import host_problem, partial_host_problem
from tests.bench import until
from tests.gpu.conftest import TAKE

pytestmark = pytest.mark.timeout(3600)

TRAIN = """
    import hashlib, json, os, time, torch
    from torch_geometric.nn import GraphSAGE

    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    model = GraphSAGE(128, 256, 3, 7).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(200):
        x, edges = torch.randn(50_000, 128, device="cuda"), torch.randint(50_000, (2, 400_000), device="cuda")
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x, edges), torch.randint(7, (50_000,), device="cuda")).backward()
        optimizer.step()
        if step == 10:
            open("there", "w")
        time.sleep(0.05)
    weights = b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters())
    json.dump({"weights": hashlib.sha256(weights).hexdigest()}, open("/workspace/output/metrics.json", "w"))
"""
HOLDS = f"""{TAKE}
held = take(256)
open("there", "w")
while not os.path.exists("go"): time.sleep(0.1)
take(256)
"""
MANAGED = f"""{TAKE}
import ctypes
take(1)
pointer, cuda = ctypes.c_void_p(), ctypes.CDLL("libcuda.so.1")
assert cuda.cuMemAllocManaged(ctypes.byref(pointer), ctypes.c_size_t(256 << 20), 1) == 0
open("there", "w")
while not os.path.exists("go"): time.sleep(0.1)
take(1)
"""


@pytest.fixture(scope="module")
def problem():
    """Why this host cannot suspend a job with one card, if it cannot."""
    host = Driver().read()
    return host_problem(host) or partial_host_problem(host)


@pytest.fixture
def _can_suspend(problem):
    if problem:
        pytest.skip(f"this host cannot suspend the job: {problem}")


def test_a_job_is_suspended_or_told_why_not_and_goes_on(card, problem):
    job = card.start("holds", HOLDS, "2GiB")
    until((card.dir / "there").exists, 1800)
    answer = card.launch("suspend", job)
    if problem:
        assert problem in answer["error"]["message"]
    else:
        assert (answer.get("phase"), card.launch("resume", job).get("phase")) == ("suspended", "running"), answer
    (card.dir / "go").touch()
    record = card.launch("wait", job)
    assert (record["state"], record["attempts"]) == ("succeeded", 1)


@pytest.mark.usefixtures("_can_suspend")
def test_a_training_that_gave_its_card_away_ends_with_the_same_weights(card):
    undisturbed = card.run("train", TRAIN, "8GiB")
    (card.dir / "there").unlink()
    job = card.start("train", TRAIN, "8GiB")
    until((card.dir / "there").exists, 600)
    assert card.launch("suspend", job).get("phase") == "suspended"
    other = card.run("other", f"{TAKE}take({card.mib - 2048})", f"{card.mib}MiB")
    assert card.launch("resume", job)["phase"] == "running"
    record = card.launch("wait", job)
    assert (other["state"], record["attempts"], record["metrics"]) == ("succeeded", 1, undisturbed["metrics"])


@pytest.mark.usefixtures("_can_suspend")
def test_a_job_with_managed_memory_is_refused_and_unharmed(card):
    job = card.start("managed", MANAGED, "2GiB")
    until((card.dir / "there").exists, 1800)
    assert "managed memory" in card.launch("suspend", job)["error"]["message"]
    (card.dir / "go").touch()
    assert card.launch("wait", job)["state"] == "succeeded"
