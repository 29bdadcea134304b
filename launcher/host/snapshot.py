"""A snapshot of a machine's driver and GPUs. `launcher.host.nvml` takes one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec import Struct


@dataclass(frozen=True)
class GpuProcess:
    """A process that holds memory on a GPU."""

    pid: int
    used_mib: int | None
    container: str | None = None
    """The full id of the container that it runs in, where its PID is visible to us."""
    user: str | None = None
    program: str | None = None


class Gpu(Struct, frozen=True):
    """A card, or a MIG instance of one. What NVML would not tell is None."""

    index: int
    """As nvidia-smi numbers it. A MIG instance has its parent's."""
    uuid: str
    name: str
    capability: tuple[int, int] | None = None
    total_mib: int | None = None
    free_mib: int | None = None
    used_mib: int | None = None
    """Without what the driver reserves for itself."""
    processes: tuple[GpuProcess, ...] = ()
    brand: str | None = None
    """In lower case, as NVIDIA_REQUIRE_* conditions spell it."""
    data_centre: bool = False
    speed: int | None = None
    """Cores times top clock in MHz."""
    one_process: bool = False
    """The compute mode admits a single process, so the card cannot be shared."""
    mig_instance: int | None = None
    fault: str | None = None
    """Why no job can use it, such as "has fallen off the bus"."""
    busy_percent: int | None = None
    """How much of the last second or less some kernel ran."""
    memory_bus_percent: int | None = None
    """How much of that time its memory was read or written."""
    device_nodes: tuple[str, ...] = ()
    """Such as /dev/nvidia2, whose number need not be the index. Empty where they are not known, as under WSL."""

    @property
    def number(self) -> str:
        """The number that nvidia-smi shows, such as `2`, or `2:0` for a MIG instance."""
        return str(self.index) if self.mig_instance is None else f"{self.index}:{self.mig_instance}"

    def __str__(self) -> str:
        return f"GPU {self.number} ({self.name})"


class Host(Struct, frozen=True):
    """A machine's driver and GPUs at one moment."""

    driver: str | None = None
    """None where the machine has no NVIDIA GPU at all. A broken driver is an error instead."""
    cuda: tuple[int, int] | None = None
    """The newest CUDA that the driver supports by itself."""
    gpus: tuple[Gpu, ...] = ()
    distances: Mapping[frozenset[str], int] = {}
    """For pairs of UUIDs: 0 if joined by NVLink, else the PCIe level, 10 (one switch) to 50 (far socket)."""
    machine: str = "x86_64"
    wsl: bool = False

    def cards(self, uuids: Iterable[str]) -> tuple[Gpu, ...]:
        """Return the GPUs with these UUIDs, in that order. Unknown ones are left out."""
        return tuple(gpu for uuid in uuids for gpu in self.gpus if gpu.uuid == uuid)


def as_devices(gpus: Iterable[Gpu]) -> str:
    """Describe a job's GPUs as `cuda:0 = GPU 2 (A100), …`."""
    return ", ".join(f"cuda:{number} = {gpu}" for number, gpu in enumerate(gpus)) or "no GPU"
