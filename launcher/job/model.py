"""A job: what a job file asks for, checked and with its paths made absolute.

Records store these values, so a field is never renamed and a new one has a default.
"""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

MAX_RUNS = 10_000
DEFAULT_IMAGE = "nvcr.io/nvidia/pyg:23.11-py3"
PROJECT_DIR = "/workspace/project"
DATA_DIR = "/workspace/data"
OUTPUT_DIR = "/workspace/output"
CACHE_DIR = "/workspace/cache"
GUARD_DIR = "/.pyg-launch"

Command = str | tuple[str, ...]
"""A string is for a shell; a tuple runs as it is."""


@dataclass(frozen=True)
class Gpus:
    """The GPUs that a job asks for."""

    count: int | Literal["all"] = 1
    memory_mib: int | Literal["auto"] | None = None
    exclusive: bool = False
    ids: tuple[str, ...] = ()
    model: str | None = None
    order: Literal["pci", "fastest", "ids"] = "pci"


@dataclass(frozen=True)
class Mount:
    """A path of the host that appears in the container."""

    source: str
    target: str
    read_only: bool = False


@dataclass(frozen=True)
class Prepare:
    """The command that fills the dataset cache before a job runs."""

    command: Command
    creates: str | None = None

    def variables(self, env: dict[str, str]) -> dict[str, str]:
        """Return the variables that the command names. With other values, it is another command."""
        named = re.findall(r"\$\{?(\w+)", self.command) if isinstance(self.command, str) else ()
        return {name: env[name] for name in named if name in env}


@dataclass(frozen=True)
class Slurm:
    """A job's options for Slurm."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    runtime: Literal["pyxis", "apptainer"] | None = None
    tasks: Literal["per-node", "per-gpu"] | None = None
    setup_partition: str | None = None


@dataclass(frozen=True)
class Job:
    """A checked job file. Its fields are the file's keys, with sizes in MiB and durations in seconds."""

    file: str
    name: str
    code: str
    command: Command
    args: tuple[str, ...] = ()
    image: str = DEFAULT_IMAGE
    snapshot: bool = False
    workdir: str = PROJECT_DIR
    gpus: Gpus = Gpus()
    cpu_fallback: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()
    pip: tuple[str, ...] = ()
    prepare: Prepare | None = None
    timeout: float | None = None
    stop_grace: float = 5.0
    retries: int = 0
    priority: int = 0
    cpus: int | None = None
    ram_mib: int | None = None
    ipc: Literal["host", "private"] = "host"
    shm_size_mib: int | None = None
    network: str | None = None
    user: str = "caller"
    torchrun: bool | int = False
    sweep: dict[str, tuple[str, ...]] = field(default_factory=dict)
    parallel: int | None = None
    nodes: int = 1
    slurm: Slurm = Slurm()
    notify: Command | None = None
    session: Literal["shell", "notebook"] | None = None
    log_limit_mib: int | None = None
    idle_timeout: float | None = None
    guard: bool = True

    def runs(self) -> Iterator["Job"]:
        """Yield one job for each point of the sweep's grid; without a sweep, the job itself."""
        for values in itertools.product(*self.sweep.values()):
            yield replace(self, sweep={key: (value,) for key, value in zip(self.sweep, values, strict=True)})

    @property
    def grid_size(self) -> int:
        """The number of runs of a sweep; 0 without a sweep."""
        return math.prod(map(len, self.sweep.values())) if self.sweep else 0

    @property
    def parameters(self) -> dict[str, str]:
        """The values of the grid's first point, which for one of `runs()` is its only one."""
        return {key: values[0] for key, values in self.sweep.items()}
