"""Shares on a real card, with the real torch. They need one card that is idle, and they take it for some minutes."""

import pytest

from tests.bench import until
from tests.gpu.conftest import TAKE

TRAIN = """
    import sys, time, torch
    from torch_geometric.nn import GCN, GraphSAGE

    torch.manual_seed(0)
    is_light = sys.argv[1] == "light"
    features = 1433 if is_light else 128
    model = (GCN(features, 16, 2, 7) if is_light else GraphSAGE(features, 256, 3, 7)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    end = time.time() + 30
    while time.time() < end:
        nodes, degree = (2708, 4) if is_light else (int(torch.randint(20_000, 120_000, ())), 12)
        x, edges = torch.randn(nodes, features, device="cuda"), torch.randint(nodes, (2, nodes * degree), device="cuda")
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x, edges), torch.randint(7, (nodes,), device="cuda"))
        loss.backward()
        optimizer.step()
        loss.item()
"""
AWAIT_GO = "while not os.path.exists('go'): time.sleep(0.1)\n"
COMPILED = f"""{TAKE}
double, x = torch.compile(lambda x: 2 * x + 1), torch.ones(8, device="cuda")
assert all(double(x).sum() == 24 for _ in range(1000))
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = x + 1
    time.sleep(2)
graph.replay()
assert y.sum() == 16
take(4096)
"""
CAUGHT = "try:\n    take(4096)\nexcept torch.cuda.OutOfMemoryError as error:\n    print(error)\n"

pytestmark = pytest.mark.timeout(3600)


@pytest.mark.parametrize("guard", [True, False])
def test_the_greedy_job_is_the_one_that_fails(card, guard):
    script = f"{TAKE}open('there', 'w')\n{AWAIT_GO}take({card.mib // 3})"
    neighbour = card.start("neighbour", script, f"{card.mib // 2}MiB")
    until((card.dir / "there").exists, 1800)
    greedy = card.run("greedy", f"{TAKE}held = take({card.mib * 7 // 8}); time.sleep(60)", "2GiB", guard=guard)
    (card.dir / "go").touch()
    assert (greedy["state"], greedy["attempts"], greedy["diagnosis"]["cause"]) == ("failed", 1, "over_share")
    assert ("torch asked for" in greedy["diagnosis"]["hint"]) == guard
    assert card.launch("wait", neighbour)["state"] == "succeeded"


@pytest.mark.parametrize(
    ("script", "cause", "said"),
    [
        ("held = [take(1536), take(1536)]", "over_share", "torch asked for another 1.5 GiB"),
        ("torch.cuda.set_per_process_memory_fraction(0.001); take(1024)", "cuda_oom", "by the job's own"),
        (f"{CAUGHT}raise KeyError('y')", None, ""),
    ],
    ids=["our cap", "its own cap", "caught"],
)
def test_the_guard_says_whose_limit_was_hit(card, script, cause, said):
    card.config.write_text("stop_overgrown: true")
    record = card.run("capped", TAKE + script, "3GiB")
    diagnosis = record["diagnosis"] or {"cause": None, "hint": ""}
    assert (record["state"], diagnosis["cause"]) == ("failed", cause)
    assert said in diagnosis["hint"]


def test_auto_learns_from_the_tensors_and_the_job_then_fits_under_stop_overgrown(card):
    first = card.run("batches", TRAIN, "auto", "batches")
    card.config.write_text("stop_overgrown: true")
    second = card.run("batches", TRAIN, "auto", "batches")
    assert (second["state"], second["attempts"]) == ("succeeded", 1)
    assert first["peak_tensor_memory_mib"] < second["gpu_memory_mib"] <= 4352 < first["peak_gpu_memory_mib"]


def test_a_spike_is_seen(card):
    record = card.run("spike", f"{TAKE}take(9216); torch.cuda.empty_cache()", "auto")
    assert record["peak_tensor_memory_mib"] == 9216 < record["needed_gpu_memory_mib"]


def test_light_and_busy_jobs_are_told_apart_and_busy_runs_are_not_stacked(card):
    light = card.run("light", TRAIN, "2GiB", "light")
    first, second = card.run("busy", TRAIN, "5GiB", "batches", sweep={"seed": [0, 1]})["runs"]
    assert light["gpu_busy_percent"] < 40 < first["gpu_busy_percent"]
    assert second["started_at"] > first["finished_at"]


def test_a_cache_is_given_back_to_a_waiter_and_the_job_goes_on(card):
    unit = card.mib // 20
    grow = f"for step in range(10): take({unit} + 64 * step)"  # No block fits the next, so all stay in the cache.
    script = f"{TAKE}{grow}\nopen('there', 'w')\n{AWAIT_GO}take({unit})"
    cached = card.start("cached", script, f"{unit + 2560}MiB")
    until((card.dir / "there").exists, 1800)
    waiter = card.run("waiter", f"{TAKE}take({card.mib // 2})", f"{card.mib * 5 // 8}MiB")
    (card.dir / "go").touch()
    assert (waiter["state"], card.launch("wait", cached)["state"]) == ("succeeded", "succeeded")


def test_the_guard_stays_at_work_through_compiled_code_and_a_cuda_graph(card):
    card.config.write_text("stop_overgrown: true")
    record = card.run("compiled", COMPILED, "3GiB")
    assert "torch asked for another 4 GiB" in record["diagnosis"]["hint"]
