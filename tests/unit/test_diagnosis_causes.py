"""Failures whose last line is not enough to tell their cause or their cure."""

import subprocess
import sys

import pytest

from launcher.diagnosis import RETRYABLE, Evidence, Progress, diagnose_timeout
from launcher.diagnosis.signatures import SIGNATURES
from launcher.host import Gpu
from launcher.job import Job, Mount
from launcher.values import replace
from tests.unit.test_diagnosis import A100, OOM, PEER, TORCHRUN, TRAINING, cause, explain, traceback

ASSERTION = (
    "Indexing.cu:1515: indexSelectLargeIndex: block: [0,0,0], thread: [1,0,0] "
    "Assertion `srcIndex < srcSelectDimSize` failed.\n"
)
CUBLAS = traceback("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
CUDNN = traceback("RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED")
ILLEGAL = traceback("RuntimeError: CUDA error: an illegal memory access was encountered")
NCCL = traceback("torch.distributed.DistBackendError: NCCL error in: x.cpp:1, unhandled cuda error")
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
RTX = Gpu(0, "GPU-r", "RTX 4090")
JOB = Job("/job.yaml", "job", "/code", ("train",), mounts=(Mount("/srv/x", "/x"),))


def download(error):
    return traceback(error, "/lib/torch_geometric/data/download.py", "download_url")


@pytest.mark.parametrize("after", ["", PEER + TORCHRUN], ids=["alone", "torchrun"])
@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (ASSERTION + CUBLAS, "device_assert"),
        (ASSERTION * 500 + CUBLAS, "device_assert"),
        (CUBLAS + ASSERTION * 500, "device_assert"),
        (ASSERTION + "Epoch: 001\n" + CUDNN + DURING + CUBLAS, "device_assert"),
        (ASSERTION + traceback("RuntimeError: CUDA error: out of memory"), "device_assert"),
        (traceback(OOM) + ASSERTION + CUBLAS, "device_assert"),
        (ILLEGAL + DURING + CUBLAS, "illegal_memory_access"),
        (ILLEGAL + DURING + traceback(OOM), "illegal_memory_access"),
        (traceback(OOM) + DURING + ILLEGAL, "cuda_oom"),
        (traceback(OOM, prefix="[rank1]: ") + NCCL, "cuda_oom"),
        (traceback(OOM) + TRAINING + ILLEGAL, "illegal_memory_access"),
        (ASSERTION + CUBLAS + TRAINING + traceback(OOM), "cuda_oom"),
        (ASSERTION + CUBLAS + traceback("KeyError: 'lr'"), None),
    ],
    ids=lambda value: "" if "\n" in str(value) else value,
)
def test_the_first_cuda_error_is_the_cause(output, expected, after):
    assert cause(TRAINING + output + after) == expected


@pytest.mark.parametrize(
    ("output", "free_mib", "peak_mib", "expected"),
    [
        (CUBLAS, 100, 40_000, "cuda_oom"),
        (CUBLAS, 100, None, "cuda_oom"),
        (CUBLAS, 40_000, 40_500, "cuda_oom"),
        (CUBLAS, None, None, "cuda_oom"),
        (CUBLAS, 38_000, 2000, None),
        (CUDNN, 100, 40_000, "cuda_oom"),
        (CUDNN, 3000, 37_000, None),
        (CUDNN, None, None, None),
    ],
    ids=lambda value: "" if "\n" in str(value) else None,
)
def test_a_librarys_failure_is_out_of_memory_only_on_a_full_card(output, free_mib, peak_mib, expected):
    assert cause(output, gpus=(replace(A100, free_mib=free_mib),), peak_mib=peak_mib) == expected


def test_the_free_memory_agrees_with_a_peak_between_two_samples():
    assert "peak 39.5 GiB, 512 MiB free" in explain(CUBLAS, gpus=(replace(A100, free_mib=40_000),), peak_mib=40448).hint


