"""Shares that hold, with the guard in a real container and without it."""

import json
import re

import pytest

from tests.bench import A100, OTHER_USER, until
from tests.bench.runs import HOLD, detach, history, release, running_container
from tests.bench.torch_jobs import STAND_IN_TORCH, script

NEIGHBOUR = f"command: {HOLD}; gpu-alloc 25600\ngpus: {{memory: 30GiB}}"


@pytest.fixture
def box(box):
    box.describe(gpus=[A100])
    return box


@pytest.fixture
def torch_job(box, cpu_image):
    """Writes a job for the CPU image's Python, whose own PYTHONPATH puts the stand-in before the real torch."""

    def write(text, name="torch", version="2.1", **keys):
        box.job(script(text), f"{name}_job.py")
        job = {"image": "pyg-launch-cpu", "command": f"python {name}_job.py", "gpus": {"memory": "4GiB"}}
        job |= {"mounts": [f"{STAND_IN_TORCH}:/stand-in:ro"], "env": {"PYTHONPATH": "/stand-in"}}
        job["env"]["STAND_IN_TORCH"] = version
        return box.job(json.dumps(job | keys), f"{name}.yaml")

    return write


def ended(box, *ids):
    return box.launch("wait", *ids, "--json").json


def at_step(box, run_id, name):
    until(lambda: name in box.launch("logs", run_id).stdout, 90)


@pytest.mark.parametrize("version", ["2.1", "2.3", "newest"])
def test_with_the_guard_the_greedy_job_fails_by_itself_and_is_told_what_to_ask_for(box, torch_job, version):
    neighbour = detach(box, box.job(NEIGHBOUR))
    running_container(box)
    greedy = box.launch(torch_job("held = take(6000); take(29_000)", version=version, user="1234:1234"), "--json")
    assert (greedy.returncode, greedy.json["diagnosis"]["cause"]) == (1, "over_share"), greedy.stderr
    assert greedy.json["peak_tensor_memory_mib"] == 6000
    for words in ("limit of 9.4 GiB", neighbour):
        assert words in greedy.json["diagnosis"]["hint"]
    # Which of the two depends on whether a sample has measured its context.
    assert re.search("memory: (39680|39936)MiB", greedy.json["diagnosis"]["hint"])
    release(box)
    assert (ended(box, neighbour)["state"], box.referee().refused) == ("succeeded", [])
    assert not (history(box).file.parents[2] / "runs" / greedy.json["id"] / "guard").exists()


CAUGHT = "try:\n    take(12_000)\nexcept RuntimeError as error:\n    print(error, file=sys.stderr)\n"


@pytest.mark.parametrize(
    ("text", "cause", "said"),
    [
        ("held = take(3000); take(7000)", "over_share", "limit of 9.4 GiB"),
        ("os.environ['STAND_IN_TORCHSCRIPT'] = '1'; held = take(9000); take(500)", "over_share", "limit of 9.4 GiB"),
        ("torch.cuda.set_per_process_memory_fraction(0.05); take(2500)", "cuda_oom", "allowed 2 GiB by the job's own"),
        ("take(1); take(50_000)", "cuda_oom", "asked for 48.8 GiB"),
        (f"{CAUGHT}raise RuntimeError('CUDA error: out of memory')", "cuda_oom", "ran out of memory"),
        (f"{CAUGHT}raise KeyError('y')", None, ""),
    ],
    ids=["by what it held", "in TorchScript", "its own cap", "beyond the card", "caught, then full", "caught"],
)
def test_only_an_error_at_our_cap_is_over_share_and_no_neighbour_is_blamed(box, torch_job, text, cause, said):
    detach(box, box.job(NEIGHBOUR))
    running_container(box)
    record = box.launch(torch_job(text, version="2.3"), "--json").json
    diagnosis = record["diagnosis"] or {"cause": None, "hint": ""}
    assert (record["state"], record["attempts"], diagnosis["cause"]) == ("failed", 1, cause)
    assert said in diagnosis["hint"]


def test_without_the_guard_the_greedy_job_is_stopped_once_it_cuts_into_a_promise(box):
    neighbour = detach(box, box.job(NEIGHBOUR), user=OTHER_USER)
    running_container(box)
    greedy = box.launch(
        box.job(
            "command: gpu-alloc 9000; sleep 1.5; echo on; gpu-alloc 35000; sleep 99\ngpus: {memory: 4GiB}",
            "greedy.yaml",
        ),
        "--json",
    )
    assert (greedy.json["state"], greedy.json["diagnosis"]["cause"]) == ("failed", "over_share"), greedy.stderr
    assert "\non\n" in greedy.stderr
    assert neighbour in greedy.json["diagnosis"]["hint"]
    release(box)
    assert box.launch("wait", neighbour, "--json", user=OTHER_USER).json["attempts"] == 1


