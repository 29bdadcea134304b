import re
import socket
import subprocess
import sys
from pathlib import Path

import docker
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.diagnosis import (
    RETRYABLE,
    Evidence,
    diagnose,
    diagnose_engine,
    engine,
    last_oom,
    signatures,
)
from launcher.host import Gpu, Host
from launcher.values import replace

A100 = Gpu(2, "GPU-a", "A100", (8, 0), 40960, 3000)
JOB = Evidence(gpus=(A100,), data_dir="/srv/datasets", image="lab/gnn:1", host=Host("470.82.01"))

OOM = (
    "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacty "
    "of 40.00 GiB of which 1.50 GiB is free. Process 77 has 28.00 GiB memory in use. Including non-PyTorch "
    "memory, this process has 10.50 GiB memory in use. Of the allocated memory 9.00 GiB is allocated by "
    "PyTorch, and 512.00 MiB is reserved by PyTorch but unallocated."
)
COMPLAINT = (
    "ERROR: This container was built for NVIDIA Driver Release 545.23 or later, but\n"
    "       version 470.82.01 was detected and compatibility mode is UNAVAILABLE.\n"
)
NVML_GONE = "Failed to initialize NVML: Unknown Error\n"
NCCL_SHM = "box:9:9 [0] NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a (size 9637888)\n"
TRAINING = "".join(f"Epoch: {epoch:03}, Loss: 0.5\n" for epoch in range(3))


def oom_needed_mib(output):
    oom = last_oom(output)
    return oom.needed_mib if oom else None


def traceback(error, file="train.py", function="<module>", prefix=""):
    text = f'Traceback (most recent call last):\n  File "{file}", line 9, in {function}\n    go()\n{error}\n'
    return "".join(prefix + line for line in text.splitlines(keepends=True))


TORCHRUN = "E0101 10:00:00.0 7 torch/distributed/elastic/multiprocessing/api.py:1002] failed\n" + traceback(
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n=====\ntrain.py FAILED\n-----\n"
    "Failures:\n" + "".join(f"[{rank}]:\n  rank      : {rank}\n  exitcode  : 1\n" for rank in range(32))
)
PEER = traceback("RuntimeError: [pair.cc:553] Connection closed by peer [127.0.0.1]:2", prefix="[rank0]: ")
SPAWN = traceback("torch.multiprocessing.spawn.ProcessRaisedException: \n\n-- Process 1 terminated with an error:")


def explain(output, **evidence):
    return diagnose(replace(JOB, output=output, **evidence))


def cause(output, **evidence):
    diagnosis = explain(output, **evidence)
    return diagnosis and diagnosis.cause


