"""`python program.py SECONDS save|restore PID` takes one process from whatever state it is in to the wanted one.

It runs in the job's container, on the standard library of Python 3.8. Its last line is `done`, or one of these words
and a reason: `unavailable` (there are no checkpoint calls here), `refused` (the process runs on unharmed) or
`broken` (it never will). https://docs.nvidia.com/cuda/cuda-driver-api/group__CUDA__CHECKPOINT.html has the calls.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import re
import struct
import sys
import threading

RUNNING, LOCKED, CHECKPOINTED = 0, 1, 2

_LOCK_TIMEOUT_MS = 10_000
_LARGEST_OWN_UVM_MAPPING = 4 * 2**20
"""CUDA maps a little of /dev/nvidia-uvm for itself. Managed memory shows as more."""


class TargetProcess:
    """The checkpoint calls for one process. Each returns CUDA's error, which is 0 for none."""

    def __init__(self, pid: int) -> None:
        with open(f"/proc/{pid}/maps", errors="replace") as file:
            self.maps = file.read()
        self._pid = pid
        # The job may use the image's forward-compatible library, and not the host's.
        own = [path for path in re.findall(r"(?m) (/\S*/libcuda\.so[.0-9]*)$", self.maps) if os.path.exists(path)]
        self._cuda = ctypes.CDLL(own[0] if own else "libcuda.so.1")
        self._get_state = self._cuda.cuCheckpointProcessGetState
        if error := self._cuda.cuInit(0):
            raise OSError(f"cuInit gave CUDA error {error}")

    def state(self) -> int | None:
        """Return its state, or None if the driver does not tell."""
        state = ctypes.c_int()
        return None if self._get_state(self._pid, ctypes.byref(state)) else state.value

    def call(self, name: str) -> int:
        """Make a call. The options of each are 64 bytes, all zero but for the time limit of Lock."""
        options = struct.pack("I60x", _LOCK_TIMEOUT_MS if name == "Lock" else 0)
        return int(getattr(self._cuda, f"cuCheckpointProcess{name}")(self._pid, ctypes.create_string_buffer(options)))


def has_managed_memory(maps: str) -> bool:
    """Tell from /proc/PID/maps whether a process has managed memory, with which a checkpoint can destroy it."""
    spans = re.findall(r"(?m)^([0-9a-f]+)-([0-9a-f]+) .* /dev/nvidia-uvm$", maps)
    return any(int(end, 16) - int(start, 16) > _LARGEST_OWN_UVM_MAPPING for start, end in spans)


def save(process: TargetProcess) -> str:
    """Move the process's CUDA state to RAM, or leave the process running."""
    if process.state() == CHECKPOINTED:
        return "done"
    if process.state() != LOCKED:
        if has_managed_memory(process.maps):
            return "refused it uses managed memory, which the driver cannot move"
        if error := process.call("Lock"):
            return f"refused the driver would not lock its process (CUDA error {error})"
    if not (error := process.call("Checkpoint")):
        return "done"
    is_unharmed = process.state() == LOCKED and not process.call("Unlock")
    return f"{'refused' if is_unharmed else 'broken'} the driver could not move it to RAM (CUDA error {error})"


def restore(process: TargetProcess) -> str:
    """Move the process's CUDA state back to its cards, and let it go on."""
    for state, name in ((CHECKPOINTED, "Restore"), (LOCKED, "Unlock")):
        if process.state() == state and (error := process.call(name)):
            return f"broken the driver could not restore it (CUDA error {error})"
    return "done" if process.state() == RUNNING else "broken the driver no longer knows it as a running process"


def give_up(action: str, limit_s: int) -> None:
    """End this program, whose main thread waits for the driver. Nothing else takes that call back."""
    print(f"broken the driver did not {action} it within {limit_s} s", flush=True)
    os._exit(0)


def main(limit_s: int, action: str, pid: int) -> str:
    """Carry out an action, after any that a supervisor before this one has left under way."""
    try:
        fcntl.flock(os.open(f"/proc/{pid}", os.O_RDONLY), fcntl.LOCK_EX)
        process = TargetProcess(pid)
    except (OSError, AttributeError) as error:
        return f"unavailable {error}"
    timer = threading.Timer(limit_s, give_up, (action, limit_s))
    timer.start()
    try:
        return (save if action == "save" else restore)(process)
    finally:
        timer.cancel()


if __name__ == "__main__":
    print(main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
