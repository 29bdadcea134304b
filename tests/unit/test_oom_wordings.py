"""Wordings of running out of memory, as libc10_cuda.so has them in torch's wheels."""

import pytest

from launcher.diagnosis import Evidence, diagnose, last_oom

CUT_SHORT = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU "
PREEMPTIVE = (
    "CUDA out of memory. Allocation was preemptively rejected because it would exceed per_process_memory_fraction "
    "limit. Requested size: 2.00 GiB"
)
NVML_INIT = "NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_()"


def assertion(condition, file):
    return f'{condition} INTERNAL ASSERT FAILED at "../c10/cuda/{file}.cpp":844, please report a bug to PyTorch. '


@pytest.mark.parametrize(
    ("error", "cause", "asked_mib"),
    [
        (CUT_SHORT, "cuda_oom", 2048),
        (PREEMPTIVE, "cuda_oom", 2048),
        (assertion("NVML_SUCCESS == r", "CUDACachingAllocator"), "cuda_oom", None),
        (assertion(NVML_INIT, "CUDACachingAllocator"), "cuda_oom", None),
        (assertion(NVML_INIT, "PeerToPeerAccess"), None, None),
        (assertion("!block->mapped", "CUDACachingAllocator"), None, None),
    ],
    ids=["2.3", "2.14", "MIG", "NVML does not start", "peer access", "another assertion"],
)
def test_what_a_wording_means(error, cause, asked_mib):
    output = f'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\nRuntimeError: {error}\n'
    diagnosis, oom = diagnose(Evidence(output)), last_oom(output)
    assert (diagnosis and diagnosis.cause, oom and oom.asked_mib) == (cause, asked_mib)


@pytest.mark.parametrize("later", ["CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"])
def test_the_figures_of_an_error_that_was_outlived_do_not_count(later):
    assert last_oom(f"skipping a batch: {CUT_SHORT}\nRuntimeError: {later}\n") is None