FAILURES = [
    (traceback(OOM), "cuda_oom", "neighbour sampling"),
    (traceback(OOM, "/lib/torch/serialization.py"), "cuda_oom", "map_location"),
    (traceback("RuntimeError: CUDA error: out of memory"), "cuda_oom", "2.9 GiB free"),
    (traceback("RuntimeError: CUDA error: invalid device ordinal"), "device_ordinal", "cuda:0 = GPU 2"),
    (traceback("RuntimeError: No CUDA GPUs are available"), "device_ordinal", "CUDA_VISIBLE_DEVICES"),
    (
        traceback("RuntimeError: Attempting to deserialize object on CUDA device 2 but"),
        "device_ordinal",
        "map_location",
    ),
    (
        traceback("AttributeError: 'tuple' object has no attribute 'num_nodes'"),
        "data_list_loader",
        "DataListLoader",
    ),
    (
        traceback("RuntimeError: CUDA error: no kernel image is available"),
        "gpu_architecture",
        "capability 8.0",
    ),
    (COMPLAINT + traceback("ValueError: x"), "driver", "driver 545.23 or later"),
    ("requirement error: unsatisfied condition: cuda>=12.3, please update", "driver", "CUDA 12.3"),
    ("RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 803: system", "driver", "470.82.01"),
    ("[[ Forward compatibility was attempted on non supported HW (error 804) ]]", "driver", "data-centre"),
    ("[[ System not yet initialized (error 802) ]]", "driver", "nvidia-fabricmanager"),
    (traceback("RuntimeError: CUDA driver version is insufficient for CUDA"), "driver", "newer driver"),
    (
        traceback("RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.")
        + "\nThe above exception was the direct cause of the following exception:\n\n"
        + traceback("RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly"),
        "shared_memory",
        "RemoveIPC",
    ),
    (
        traceback("RuntimeError: unable to write to file </torch_7_1_0>: No space left on device (28)"),
        "shared_memory",
        "shm_size",
    ),
    (
        NCCL_SHM + traceback("RuntimeError: NCCL error in: x.cpp, unhandled system error"),
        "shared_memory",
        "ipc",
    ),
    (traceback("RuntimeError: DefaultCPUAllocator: can't allocate memory: you"), "host_oom", "RAM"),
    (
        traceback("OSError: /lib/torch_scatter/_version_cuda.so: undefined symbol: _ZN3c10"),
        "pyg_extension",
        "pip: [torch-scatter]",
    ),
    (
        traceback("ImportError: 'NeighborSampler' requires either 'pyg-lib' or 'torch-sparse'"),
        "pyg_extension",
        "pip: [torch-sparse]",
    ),
    (traceback("urllib.error.URLError: <urlopen error [Errno -3]>"), "dataset_download", "/srv/datasets"),
    (
        traceback("FileNotFoundError: https://x.example/cora.x", function="download"),
        "dataset_download",
        "prepare",
    ),
    (
        traceback("EOFError: EOF when reading a line", "/lib/ogb/utils/url.py", "decide_download"),
        "dataset_download",
        "yes |",
    ),
    (
        traceback("zipfile.BadZipFile: File is not a zip", "/lib/ogb/utils/url.py"),
        "dataset_corrupt",
        "Delete",
    ),
    (
        traceback("torch.distributed.DistNetworkError: name: EADDRINUSE, message: address already in use"),
        "port_in_use",
        "MASTER_PORT",
    ),
    (TRAINING + NVML_GONE, "gpu_access_lost", "systemd"),
    (NVML_GONE + traceback("RuntimeError: No CUDA GPUs are available"), "gpu_access_lost", "systemd"),
    (traceback("_pickle.UnpicklingError: Weights only load failed."), "weights_only", "trust"),
    (traceback("RuntimeError: CUDA error: device-side assert triggered"), "device_assert", "edge_index"),
    (
        traceback("RuntimeError: unable to open shared memory object </torch_7>: Too many open files (24)"),
        "open_files",
        "fewer workers",
    ),
    (traceback("OSError: [Errno 28] No space left on device"), "disk_full", "launch clean"),
    (traceback("RuntimeError: CUDA error: uncorrectable ECC error encountered"), "gpu_fault", "GPU 2"),
    (
        traceback("RuntimeError: CUDA-capable device(s) is/are busy or unavailable"),
        "gpu_busy",
        "launch status",
    ),
    (
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        "  what():  [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)\n",
        "nccl_timeout",
        "same number",
    ),
]


@pytest.mark.parametrize("wrapper", ["", PEER + TORCHRUN], ids=["alone", "torchrun"])
@pytest.mark.parametrize(("output", "expected", "hint"), FAILURES, ids=[row[1] for row in FAILURES])
def test_known_failures(output, expected, hint, wrapper):
    diagnosis = explain(f"{TRAINING}{output}\n{wrapper}")
    assert diagnosis.cause == expected
    assert hint in diagnosis.hint


@pytest.mark.parametrize(("output", "expected", "hint"), FAILURES, ids=[row[1] for row in FAILURES])
def test_no_hint_quotes_the_output(output, expected, hint):
    assert "hunter2" not in explain(output.replace("\n", " hunter2\n") + " hunter2").hint


def test_the_oom_hint_has_the_figures_and_the_neighbours():
    hint = explain(OOM, peak_mib=11264, share_mib=12288, neighbours=("train-3f2a (alice, 28 GiB)",)).hint
    for part in ("2 GiB more", "peak 11 GiB", "1.5 GiB free", "share 12 GiB", "train-3f2a", "gpus.memory"):
        assert part in hint
    assert "map_location" not in hint