FAILURES = [
    ("MemoryError: std::bad_alloc: out_of_memory: RMM failure at:pool.hpp:193", "cuda_oom", "smaller batches"),
    ("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8 bytes", "cuda_oom", "smaller batches"),
    ("numpy._core._exceptions._ArrayMemoryError: Unable to allocate 53.0 GiB", "host_oom", "RAM"),
    ("RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use", "cuda_fork", "data on the CPU"),
    ("ModuleNotFoundError: No module named 'ogb'", "missing_module", "Add `pip: [ogb]`"),
    ("ModuleNotFoundError: No module named 'sklearn'", "missing_module", "Add `pip: [scikit-learn]`"),
    ("ModuleNotFoundError: No module named 'rare_thing'", "missing_module", "may be `pip: [rare_thing]`"),
    ("ModuleNotFoundError: No module named 'utils'", "missing_module", "looks like your own code"),
    ("ModuleNotFoundError: No module named 'torch'", "missing_module", "`image`"),
    ("ModuleNotFoundError: No module named 'torch_scatter'", "pyg_extension", "pip: [torch-scatter]"),
    ("ValueError: numpy.dtype size changed, may indicate binary incompatibility", "library_version", "numpy<2"),
    ("wandb.errors.UsageError: api_key not configured (no-tty). call", "login_needed", "secrets: [WANDB_API_KEY]"),
    ("huggingface_hub.errors.GatedRepoError: 401 Client Error.", "login_needed", "secrets: [HF_TOKEN]"),
    ("PermissionError: [Errno 13] Permission denied: '/opt/hunter2'", "permission", "`user: root`"),
    ("PermissionError: [Errno 13] Permission denied: '../hunter2'", "permission", "/workspace/output"),
    ("PermissionError: [Errno 13] Permission denied: '/x/hunter2'", "permission", "ls -ld"),
    ("PermissionError: [Errno 13] Permission denied: 'hunter2'", "permission", "ls -ld"),
    ("OSError: [Errno 30] Read-only file system: '/x/hunter2'", "permission", "read-only"),
    ("ValueError: environment variable RANK expected, but not set", "distributed_setup", "torchrun: true"),
    ("train.py: error: unrecognized arguments: --local-rank=0", "distributed_setup", "LOCAL_RANK"),
    ("FileNotFoundError: [Errno 2] No such file or directory: '/home/hunter2/x'", "missing_file", "`mounts`"),
    ("ImportError: libGL.so.1: cannot open shared object file", "missing_library", "opencv-python-headless"),
    ("ImportError: libcuda.so.1: cannot open shared object file", "missing_library", "launch doctor"),
    ("OSError: libcusparse.so.11: cannot open shared object file", "missing_library", "image's torch and CUDA"),
    ("ImportError: /lib/flash.so: undefined symbol: _ZN3c104cuda9SetDeviceEi", "library_version", "another torch"),
    ("OSError: version `GLIBC_2.32' not found (required by /lib/libpyg.so)", "pyg_extension", "pip: [pyg-lib]"),
]


@pytest.mark.parametrize(("error", "expected", "advice"), FAILURES)
def test_a_failure_gets_its_cure_and_none_of_its_text(error, expected, advice):
    diagnosis = explain(traceback(f"{error} hunter2"), job=JOB)
    assert diagnosis.cause == expected
    assert advice in diagnosis.hint
    assert "hunter2" not in diagnosis.hint


@pytest.mark.parametrize("arguments", [("-c", "import ogb_absent"), ("-m", "ogb_absent")])
def test_what_python_says_of_a_missing_module(arguments):
    said = subprocess.run([sys.executable, *arguments], capture_output=True, text=True).stderr
    assert "`pip: [ogb_absent]`" in explain(said).hint


@pytest.mark.parametrize("name", ["hf_" + "a" * 34, "a b", "x]; rm", "lab.missing"])
def test_only_a_plain_top_level_name_is_taken_for_a_package(name):
    assert explain(traceback(f"ModuleNotFoundError: No module named '{name}'")) is None


