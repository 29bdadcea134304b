"""Finds the first CUDA error of a failure, and how short of GPU memory the job was.

CUDA reports a kernel's failure at later calls, often in other words. torch's out-of-memory message has one wording up
to 2.0, one from 2.1, and one under cudaMallocAsync.
"""

import math
import re

from msgspec import Struct

from launcher.diagnosis.evidence import Evidence

ASSERTION = r"device-side assert triggered|thread: \[[0-9, ]{1,30}\]:? Assertion .{1,600}failed"
ILLEGAL_ACCESS = r"an illegal memory access was encountered|CUDA error: misaligned address"
HARDWARE_FAULT = r"uncorrectable (?:ECC|NVLink) error|GPU is lost|fallen off the bus"
NO_KERNEL = r"no kernel image is available"
_OUT_OF_MEMORY_WITHOUT_FIGURES = (
    r"CUDA error: out of memory|cudaErrorMemoryAllocation"
    r"|Cuda failure .{0,4}out of memory|CUDA_ERROR_OUT_OF_MEMORY|cuda runtime error \(2\) : out of memory"
    r"|std::bad_alloc: out_of_memory|RMM_ERROR_OUT_OF_MEMORY|cupy\.cuda\.memory\.OutOfMemoryError"
    # That file calls NVML only to word its out-of-memory message, which fails on a MIG instance. Others call it too.
    r"|NVML_SUCCESS == .{1,100} INTERNAL ASSERT FAILED at .{1,200}CUDACachingAllocator\.cpp"
)
OUT_OF_MEMORY = (
    r"CUDA out of memory|would exceed allowed memory|OutOfMemoryError: Allocation on device"
    rf"|{_OUT_OF_MEMORY_WITHOUT_FIGURES}"
)

_FATAL = f"{ASSERTION}|{ILLEGAL_ACCESS}|{HARDWARE_FAULT}|{NO_KERNEL}"
_ANY = (
    rf"{_FATAL}|{OUT_OF_MEMORY}|(?i:(?:cuda|cudnn|cublas|nccl)(?: runtime)? (?:error|failure))|CU[A-Z]{{3,6}}_STATUS_"
)

_OPENINGS = (
    "CUDA out of memory. Tried to allocate",
    "CUDA out of memory. Allocation was preemptively rejected",
    "would exceed allowed memory. (out of memory)",
)
_LONGEST = 8192
_FULL_MIB, _NEARLY_FULL_MIB = 512, 4096
"""A library's handle and workspace take a few hundred MiB. The second allows for growth since the last sample."""
_SIZE = r"(?<![0-9.])([0-9]{1,20}(?:\.[0-9]{1,6})?) ?(bytes|[KMGT]iB|EB)"
_MIB_PER = {"bytes": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10, "TiB": 2**20, "EB": 2**40}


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


class Oom(Struct, frozen=True):
    """The figures of one out-of-memory message."""

    asked_mib: float
    held_mib: float
    """Without torch's cache of freed blocks, which it could have done without. 0 if not stated."""
    free_mib: float | None
    total_mib: float | None
    tensors_mib: float = 0
    reserved_mib: float = 0
    """The tensors and torch's cache."""
    process_mib: float | None = None
    """All that the process held, its context included."""

    @property
    def needed_mib(self) -> int:
        """What the process held plus what it asked for, which is a lower bound of its need."""
        return math.ceil(self.held_mib + self.asked_mib)


def had_full_card(evidence: Evidence) -> bool:
    """Tell whether a card is known to have had no room for a CUDA library's own allocations."""
    return evidence.free_mib is not None and evidence.free_mib < _FULL_MIB


def may_have_had_full_card(evidence: Evidence) -> bool:
    """Tell whether a card was nearly full, or its memory is not known."""
    return evidence.free_mib is None or evidence.free_mib < _NEARLY_FULL_MIB


def last_oom(output: str) -> Oom | None:
    """Parse torch's last out-of-memory message, unless the job has outlived that and run out in other words."""
    start = max(output.rfind(opening) for opening in _OPENINGS)
    if start < 0 or re.search(f"{_OUT_OF_MEMORY_WITHOUT_FIGURES}|_STATUS_ALLOC_FAILED", output[start:]):
        return None
    message = output[start : start + _LONGEST]

    def size(*wordings: str) -> float | None:
        for wording in wordings:
            if match := re.search(wording.replace("#", _SIZE), message):
                return float(match[1]) * _MIB_PER[match[2]]
        return None

    asked = size("Tried to allocate (?:more than )?#", "Requested(?: size)? *: #")
    if asked is None:
        return None
    total = size("# total capacity", "total capaci?ty of #", "Device limit *: #")
    held = tensors = size("# already allocated", "# is allocated by PyTorch", "Currently allocated *: #") or 0
    cache = size("# is reserved by PyTorch but unallocated") or 0
    process = size("this process has # memory in use")
    # Where NVML does not know, as under WSL, torch prints 2**64 bytes.
    if process and total and process <= total:
        held = max(held, process - cache)
    else:
        process = None
    free = size("# free;", "# is free", r"according to CUDA\): #")
    reserved = size("# reserved in total") or tensors + cache
    return Oom(asked, held, free, total, tensors, reserved, process)