def test_the_oom_hint_offers_no_larger_share_where_the_card_is_too_small():
    hint = explain(OOM.replace("allocate 2.00", "allocate 90.00"), share_mib=12288).hint
    assert "at least 100 GiB" in hint
    assert "gpus.memory" not in hint


def test_hints_follow_the_job():
    ordinal = "RuntimeError: CUDA error: invalid device ordinal"
    assert "cuda:0 to cuda:1" in explain(ordinal, gpus=(A100, A100)).hint
    assert "no GPU" in explain(ordinal, gpus=()).hint
    assert "RemoveIPC" not in explain("ERROR: Unexpected bus error", ipc="private").hint


def test_a_kill_is_host_oom_only_if_the_engine_says_so():
    assert "8 GiB of RAM, not of GPU" in explain(OOM, exit_code=137, oom_killed=True, ram_mib=8192).hint
    assert cause(TORCHRUN, oom_killed=True) == "host_oom"
    assert cause(OOM, exit_code=137) is None


@pytest.mark.parametrize(
    ("output", "gpus", "expected"),
    [
        (COMPLAINT + TRAINING * 100, (A100,), "driver"),
        ("UserWarning: CUDA initialization: The NVIDIA driver on your system is too old", (A100,), "driver"),
        ("WARNING: The NVIDIA Driver was not detected.", (A100,), "driver"),
        ("WARNING: The NVIDIA Driver was not detected.", (), None),
        (COMPLAINT.replace("470.82.01", ""), (A100,), None),
        ("WARNING: CUDA Minor Version Compatibility mode ENABLED.", (A100,), None),
        ("validation error 803", (A100,), None),
        (traceback(OOM), (A100,), None),
    ],
)
def test_exit_0_is_diagnosed_only_where_cuda_did_not_start(output, gpus, expected):
    assert cause(output, gpus=gpus, exit_code=0) == expected


@pytest.mark.parametrize(
    "output",
    [
        "",
        traceback("KeyError: 'lr'"),
        traceback("EOFError: EOF when reading a line"),
        traceback("ConnectionError: no tracking server"),
        traceback(OOM) + traceback("KeyError: 'lr'"),
        traceback(OOM) + traceback("lab.BadConfig: no"),
        OOM + "\n" + traceback("KeyError: 'lr'"),
        traceback(OOM) + TRAINING + "accuracy too low\n",
        traceback(OOM) + "evaluated a graph\n" * 30,
        traceback(OOM) + "bash: line 1: evaluate: command not found\n",
        traceback(OOM) + TRAINING + TORCHRUN,
        traceback(OOM) + SPAWN + traceback("KeyError: 'lr'"),
        traceback("KeyError: 'lr'", prefix="[rank1]: ") + PEER + TORCHRUN,
        traceback("KeyError: 'lr'").replace("go()", 'assert "CUDA out of memory" in errors["lr"]'),
        "typing.py:47: UserWarning: torch_sparse/_x.so: undefined symbol: _ZN3\nno such split\n",
    ],
)
def test_no_guess_and_no_blame_for_an_error_that_the_job_outlived(output):
    assert explain(output) is None


@pytest.mark.parametrize(
    "output",
    [
        traceback("KeyError: 'lr'") + TRAINING + traceback(OOM),
        SPAWN + traceback(OOM),
        traceback(OOM, prefix="[rank1]: ") + PEER * 30 + TORCHRUN,
        traceback(OOM) + traceback("subprocess.CalledProcessError: Command 'x' returned 1."),
        traceback(OOM) + "Exception ignored in: <function __del__>\n" + traceback("AttributeError: x"),
        traceback(OOM) + "terminate called without an active exception\n",
        traceback(OOM) + "wandb: Synced 5 files\n" * 50 + "Epoch: 003\n",
        " 40%|####   | 4/10\r 50%|#####  | 5/10" + traceback(f"\x1b[1;35m{OOM}\x1b[0m").replace("\n", "\r\n"),
    ],
)
def test_the_error_is_found_under_what_follows_it(output):
    assert cause(output) == "cuda_oom"


