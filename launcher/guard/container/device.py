"""Ends a process that was given a GPU and is about to go on without it. This never starts CUDA itself."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from . import reporting

_EXIT_UNFIT = 78


def attach(torch: Any) -> None:
    """Watch torch's own count of its devices, which `torch.cuda.is_available` asks for."""
    native = getattr(torch, "_C", None)
    count_devices = getattr(native, "_cuda_getDeviceCount", None)
    if native is None or count_devices is None:
        if os.environ.get(reporting.GPU_VARIABLE) == "required":
            _fail(f"torch {getattr(torch, '__version__', '')} was built without CUDA")
        return

    @functools.wraps(count_devices)
    def checked() -> int:
        count: int = count_devices()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if not count and visible not in ("", "-1"):  # With these, the script has chosen the CPU.
            _fail("torch finds no CUDA device" + (f" under CUDA_VISIBLE_DEVICES={visible}" if visible else ""))
        return count

    native._cuda_getDeviceCount = checked


def _fail(cause: str) -> None:
    """No `except` of the job's may catch this, and the report outlasts a `|| true`."""
    reporting.add_line(reporting.NO_GPU_FILE, cause)
    sys.stdout.flush()
    print(f"launch: the job was given a GPU, and {cause}", file=sys.stderr, flush=True)
    os._exit(_EXIT_UNFIT)
