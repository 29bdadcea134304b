"""The CPU image, as a uid that it has never heard of and with no network beyond its own loopback."""

import json
import shlex

import pytest
from testcontainers.core.config import testcontainers_config
from testcontainers.core.container import DockerContainer

IMAGE = "pyg-launch-cpu"

pytestmark = pytest.mark.usefixtures("cpu_image")
CORA_PARTS = ["allx", "ally", "graph", "test.index", "tx", "ty", "x", "y"]


@pytest.fixture
def sh(engine, monkeypatch):
    """Run bash commands in one fresh container, and return their output."""
    monkeypatch.setenv("DOCKER_HOST", engine.url)
    # Ryuk is an image from a public registry, and needs a bridge network.
    monkeypatch.setattr(testcontainers_config, "ryuk_disabled", True)
    container = DockerContainer(IMAGE, command="sleep infinity", user="4321:4321", network_mode="none")

    def run(command):
        code, output = container.exec(["timeout", "200", "bash", "-ec", command])
        assert code == 0, output.decode()
        return output.decode()

    with container:
        yield run


def serve(sh, command, url):
    """Start a server in the container, and return its first answer."""
    get = shlex.quote(f"import urllib.request as r; print(r.urlopen({url!r}).read().decode())")
    return sh(f"""
        {command} >/tmp/server.log 2>&1 &
        until python -c {get} 2>/dev/null; do
            kill -0 $! || {{ cat /tmp/server.log; exit 1; }}
            sleep 0.3
        done""")


def test_has_the_layout_and_commands_of_nvidias_image(sh):
    assert sh("pwd; ls examples").split() == ["/workspace", "gcn.py"]
    assert sh("touch data/a output/b; stat -c %u data/a output/b").split() == ["4321", "4321"]
    assert sh("type -t python pip torchrun").split() == ["file"] * 3


def test_offline_it_learns_a_generated_graph_says_so_and_caches_nothing(sh):
    output = sh("LAUNCH_OUTPUT_DIR=output python examples/gcn.py --epochs 40")
    metrics = json.loads(sh("cat output/metrics.json"))

    assert "GENERATED graph" in output
    assert "Dataset: generated, Device: cpu" in output
    assert (metrics["dataset"], metrics["device"]) == ("generated", "cpu")
    assert metrics["test_accuracy"] > 0.79
    last = output.splitlines()[-1]
    assert last.startswith("Epoch: 040, ")
    assert last.endswith(f"Test: {metrics['test_accuracy']:.4f}")
    assert sh("ls -A data") == ""


def test_a_download_reaches_the_cache_whole_or_not_at_all(sh):
    sh("mkdir /tmp/whole /tmp/broken")
    sh(f"for part in {' '.join(CORA_PARTS)}; do echo $part | tee /tmp/{{whole,broken}}/ind.cora.$part; done")
    sh("rm /tmp/broken/ind.cora.test.index")
    serve(sh, "python -m http.server --bind 127.0.0.1 --directory /tmp 8000", "http://127.0.0.1:8000")
    script = """
import os, gcn
gcn.CORA_URL = "http://127.0.0.1:8000/broken"
print(gcn.load_graph().name, os.listdir("/workspace/data"))
gcn.CORA_URL = "http://127.0.0.1:8000/whole"
gcn.download_cora()
"""

    output = sh(f"cd examples; python -c {shlex.quote(script)}")

    assert "404" in output
    assert output.splitlines()[-1] == "generated []"
    assert sh("ls -A data/Planetoid/Cora").split() == ["raw"]
    assert sh("cat data/Planetoid/Cora/raw/*").split() == CORA_PARTS
