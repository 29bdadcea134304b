"""The processes on a GPU: what NVML says they use, and whose they are."""

import ctypes
import os
import re
import struct

import pynvml

from launcher.errors import logger
from launcher.host.identity import user_name
from launcher.host.snapshot import GpuProcess

MemoryByPid = dict[int, int | None]
"""MiB by PID. None where NVML has no figure."""

# pynvml calls _v3, which drivers before 510 and 535.98 lack, and whose entries have another size on
# 535.43 to 535.86 (https://github.com/XuehaiPan/nvitop/pull/89). _v2 dates from 450.66
# (https://github.com/wookayin/gpustat/pull/107), and pynvml 12.535 has no wrapper for it.
_LISTS = {
    "nvmlDeviceGetComputeRunningProcesses_v2": struct.Struct("IQ8x"),
    "nvmlDeviceGetComputeRunningProcesses": struct.Struct("IQ"),
}
_NOT_AVAILABLE = 2**64 - 1

# cgroupfs names a container's group ID, and systemd docker-ID.scope. With nested engines the last is ours.
_CONTAINER = re.compile(r"^.*[/-]([0-9a-f]{64})(?:\.scope)?(?:/|$)", re.MULTILINE)
_NAME_AND_UID = re.compile(r"Name:\t(.*)\n(?:.*\n)*?Uid:\t(\d+)")
_MAX_PROC_BYTES = 32 * 1024


def memory_by_pid(handle: object) -> MemoryByPid:
    """Return what each process uses on a card; nothing where NVML will not tell."""
    for function, entry in _LISTS.items():
        try:
            entries = _list(handle, function, entry)
        except pynvml.NVMLError as error:
            logger.info("%s failed: %s", function, error)
            continue
        used: MemoryByPid = {}
        for pid, size in entries:
            so_far = used.get(pid, 0)
            used[pid] = None if size == _NOT_AVAILABLE or so_far is None else so_far + (size >> 20)
        return used
    return {}


def _list(handle: object, function: str, entry: struct.Struct) -> list[tuple[int, int]]:
    call = pynvml._nvmlGetFunctionPointer(function)
    count = ctypes.c_uint(0)
    for _ in range(3):
        count.value += 32
        buffer = ctypes.create_string_buffer(count.value * entry.size)
        result = call(handle, ctypes.byref(count), buffer)
        if result != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
            break
    if result != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(result)
    return list(entry.iter_unpack(buffer.raw[: count.value * entry.size]))


def steady(before: MemoryByPid, after: MemoryByPid) -> tuple[GpuProcess, ...]:
    """Return the processes, each with what it surely held at a moment between the two readings.

    A job that is credited with more than the memory figures saw would make its promise look kept.
    """
    processes = []
    for pid, now in after.items():
        then = before.get(pid, 0)
        processes.append(trace(pid, None if now is None or then is None else min(then, now)))
    return tuple(processes)


def trace(pid: int, used_mib: int | None) -> GpuProcess:
    """Look up a process's container, user and name in /proc."""
    try:
        status, cgroups = _read_proc(pid, "status"), _read_proc(pid, "cgroup")
    except OSError as error:
        logger.info("cannot trace a process on a GPU: %s", error)
        return GpuProcess(pid, used_mib)
    if (found := _NAME_AND_UID.match(status)) is None:
        return GpuProcess(pid, used_mib)
    # A process chooses its own name, and other users' terminals show it. Its arguments may hold secrets.
    program = "".join(letter if letter.isprintable() else "?" for letter in found[1])
    return GpuProcess(pid, used_mib, container_of(cgroups), user_name(int(found[2])), program)


def _read_proc(pid: int, name: str) -> str:
    """Read a file without Python's file objects, which cost more than the read. Every sample does this."""
    file = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    try:
        return os.read(file, _MAX_PROC_BYTES).decode(errors="replace")
    finally:
        os.close(file)


def container_of(cgroups: str) -> str | None:
    """Find the container id in the text of /proc/PID/cgroup."""
    match = _CONTAINER.search(cgroups)
    return match[1] if match else None
