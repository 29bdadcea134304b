"""The Python half. As in torch, each function looks up the native one when it is called."""

import os
import threading

from torch import _C

OutOfMemoryError = _C.OutOfMemoryError
_initialized = False
_initialization_lock = threading.Lock()


def is_available():
    return _C._cuda_getDeviceCount() > 0


def _device_count_nvml():
    return -1 if os.environ.get("STAND_IN_CUDA_FAILURE") else _C.count_visible()


def device_count():
    count = _device_count_nvml()
    return _C._cuda_getDeviceCount() if count < 0 else count


def is_initialized():
    return _initialized and not _C._cuda_isInBadFork()


def _lazy_init():
    global _initialized
    with _initialization_lock:
        if _C._cuda_isInBadFork():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        if not _initialized:
            _C._cuda_init()
            _initialized = True


def current_device():
    _lazy_init()
    return _C._cuda_getDevice()


def set_device(device):
    _C._cuda_setDevice(device)


class device:
    def __init__(self, index):
        self._index = index

    def __enter__(self):
        _C.start_cuda()
        self._previous = _C.current()
        _C.select(self._index)
        _C.cards[self._index].open()

    def __exit__(self, *_):
        _C.select(self._previous)


def _index(index):
    return current_device() if index is None else index


def get_device_properties(index=None):
    _lazy_init()
    return _C.cards[_index(index)]


def mem_get_info(index=None):
    card = _C.cards[_index(index)]
    card.open()
    return card.free_memory(), card.total_memory


def set_per_process_memory_fraction(fraction, index=None):
    _lazy_init()
    _C._cuda_setMemoryFraction(fraction, _index(index))


def empty_cache():
    if is_initialized():
        _C._cuda_emptyCache()


def memory_reserved(index=None):
    return _C._cuda_memoryStats(_index(index))["reserved_bytes"]["all"]["current"]


def reset_peak_memory_stats(index=None):
    _C._cuda_resetPeakMemoryStats(_index(index))


class CUDAGraph:
    def capture_begin(self, pool=None):
        _C.capture = {"thread": threading.get_ident(), "is_spoilt": False}

    def capture_end(self):
        capture, _C.capture = _C.capture, None
        if capture["is_spoilt"]:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