def test_a_victim_is_told_whose_it_was_and_is_tried_again(box):
    victim = detach(
        box,
        box.job(
            "command: until [ -e /workspace/data/taken ]; do sleep 0.01; done; gpu-alloc 25600\ngpus: {memory: 30GiB}"
        ),
    )
    running_container(box)
    script = "trap 'sleep 1; exit 143' TERM; gpu-alloc 35000; touch /workspace/data/taken; sleep 99 & wait"
    text = f"command: {script}\ngpus: {{memory: 4GiB}}"
    greedy = detach(box, box.job(text, "greedy.yaml"))
    victim, greedy = ended(box, victim, greedy)
    assert (victim["state"], victim["attempts"], victim["gpu_memory_mib"]) == ("succeeded", 2, 30 * 1024)
    told = victim["attempt_results"][0]["diagnosis"]["hint"]
    assert f"greedy ({greedy['id']}, root, holding 34.2 GiB with a share of 4 GiB)" in told
    assert "gpus.memory" not in told
    assert greedy["diagnosis"]["cause"] == "over_share"


def test_auto_learns_from_the_tensors_and_the_job_then_fits_under_stop_overgrown(box, torch_job):
    job = torch_job("for _ in range(15):\n    batches()\n    time.sleep(0.1)", gpus={"memory": "auto"})
    first = box.launch(job, "--json").json
    assert (first["peak_gpu_memory_mib"], first["peak_tensor_memory_mib"]) == (7642 + 740, 2193)
    box.config.write_text("stop_overgrown: true")
    second = box.launch(job, "--json").json
    assert (second["state"], second["attempts"], second["gpu_memory_mib"], second["warnings"]) == (
        "succeeded",
        1,
        4352,
        first["warnings"],
    )


def test_auto_sees_a_spike_and_guard_false_leaves_the_guard_out(box, torch_job):
    job = torch_job("take(9216); torch.cuda.empty_cache(); print(os.environ['PYTHONPATH'])", gpus={"memory": "auto"})
    assert box.launch(job, "--json").json["peak_tensor_memory_mib"] == 9216
    assert box.launch(job, "--json").json["gpu_memory_mib"] > 9216 + 740
    assert box.launch(job, "--set", "guard=false").stdout == "/stand-in\n"


def test_a_cache_that_keeps_a_waiter_off_the_card_is_given_back(box, torch_job):
    cached = detach(
        box,
        torch_job("batches(); print('cached')\nwhile not os.path.exists('go'):\n    batches()\n    time.sleep(0.05)"),
    )
    at_step(box, cached, "cached")
    waiter = box.launch(box.job("command: gpu-alloc 34000; sleep 1\ngpus: {memory: 34000MiB}"), "--wait", "1m")
    assert (waiter.returncode, "waiting for" in waiter.stderr) == (0, True), waiter.stderr
    release(box)
    record = ended(box, cached)
    assert (record["state"], [each for each in record["warnings"] if "outgrown" in each]) == ("succeeded", [])


@pytest.mark.usefixtures("cpu_image")
def test_the_guard_is_harmless_to_the_real_torch_under_torchrun_with_loader_workers(box):
    text = """
        import sys, torch
        assert sys.modules["pyg_launch_guard.hooks"] and "/.pyg-launch" not in sys.path
        print(sum(torch.utils.data.DataLoader(range(5), num_workers=1)).item())
    """
    box.job(text, "train.py")
    result = box.launch(
        box.job("image: pyg-launch-cpu\ncommand: python train.py\ntorchrun: true\ngpus: {memory: 4GiB}"), "--verbose"
    )
    assert (result.returncode, result.stdout, "in the job:" in result.stderr) == (0, "10\n", False), result.stderr


def test_the_images_pythonpath_is_kept(box):
    job = box.job(f"image: {box.image(env={'PYTHONPATH': '/own'})}\ncommand: echo $PYTHONPATH")
    assert box.launch(job).stdout == "/.pyg-launch:/own\n"


def test_after_the_first_large_run_of_a_sweep_none_gets_the_small_share(box):
    box.describe(gpus=[A100] * 3)
    job = box.job("""
        command: gpu-alloc ${{ mib }} && sleep 0.7
        gpus: {memory: auto}
        sweep: {mib: [1000, 25000], seed: [0, 1, 2, 3]}
    """)
    first, again = ([run["gpu_memory_mib"] for run in box.launch(job, "--json").json["runs"]] for _ in range(2))
    assert (first[0], first[4:]) == (None, [1792, 28_160, 28_160, 28_160])
    assert again == [1792] * 4 + [28_160] * 4


def test_auto_says_why_it_learns_nothing_where_every_trial_has_its_own_name(box):
    job = box.job("command: gpu-alloc 1000; sleep 0.7\ngpus: {memory: auto}")
    said = ["only from runs of the same `name`" in box.launch(job, "--set", f"name=trial-{n}").stderr for n in (1, 2)]
    assert said == [False, True]
