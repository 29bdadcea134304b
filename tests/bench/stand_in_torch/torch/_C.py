"""The native half: contexts, the current device of each thread, and the caching allocator. Sizes are in bytes."""

import fcntl
import os
import re
import sys
import threading
import time
from pathlib import Path

MIB = 2**20
RELEASE = os.environ.get("STAND_IN_TORCH", "2.1")
IS_NEWEST = RELEASE == "newest"
BARE_CONTEXT, WORKING_CONTEXT = 520 * MIB, 740 * MIB
_INSIDE = Path("/dev/stand-in")
_HOST, _PROC = (
    (_INSIDE / "host", _INSIDE / "proc") if _INSIDE.exists() else (Path(os.environ["STAND_IN_HOST"]), Path("/proc"))
)

cards = []
capture = None
"""While a graph is captured: the thread that does it, and whether another has spoilt it."""
_thread = threading.local()
_lock = threading.RLock()
_has_started = False
_started_in = None


OutOfMemoryError = type("OutOfMemoryError", (RuntimeError,), {"__module__": "torch" if IS_NEWEST else "torch.cuda"})


def _fact(scope, key):
    found = re.search(rf"\n{scope} {key} (.*)", (_HOST / "description").read_text())
    return found and found[1]


def _start_time(pid):
    try:
        fields = (_PROC / pid / "stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] in "ZX" else fields[19]


class Card:
    def __init__(self, uuid):
        self.uuid = uuid
        self.total_memory = (int(_fact(uuid, "total")) - int(_fact(uuid, "reserved"))) * MIB
        self.context = self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.cached = []
        configured = re.search(r"per_process_memory_fraction:([\d.]+)", os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""))
        self.fraction = float(configured[1]) if configured and IS_NEWEST else None
        pid = os.readlink(_PROC / "self")
        self._file = _HOST / "use" / uuid / f"{pid}-{_start_time(pid)}"

    def free_memory(self):
        used = int(_fact(self.uuid, "idle"))
        for file in self._file.parent.glob("[0-9]*"):
            pid, _, started = file.name.partition("-")
            used += int(file.read_text()) if _start_time(pid) == started else 0
        return self.total_memory - used * MIB

    def resize(self, context, reserved):
        """Asks the driver, and tells whether it had the memory."""
        if capture and capture["thread"] != threading.get_ident():
            capture["is_spoilt"] = True
        while (state := _HOST / "cuda" / self._file.name).exists() and state.read_text() != "0":
            time.sleep(0.02)  # Every CUDA call of a locked process blocks.
        lock = os.open(_HOST / "use", os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if context + reserved - self.context - self.reserved > self.free_memory():
                return False
            draft = self._file.with_name(f"draft-{self._file.name}")
            draft.write_text(str(-(-(context + reserved) // MIB)))
            draft.chmod(0o644)
            draft.replace(self._file)
        finally:
            os.close(lock)
        self.context, self.reserved, self.peak_reserved = context, reserved, max(self.peak_reserved, reserved)
        return True

    def open(self, context=BARE_CONTEXT):
        with _lock:
            if not self.resize(max(self.context, context), self.reserved):
                raise RuntimeError("CUDA error: out of memory")

    def grow(self, size):
        is_allowed = self.fraction is None or self.reserved + size <= self.fraction * self.total_memory
        return is_allowed and self.resize(self.context, self.reserved + size)

    def empty_cache(self):
        if self.cached:
            self.resize(self.context, self.reserved - sum(self.cached))
            self.cached.clear()


def _size(size):
    return "0 bytes" if not size else f"{size / MIB:.2f} MiB" if size <= 1024 * MIB else f"{size / MIB / 1024:.2f} GiB"


def _out_of_memory(size, index):
    """The words of `malloc` in c10/cuda/CUDACachingAllocator.cpp, as the wheels' libc10_cuda.so has them.

    2.1 misspells "capacity". Up to 2.4 the cap is not named (https://github.com/pytorch/pytorch/pull/129546).
    2.3 prints the card's number as a character, and 0 ends the text (https://github.com/pytorch/pytorch/pull/123984).
    NVML knows the process by the host's PID, so in a container torch does not recognise itself.
    """
    card, pid = cards[index], int(os.readlink(_PROC / "self"))
    who = "Including non-PyTorch memory, this process" if pid == os.getpid() else f"Process {pid}"
    names_cap = IS_NEWEST and card.fraction is not None and card.fraction < 1
    text = (
        f"CUDA out of memory. Tried to allocate {_size(size)}. GPU {chr(index) if RELEASE == '2.3' else index} has a "
        f"total {'capacty' if RELEASE == '2.1' else 'capacity'} of {_size(card.total_memory)} of which "
        f"{_size(card.free_memory())} is free. {who} has {_size(card.context + card.reserved)} memory in use. "
        + (f"{_size(card.fraction * card.total_memory)} allowed; " if names_cap else "")
        + f"Of the allocated memory {_size(card.allocated)} is allocated by PyTorch, and "
        f"{_size(card.reserved - card.allocated)} is reserved by PyTorch but unallocated."
    ).partition("\0")[0]
    if os.environ.get("STAND_IN_TORCHSCRIPT"):
        return RuntimeError(f"The following operation failed in the TorchScript interpreter.\nRuntimeError: {text}")
    error = OutOfMemoryError(text)
    error.cap_mib = (1 if card.fraction is None else card.fraction) * card.total_memory / MIB  # Only for tests.
    return error


def allocate(size, index):
    """Returns what frees it. The cap counts only when no cached block is large enough."""
    with _lock:
        card = cards[index]
        card.open(WORKING_CONTEXT)
        if block := min((each for each in card.cached if each >= size), default=None):
            card.cached.remove(block)
        elif not card.grow(block := -(-size // (2 * MIB)) * 2 * MIB):
            card.empty_cache()
            if not card.grow(block):
                raise _out_of_memory(block, index)
        card.allocated += size
        card.peak_allocated = max(card.peak_allocated, card.allocated)

    def free():
        with _lock:
            card.allocated -= size
            card.cached.append(block)

    return free


def current():
    return getattr(_thread, "device", 0)


def select(index):
    """Selects a card without opening it, as `_maybe_exchange_device` does."""
    _thread.device = index


def start_cuda():
    """Native code calls Python's `_lazy_init`, by its name, only the first time that it needs CUDA."""
    global _has_started
    if not _has_started or _cuda_isInBadFork():
        sys.modules["torch.cuda"]._lazy_init()
        _has_started = True


def _cuda_getDeviceCount():
    """As c10/cuda/CUDAFunctions.cpp: where the driver fails, it warns and answers 0."""
    if failure := os.environ.get("STAND_IN_CUDA_FAILURE"):
        print(f"UserWarning: CUDA initialization: {failure}", file=sys.stderr)
        return 0
    return len(cards) or count_visible()


def count_visible():
    """The list ends at the first entry that names no card of the container."""
    present = cards_on_bus()
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(present)).split(",")
    return [*(entry in (*present, *map(str, range(len(present)))) for entry in entries), False].index(False)


def _cuda_isInBadFork():
    return _started_in not in (None, os.getpid())


def cards_on_bus():
    present = (_INSIDE / "self").read_text().split()[2] if _INSIDE.exists() else os.environ["NVIDIA_VISIBLE_DEVICES"]
    return sorted(present.split(","), key=lambda uuid: int(_fact(uuid, "handle")))


def _cuda_init():
    global _started_in
    _started_in, on_bus = os.getpid(), cards_on_bus()
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(on_bus)).split(",")
    cards[:] = [Card(on_bus[int(entry)] if entry.isdigit() else entry) for entry in entries]


def _cuda_hasPrimaryContext(index):
    return cards[index].context > 0


def _cuda_getDevice():
    start_cuda()
    return current()


def _cuda_setDevice(index):
    start_cuda()
    select(index)
    cards[index].open()


def _cuda_setMemoryFraction(fraction, index):
    assert 0 <= fraction <= 1, "invalid fraction"
    select(index)
    cards[index].open()
    cards[index].fraction = fraction


def _cuda_emptyCache():
    with _lock:
        cards[current()].open()
        for card in cards:
            card.empty_cache()


def _cuda_memoryStats(index):
    if os.environ.get("STAND_IN_ALLOCATOR") == "pluggable":
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")
    card = cards[index]
    return {
        "allocated_bytes": {"all": {"current": card.allocated, "peak": card.peak_allocated}},
        "reserved_bytes": {"all": {"current": card.reserved, "peak": card.peak_reserved}},
    }


def _cuda_resetPeakMemoryStats(index):
    cards[index].peak_allocated, cards[index].peak_reserved = cards[index].allocated, cards[index].reserved


if IS_NEWEST:
    _accelerator_resetPeakStats = _cuda_resetPeakMemoryStats

    def _cuda_getMemoryFraction(index):
        unset = 2**64 / cards[index].total_memory if os.environ.get("STAND_IN_ALLOCATOR") == "async" else 1.0
        return unset if cards[index].fraction is None else cards[index].fraction