@pytest.mark.parametrize(("gpus", "expected"), [((), "device_ordinal"), ((A100,), None)])
def test_no_driver_is_explained_only_for_a_job_without_gpus(gpus, expected):
    assert cause(traceback("RuntimeError: Found no NVIDIA driver on your system."), gpus=gpus) == expected


@pytest.mark.parametrize(("exit_code", "expected"), [(139, "segfault"), (1, None)])
def test_a_crash_without_a_word(exit_code, expected):
    assert cause(TRAINING, exit_code=exit_code) == expected


def test_ranks_that_wait_for_one_that_the_kernel_killed_are_not_tried_again():
    assert cause("[Rank 1] Watchdog caught collective operation timeout", oom_killed=True) == "host_oom"


def test_root_is_not_told_to_become_root():
    said = traceback("PermissionError: [Errno 13] Permission denied: '/opt/x'")
    assert "user: root" not in explain(said, job=replace(JOB, user="root")).hint


@pytest.mark.parametrize(
    ("output", "expected", "is_retried"),
    [
        (download("urllib.error.HTTPError: HTTP Error 403: Forbidden"), "download_refused", False),
        (download("urllib.error.HTTPError: HTTP Error 404: Not Found"), "download_refused", False),
        (download("requests.exceptions.HTTPError: 410 Client Error: Gone"), "download_refused", False),
        (
            traceback("aiohttp.client_exceptions.ClientResponseError: 404, message='Not Found'")
            + "\nThe above exception was the direct cause of the following exception:\n\n"
            + download("FileNotFoundError: https://x.example/cora.x"),
            "download_refused",
            False,
        ),
        ("2025-01-01 10:00:00 ERROR 404: Not Found.\n", "download_refused", False),
        ("curl: (22) The requested URL returned error: 403\n", "download_refused", False),
        (download("urllib.error.URLError: <urlopen error [SSL: CERTIFICATE_VERIFY_FAILED]>"), "certificate", False),
        (download("urllib.error.HTTPError: HTTP Error 429: Too Many Requests"), "dataset_download", True),
        (download("urllib.error.HTTPError: HTTP Error 503: Service Unavailable"), "dataset_download", True),
        (download("OSError: once") + TRAINING + traceback("ConnectionError: no tracking server"), None, False),
        (traceback("requests.exceptions.HTTPError: 404 Client Error: no such experiment"), None, False),
    ],
    ids=lambda value: "" if "\n" in str(value) else None,
)
def test_a_download_is_tried_again_only_if_that_can_help(output, expected, is_retried):
    assert cause(output) == expected
    assert (expected in RETRYABLE) == is_retried


@pytest.mark.parametrize("error", ["urllib.error.URLError: <urlopen error>", "urllib.error.HTTPError: HTTP Error 403"])
def test_pygs_examples_are_pointed_to_the_cache_before_anything_is_fetched(error):
    hint = explain(download(error)).hint
    assert hint.index("`data_at: data`") < hint.index("`prepare`")


@pytest.mark.parametrize(("gpu", "number", "is_named"), [(RTX, 1, True), (RTX, 900, False), (A100, 1, False)])
def test_the_watchdog_points_to_p2p_at_the_first_collective_on_consumer_cards(gpu, number, is_named):
    said = f"[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType=ALLGATHER)"
    hint = explain(said, gpus=(replace(gpu, data_centre=gpu is A100),) * 2).hint
    assert ("NCCL_P2P_DISABLE=1" in hint) == is_named


@pytest.mark.parametrize(
    ("evidence", "advice"),
    [
        ({}, []),
        ({"ipc": "private"}, ["shm_size"]),
        ({"gpus": (RTX, RTX)}, ["NCCL_P2P_DISABLE"]),
        ({"ipc": "private", "job": replace(JOB, nodes=2)}, ["shm_size", "NCCL_SOCKET_IFNAME"]),
    ],
)
def test_a_hint_has_only_the_advice_that_applies_to_the_job(evidence, advice):
    _, *lines = explain(NCCL, **evidence).hint.split("\n")
    assert [word for word, line in zip(advice, lines, strict=True) if word in line] == advice


