"""Jobs on real cards, through `launch` and this machine's own engine: `pytest tests/gpu`.

They queue like any job. $TEST_IMAGE names the image, by default 23.11; it is pulled if need be.
"""

import json
import os
import subprocess
import sys

import pytest

IMAGE = os.environ.get("TEST_IMAGE") or "23.11"
ALLOCATION_MIB = 1024
# CUDA's own answer, since torch has told UUIDs only from 2.5 on.
NOTE_UUIDS = """
import ctypes, uuid
cuda = ctypes.CDLL("libcuda.so.1")
count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for number in range(count.value):
    assert cuda.cuDeviceGet(ctypes.byref(device), number) == cuda.cuDeviceGetUuid(raw, device) == 0
    metrics[str(number)] = f"GPU-{uuid.UUID(bytes=raw.raw)}"
"""

pytestmark = pytest.mark.timeout(3600)


def launch(*words):
    command = [sys.executable, "-m", "launcher", *map(str, words), "--json"]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        pytest.fail(f"launch {words[0]} gave {result.returncode}: {result.stdout}", pytrace=False)
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def uuids():
    whole = [gpu["uuid"] for gpu in launch("check", IMAGE)["gpus"] if gpu["ok"] and gpu["uuid"].startswith("GPU-")]
    assert whole, "These tests need a working card that is not split by MIG."
    return whole


@pytest.fixture
def run(tmp_path):
    """Runs a script that fills `metrics`, and returns the record."""

    def run(script, gpus):
        save = "json.dump(metrics, open('/workspace/output/metrics.json', 'w'))"
        (tmp_path / "check.py").write_text(f"import json\nmetrics = {{}}\n{script}\n{save}\n")
        job = {"image": IMAGE, "command": "python check.py", "gpus": gpus, "timeout": "5m"}
        (tmp_path / "check.yaml").write_text(json.dumps(job))
        return launch("run", tmp_path / "check.yaml", "--require-gpu", "--wait", "20m")

    return run


def test_the_doctors_probe_runs_a_kernel():
    checks = {check["name"]: check["status"] for check in launch("doctor", IMAGE, "--probe")["checks"]}
    assert checks["probe"] == "ok"


def test_the_job_sees_its_cards_in_the_order_asked_for(run, uuids):
    backwards = uuids[::-1][:2]
    record = run(NOTE_UUIDS, {"ids": backwards, "count": len(backwards), "memory": "1GiB"})
    assert list(record["metrics"].values()) == [gpu["uuid"] for gpu in record["gpus"]] == backwards


def test_a_job_without_gpus_sees_none(run, uuids):
    record = run("import torch; metrics['count'] = torch.cuda.device_count()", 0)
    assert record["metrics"] == {"count": 0}


def test_the_peak_grows_by_a_known_allocation(run, uuids):
    """The difference of two runs leaves out CUDA's context, whose size is the card's and the image's."""
    script = "import time, torch; held = torch.empty({} << 20, dtype=torch.uint8, device='cuda'); time.sleep(3)"
    gpus = {"ids": uuids[:1], "memory": "3GiB"}
    small, large = (run(script.format(mib), gpus)["peak_gpu_memory_mib"] for mib in (64, 64 + ALLOCATION_MIB))
    assert None not in (small, large), "NVML does not show the job's processes, as in a container."
    assert large - small == pytest.approx(ALLOCATION_MIB, abs=64)


@pytest.mark.parametrize("check", ["is_available", "device_count"])
@pytest.mark.parametrize(
    ("visible", "code", "cause"), [("0", 0, None), ("99", 78, "driver"), ("", 0, None)], ids=["there", "lost", "hidden"]
)
def test_a_script_that_loses_its_card_fails_instead_of_using_the_cpu(card, check, visible, code, cause):
    script = f"import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '{visible}'\nimport torch\ntorch.cuda.{check}()"
    record = card.run("fallback", script, "2GiB")
    assert (record["exit_code"], record["diagnosis"] and record["diagnosis"]["cause"]) == (code, cause)
