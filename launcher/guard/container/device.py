"""Ends a process that was given a GPU and is about to go on without it. This never starts CUDA itself."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from . import reporting

_EXIT_UNFIT = 78


def attach(torch: Any) -> None:
    """Watch torch's own counts of its devices: `is_available` asks CUDA, and `device_count` asks NVML first."""
    if not hasattr(getattr(torch, "_C", None), "_cuda_getDeviceCount"):
        if os.environ.get(reporting.GPU_VARIABLE) == "required":
            _fail(f"torch {getattr(torch, '__version__', '')} was built without CUDA")
        return
    ask_cuda, ask_nvml = torch._C._cuda_getDeviceCount, getattr(torch.cuda, "_device_count_nvml", None)
    cuda_count = 0

    @functools.wraps(ask_cuda)
    def count_by_cuda() -> int:
        nonlocal cuda_count
        cuda_count = _checked(ask_cuda())
        return cuda_count

    torch._C._cuda_getDeviceCount = count_by_cuda
    if ask_nvml:  # That count follows a later change of CUDA_VISIBLE_DEVICES, which no longer takes the card away.
        torch.cuda._device_count_nvml = lambda: ask_nvml() if cuda_count else _checked(ask_nvml())


def _checked(count: int) -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if count == 0 and visible not in ("", "-1"):  # With these, the script has chosen the CPU.
        _fail("torch finds no CUDA device" + (f" under CUDA_VISIBLE_DEVICES={visible}" if visible else ""))
    return count


def _fail(cause: str) -> None:
    """No `except` of the job's may catch this, and the report outlasts a `|| true`."""
    reporting.add_line(reporting.NO_GPU_FILE, cause)
    sys.stdout.flush()
    print(f"launch: the job was given a GPU, and {cause}", file=sys.stderr, flush=True)
    os._exit(_EXIT_UNFIT)