def test_every_name_in_a_hint_is_filled_in():
    hints = (row.diagnosis(Evidence(), "").hint for row in SIGNATURES if isinstance(row.hint, str))
    assert [hint for hint in hints if "$" in hint] == []


@pytest.mark.parametrize(
    ("evidence", "progress", "is_stalled"),
    [
        ({}, {}, True),
        ({}, {"opened_cards": False, "cores": 0}, True),
        ({}, {"opened_cards": False, "cores": 1}, False),
        ({}, {"silent_s": 300}, False),
        ({}, {"working_s": 300}, False),
        ({"gpus": (RTX,)}, {}, False),
        ({"gpus": (replace(A100, data_centre=True),) * 2}, {}, False),
        ({"job": replace(JOB, env={"NCCL_P2P_DISABLE": "1"})}, {}, False),
    ],
)
def test_a_time_limit_is_a_stall_only_for_a_silent_job_on_consumer_cards(evidence, progress, is_stalled):
    found = diagnose_timeout(
        Evidence(**{"gpus": (RTX, RTX)} | evidence), Progress(**{"ran_s": 600, "silent_s": 580} | progress)
    )
    assert (found is not None) == is_stalled


@pytest.mark.parametrize(
    "said",
    [
        "command: line 1: python: command not found",
        "sh: 1: torchrun: not found",
        "[FATAL tini (7)] exec pyhton failed: No such file or directory",
    ],
)
def test_a_missing_program_is_the_cause_only_where_it_ended_the_job(said):
    assert (cause(said, exit_code=127), cause(said, exit_code=1)) == ("missing_program", None)


@pytest.mark.parametrize(
    ("output", "expected", "hint"),
    [
        (traceback("x.MisconfigurationException: You requested GPUs: [1]"), "device_ordinal", "only cuda:0"),
        (traceback("x.MisconfigurationException: You requested gpu: [0, 1]"), "device_ordinal", "only cuda:0"),
        (traceback("_pickle.UnpicklingError: invalid load key, '<'.", "graph.py", "process"), "dataset_corrupt", "Del"),
        (
            traceback("RuntimeError: Not compiled with CUDA support", "/lib/torch_cluster/knn.py"),
            "pyg_extension",
            "`pip: [torch-cluster]`",
        ),
        (
            "Will you update the dataset now? (y/N)\n" + traceback("EOFError: EOF when reading a line", "/ogb/x.py"),
            "dataset_outdated",
            "Do not answer yes",
        ),
        (
            "UserWarning: Can't initialize NVML\n" + traceback("RuntimeError: No CUDA GPUs are available"),
            "gpu_access_lost",
            "systemd",
        ),
        (
            "UserWarning: Can't initialize NVML\nlaunch: the job was given a GPU, and torch finds no CUDA device",
            "gpu_access_lost",
            "systemd",
        ),
    ],
)
def test_failures_that_look_like_others(output, expected, hint):
    assert cause(output) == expected
    assert hint in explain(output).hint


@pytest.mark.parametrize(
    ("files", "path"),
    [
        (["models/gcn.py", "old/models/gcn.py"], "/workspace/project}"),
        (["src/models.py", "src/my_models.py"], "/workspace/project/src}"),
        (["a/b/models/__init__.py", "models.yaml"], "/workspace/project/a/b}"),
    ],
)
def test_a_missing_module_that_the_project_has_is_not_sought_on_pypi(files, path):
    hint = explain(traceback("ModuleNotFoundError: No module named 'models'"), code_files=files).hint
    assert f"PYTHONPATH: {path}" in hint
    assert "pip" not in hint