@pytest.mark.parametrize(("last", "expected"), [("raise KeyError from error", "port_in_use"), ("raise KeyError", None)])
def test_a_real_chain_is_followed_through_direct_causes_only(last, expected):
    script = (
        "import socket\n"
        "taken = socket.create_server(('127.0.0.1', 0))\n"
        "try: socket.create_server(taken.getsockname())\n"
        f"except OSError as error: {last}\n"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Address already in use" in run.stderr
    assert cause(run.stderr, exit_code=run.returncode) == expected


@pytest.mark.parametrize(
    ("output", "needed"),
    [
        (OOM, 12288),
        (OOM.replace("capacty", "capacity").replace("10.50", "17179869184.00"), 11264),
        (OOM.replace("Including non-PyTorch memory, this process", "Process 78"), 11264),
        (f"{OOM}\nCUDA out of memory. Tried to allocate 20.00 MiB. GPU ", 20),
        (
            "CUDA out of memory. Tried to allocate 512.00 KiB (GPU 0; 10.76 GiB total capacity; 9.00 GiB "
            "already allocated; 0 bytes free; 9.82 GiB reserved in total by PyTorch)",
            9217,
        ),
        (
            "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
            "Currently allocated     : 14.00 GiB\nRequested               : 2.00 GiB\n",
            16384,
        ),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", 2**40),
        ("CUDA out of memory. Tried to allocate a lot", None),
        ("CUDA error: out of memory", None),
    ],
)
def test_what_an_oom_needed(output, needed):
    assert oom_needed_mib(output) == needed


ENGINE_FAILURES = [
    ('could not select device driver "" with capabilities: [[gpu]]', "toolkit_missing", "Container Toolkit"),
    ("failed to discover GPU vendor from CDI: no known GPU vendor", "toolkit_missing", "nvidia-ctk"),
    ("nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.3,", "driver", "CUDA 12.3"),
    ("nvidia-container-cli: nvml error: driver/library version mismatch", "driver", "Reboot"),
    (
        "nvidia-container-cli: initialization error: load library failed: libnvidia-ml.so.1: "
        "cannot open shared object file: no such file or directory",
        "driver",
        "nvidia-smi",
    ),
    (
        "nvidia-container-cli: mount error: bpf_prog_query(...) failed: operation not permitted",
        "toolkit_rootless",
        "no-cgroups",
    ),
    (
        "mount mqueue:/dev/mqueue (via /proc/self/fd/7), flags: 0xe: operation not permitted",
        "rootless_ipc",
        "ipc: private",
    ),
    ("('Connection aborted.', PermissionError(13, 'Permission denied'))", "engine_permission", "usermod"),
    ('Head "https://nvcr.io/v2/x": unauthorized: authentication required', "registry_login", "docker login"),
    ("failed to register layer: write /x: no space left on device", "disk_full", "docker system df"),
    ("docker-credential-desktop not installed or not available in PATH", "credential_helper", "credsStore"),
    ("denied: requested access to the resource is denied", "registry_login", "$oauthtoken"),
    ("denied: <html><head><title>Access Denied</title></head></html>", "registry_login", "$oauthtoken"),
    (
        "failed to authorize: failed to fetch anonymous token: unexpected status from GET request to "
        "https://nvcr.io/proxy_auth?scope=repository%3Anvidia%2Fpyg%3Apull: 403 Forbidden",
        "registry_login",
        "some countries",
    ),
    ("error from registry: Incorrect Repository Format", "registry_login", "nvcr.io/nvidia/pyg:TAG"),
    ("CDI device injection failed: unresolvable CDI devices nvidia.com/gpu=0", "cdi_outdated", "cdi generate"),
    ('failed to stat CDI host device "/dev/nvidia-uvm": no such file or directory', "cdi_outdated", "cdi generate"),
    (
        "nvidia-container-cli: mount error: stat failed: /var/snap/docker/common/x: no such file or directory",
        "toolkit_snap",
        "Remove nvidia-container-toolkit",
    ),
    # nvidia-container-toolkit 1.20: its hook, internal/modifier/cdi.go and pkg/nvcdi.
    ("invoking the NVIDIA Container Runtime Hook directly (e.g. specifying", "toolkit_mode", "runtime configure"),
    *(
        (f'failed to create the automatic CDI modifier: failed to generate CDI spec for mode "auto": {said}', *found)
        for said, *found in [
            ("failed to initialize NVML: Driver Not Loaded", "driver", "nvidia-smi"),
            ("failed to initialize NVML: ERROR_LIBRARY_NOT_FOUND", "driver", "nvidia-smi"),
            ("failed to initialize NVML: Driver/library version mismatch", "driver", "Reboot"),
            ("failed to get device handle from UUID: Not Found", "gpu_unknown", "nvidia-smi -L"),
            ("unsupported device id: GPU-0a1b", "gpu_unknown", "nvidia-smi -L"),
        ]
    ),
    ("nvidia-container-cli: device error: GPU-0a1b: unknown device", "gpu_unknown", "nvidia-smi -L"),
    ('exec: "nvidia-container-runtime": executable file not found in $PATH', "toolkit_missing", "Container Toolkit"),
    ("error setting rlimit type 7: operation not permitted", "ulimit_refused", "`ulimits`"),
    ("crun: setrlimit `RLIMIT_NOFILE`: Operation not permitted", "ulimit_refused", "`ulimits`"),
    ('error gathering device information while adding custom device "/dev/kvm"', "device_missing", "`devices`"),
    ("toomanyrequests: You have reached your pull rate limit", "registry_limit", "later"),
    ("no matching manifest for linux/arm64/v8 in the manifest list", "image_platform", "processor"),
    ("manifest for nvcr.io/nvidia/pyg:23.10-py3 not found: manifest unknown", "image_missing", "tag"),
    ('Get "https://nvcr.io/v2/": dial tcp: lookup nvcr.io: no such host', "registry_unreachable", "proxy"),
]


@pytest.mark.parametrize(("message", "expected", "hint"), ENGINE_FAILURES)
def test_engine_failures(message, expected, hint):
    diagnosis = diagnose_engine(message)
    assert diagnosis.cause == expected
    assert hint in diagnosis.hint


@pytest.mark.parametrize(
    "message",
    [
        "",
        'exec: "./train.sh": permission denied',
        "invalid reference format",
        "error setting rlimit type 8: denied",
        "failed to create endpoint x on network bridge: veth1: Link not found",
    ],
)
def test_no_guess_about_the_engine(message):
    assert diagnose_engine(message) is None


@pytest.mark.parametrize("stale", [False, True])
def test_what_the_sdk_says_where_no_engine_listens(tmp_path, monkeypatch, stale):
    monkeypatch.chdir(tmp_path)
    if stale:
        with socket.socket(socket.AF_UNIX) as left_behind:
            left_behind.bind("engine.sock")
    with pytest.raises(docker.errors.DockerException) as error:
        docker.APIClient("unix:///proc/self/cwd/engine.sock")
    assert diagnose_engine(str(error.value)).cause == "engine_down"


LINES = sorted({line for row in FAILURES for line in (row[0] + TORCHRUN).splitlines(keepends=True)})


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(LINES) | st.text()).map("".join))
def test_any_output_gives_a_hint_or_nothing(output):
    diagnosis = diagnose(Evidence(output))
    assert diagnosis is None or diagnosis.hint


def test_the_manual_lists_every_cause_and_marks_the_retryable():
    page = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()
    rows = re.findall(r"`(\w+)`( ↻)?(?=,| \|)", "".join(re.findall(r"(?m)^\|.*", page)))
    causes = {row.cause for row in (*signatures.SIGNATURES, *engine.SIGNATURES)}
    seen = {"over_share", "stalled", "stopped_outside", "preempted", "pruned", "checkpoint_failed"}
    assert {name for name, _ in rows} == causes | RETRYABLE | seen
    assert {name for name, mark in rows if mark} == RETRYABLE | {"over_share"}


H100_LOGS = Path(__file__).with_name("h100_logs")


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("assert", "device_assert"),
        ("label", "device_assert"),
        ("huge", "cuda_oom"),
        ("mismatch", None),
        ("ordinal", "device_ordinal"),
    ],
)
def test_what_torch_printed_on_a_real_h100(log, expected):
    assert cause((H100_LOGS / f"{log}.txt").read_text()) == expected
