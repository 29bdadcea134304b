"""Finds the first CUDA error of a failure. CUDA reports a kernel's failure at later calls, often in other words."""

import re

ASSERTION = r"device-side assert triggered|thread: \[[0-9, ]{1,30}\]:? Assertion .{1,600}failed"
ILLEGAL_ACCESS = r"an illegal memory access was encountered|CUDA error: misaligned address"
HARDWARE_FAULT = r"uncorrectable (?:ECC|NVLink) error|GPU is lost|fallen off the bus"
NO_KERNEL = r"no kernel image is available"
OUT_OF_MEMORY_WITHOUT_FIGURES = (
    r"CUDA error: out of memory|cudaErrorMemoryAllocation"
    r"|Cuda failure .{0,4}out of memory|CUDA_ERROR_OUT_OF_MEMORY|cuda runtime error \(2\) : out of memory"
    r"|std::bad_alloc: out_of_memory|RMM_ERROR_OUT_OF_MEMORY|cupy\.cuda\.memory\.OutOfMemoryError"
    # That file calls NVML only to word its out-of-memory message, which fails on a MIG instance. Others call it too.
    r"|NVML_SUCCESS == .{1,100} INTERNAL ASSERT FAILED at .{1,200}CUDACachingAllocator\.cpp"
)
OUT_OF_MEMORY = (
    r"CUDA out of memory|would exceed allowed memory|OutOfMemoryError: Allocation on device"
    rf"|{OUT_OF_MEMORY_WITHOUT_FIGURES}"
)

_FATAL = f"{ASSERTION}|{ILLEGAL_ACCESS}|{HARDWARE_FAULT}|{NO_KERNEL}"
_ANY = (
    rf"{_FATAL}|{OUT_OF_MEMORY}|(?i:(?:cuda|cudnn|cublas|nccl)(?: runtime)? (?:error|failure))|CU[A-Z]{{3,6}}_STATUS_"
)


def first_cuda_error(final: str, lead_up: str) -> str:
    """Return the CUDA error that led to the final error, or else the final error itself.

    `lead_up` is all that the job printed since it last showed a sign of going on, the final error included.
    """
    if not re.search(_ANY, final):
        return final
    # Jobs catch an out-of-memory error and go on, but none survives an assertion. Its lines can also come late.
    first = re.search(_FATAL if re.search(ASSERTION, lead_up) else f"{_FATAL}|{OUT_OF_MEMORY}", lead_up)
    if first is None or (re.search(OUT_OF_MEMORY, first[0]) and re.search(OUT_OF_MEMORY, final)):
        return final
    return lead_up[first.start() :].partition("\n")[0]
