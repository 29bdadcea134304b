"""Shares on a real card, with the real torch. They need one card that is idle, and they take it for some minutes."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests.bench import until

IMAGE = os.environ.get("TEST_IMAGE") or "23.11"
TAKE = "import os, time, torch\ndef take(mib): return torch.empty(mib << 20, dtype=torch.uint8, device='cuda')\n"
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

pytestmark = pytest.mark.timeout(3600)


class Card:
    """Submits jobs to one idle card, with settings of the test's own."""

    def __init__(self, folder):
        self.dir, self.config, self._ids = folder, folder / "config.yaml", []
        self.config.write_text("{}")
        idle = [gpu for gpu in self.launch("status")["gpus"] if gpu["idle"] and gpu["uuid"].startswith("GPU-")]
        assert idle, "These tests need an idle card that is not split by MIG."
        self.uuid, self.mib = idle[0]["uuid"], idle[0]["available_mib"]

    def launch(self, *words):
        command = [sys.executable, "-m", "launcher", *map(str, words), "--json"]
        env = os.environ | {"LAUNCH_CONFIG": str(self.config)}
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, env=env).stdout)

    def start(self, name, script, memory, *args, **keys):
        (self.dir / f"{name}_job.py").write_text(textwrap.dedent(script))
        job = {"image": IMAGE, "command": ["python", f"{name}_job.py", *args], "timeout": "10m", **keys}
        (self.dir / f"{name}.yaml").write_text(json.dumps(job | {"gpus": {"ids": [self.uuid], "memory": memory}}))
        record = self.launch("run", self.dir / f"{name}.yaml", "--require-gpu", "--wait", "20m", "--detach")
        self._ids.append(record["id"])
        return record["id"]

    def run(self, *arguments, **keys):
        return self.launch("wait", self.start(*arguments, **keys))

    def close(self):
        if self._ids:
            self.launch("cancel", *self._ids)


@pytest.fixture
def card(tmp_path):
    card = Card(tmp_path)
    yield card
    card.close()


@pytest.mark.parametrize("guard", [True, False])
def test_the_greedy_job_is_the_one_that_fails(card, guard):
    script = f"{TAKE}open('there', 'w')\nwhile not os.path.exists('go'): time.sleep(0.1)\ntake({card.mib // 3})"
    neighbour = card.start("neighbour", script, f"{card.mib // 2}MiB")
    until((card.dir / "there").exists, 1800)
    greedy = card.run("greedy", f"{TAKE}held = take({card.mib * 7 // 8}); time.sleep(60)", "2GiB", guard=guard)
    (card.dir / "go").touch()
    assert (greedy["state"], greedy["diagnosis"]["cause"]) == ("failed", "over_share")
    assert ("torch asked for" in greedy["diagnosis"]["hint"]) == guard
    assert card.launch("wait", neighbour)["state"] == "succeeded"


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
