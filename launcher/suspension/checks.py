"""Decides, before anything is touched, whether a job can be suspended."""

import re
from pathlib import Path

from launcher.compat.releases import parse_version
from launcher.errors import Exit, LaunchError
from launcher.host import Host
from launcher.placement.capacity import Occupancy, used_by
from launcher.runs.record import CudaProcess, Record
from launcher.units import format_size

FIRST_DRIVER = 570
FIRST_DRIVER_FOR_SOME_CARDS = "575.57.08"
"""Before it, a restore fails or hangs in a container that lacks one of the host's cards.

https://github.com/NVIDIA/cuda-checkpoint/issues/12, 17 and 24.
"""

_SPARE_RAM_MIB = 1024
_SPARE_JOB_RAM_MIB = 128


class RefusedError(LaunchError):
    """The job cannot be suspended, and is unharmed."""

    def __init__(self, why: str, hint: str = "") -> None:
        super().__init__(Exit.UNAVAILABLE, "not_suspended", why, hint)


def host_problem(host: Host) -> str | None:
    """Say why this host can suspend no job, if it cannot."""
    if host.driver is None:
        return "there is no NVIDIA driver"
    if int(host.driver.partition(".")[0]) < FIRST_DRIVER:
        return f"that takes driver {FIRST_DRIVER} or later, and this is {host.driver}"
    return "WSL 2 does not tell which processes use a GPU" if host.wsl else None


def partial_host_problem(host: Host) -> str | None:
    """Say why this host cannot suspend a job that has only some of its cards, if it cannot."""
    if len(host.gpus) < 2 or (parse_version(host.driver) or ()) >= (parse_version(FIRST_DRIVER_FOR_SOME_CARDS) or ()):
        return None
    return (
        f"driver {host.driver} cannot restore a job that has only some of the host's GPUs; "
        f"that takes {FIRST_DRIVER_FOR_SOME_CARDS} or later"
    )


def holds_gpu_memory(container: str, host: Host) -> bool:
    """Tell whether a process of the container is on any card."""
    return any(process.container == container for gpu in host.gpus for process in gpu.processes)


def process_to_save(run: Record, occupancy: Occupancy, ram_in_use_mib: int | None) -> CudaProcess | None:
    """Return the run's one CUDA process, or None if it has none yet. Raise RefusedError if it cannot be suspended."""
    assert run.container
    if problem := host_problem(occupancy.host) if run.gpus else "it has no GPU":
        raise RefusedError(problem)
    cards = occupancy.host.cards(gpu.uuid for gpu in run.gpus)
    if len(cards) < len(run.gpus) or any(gpu.mig_instance is not None or gpu.used_mib is None for gpu in cards):
        raise RefusedError("its GPU is a MIG instance, or does not tell its memory")
    if len(cards) < len(occupancy.host.gpus) and (problem := partial_host_problem(occupancy.host)):
        raise RefusedError(problem)
    processes = [process for gpu in cards for process in gpu.processes]
    traced_mib = sum(each.used_mib or 0 for each in processes if each.user)
    if sum(gpu.used_mib or 0 for gpu in cards) - traced_mib >= occupancy.settings.idle_threshold * len(cards) or any(
        each.user is None or each.used_mib is None for each in processes
    ):
        raise RefusedError("the processes on its GPU cannot be told apart from here")
    pids = {each.pid for each in processes if each.container == run.container}
    if len(pids) > 1:
        raise RefusedError(
            f"{len(pids)} of its processes use CUDA, and the driver cannot move what they share, as under NCCL"
        )
    if not pids:
        return None
    sizes = [used_by(run.container, gpu) for gpu in cards]
    _check_ram(sum(sizes), run, occupancy, ram_in_use_mib)
    pid = pids.pop()
    return CudaProcess(pid, _numbers(f"/proc/{pid}/status", "NSpid")[-1], max(sizes))


def _check_ram(mib: int, run: Record, occupancy: Occupancy, in_use_mib: int | None) -> None:
    needs = f"its {format_size(mib)} of GPU memory would move to RAM"
    limit = run.job.ram_mib
    if limit and (in_use_mib is None or in_use_mib + mib + _SPARE_JOB_RAM_MIB > limit):
        raise RefusedError(f"{needs}, beyond its `ram` of {format_size(limit)}", "Give such a job more `ram`.")
    available = _numbers("/proc/meminfo", "MemAvailable")[0] // 1024
    # Other jobs may yet take the RAM that is reserved for them.
    spare = max((available if limit else min(available, occupancy.now().ram_mib)) - _SPARE_RAM_MIB, 0)
    if mib > spare:
        raise RefusedError(f"{needs}, and the host can spare {format_size(spare)}")


def _numbers(file: str, key: str) -> list[int]:
    try:
        line = re.search(rf"(?m)^{key}:(.*)", Path(file).read_text(errors="replace"))
    except OSError as error:
        raise RefusedError(f"{file} cannot be read: {error.strerror}") from None
    if not line:
        raise RefusedError(f"{file} has no {key}")
    return list(map(int, re.findall(r"[0-9]+", line[1])))
