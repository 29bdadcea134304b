"""Stands in for as much of a CUDA build of torch as the guard and its tests use, on a stand-in host's cards.

Names and side effects follow torch/cuda/__init__.py, memory.py and graphs.py in releases 2.1.0 and 2.16.0, and
c10/cuda/CUDACachingAllocator.cpp. $STAND_IN_TORCH chooses `2.1`, the default, `2.3` or `newest`. It opens a
context wherever any of those releases does, and it never splits a cached block.
"""

from torch import _C, cuda

uint8 = "uint8"
__all__ = ["_C", "cuda", "empty", "uint8"]


class Tensor:
    def __init__(self, size, index):
        self._free = lambda: None
        self._free = _C.allocate(size, index)

    def __del__(self):
        self._free()


def empty(size, dtype=uint8, device="cuda"):
    _C.start_cuda()
    return Tensor(size, int(device.partition(":")[2] or _C.current()))
