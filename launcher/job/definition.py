"""A job: what a job file asks for, checked and with its paths made absolute.

Records store these values, so a field is never renamed and a new one has a default.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from launcher.values import replace

MAX_RUNS = 10_000
DEFAULT_IMAGE = "nvcr.io/nvidia/pyg:23.11-py3"
BUILT_IMAGE = "pyg-launch-build"
PROJECT_DIR = "/workspace/project"
DATA_DIR = "/workspace/data"
OUTPUT_DIR = "/workspace/output"
CACHE_DIR = "/workspace/cache"
HOME_DIR = "/workspace/home"
INPUT_DIR = "/workspace/input"
GUARD_DIR = "/.pyg-launch"
WORKSPACE_DIR = "/workspace"

VARIABLE_NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"
SET_BY_LAUNCHER = {
    "CUDA_VISIBLE_DEVICES": "choose cards with gpus.ids",
    "NVIDIA_VISIBLE_DEVICES": "choose cards with gpus.ids",
    "CUDA_DEVICE_ORDER": "order cards with gpus.order",
}
"""The variables that a job may not set, each with what to do instead."""

EACH_COMMAND = "${{ command }}"
"""The command of a sweep whose parameter `command` holds a whole command line for each run."""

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
class EnvFile:
    """A file of variables. Only its path is stored."""

    path: str
    required: bool = True
    format: Literal["raw"] | None = None


@dataclass(frozen=True)
class Device:
    """A device of the host, or a folder of them, that the container may use."""

    source: str
    target: str
    permissions: str = "rwm"

    def __str__(self) -> str:
        return f"{self.source}:{self.target}:{self.permissions}"


@dataclass(frozen=True)
class Ulimit:
    """A limit of the job's processes. -1 stands for none."""

    soft: int
    hard: int

    def __str__(self) -> str:
        return str(self.soft) if self.soft == self.hard else f"{self.soft}:{self.hard}"


@dataclass(frozen=True)
class Build:
    """The Dockerfile that a job's image is built from."""

    context: str
    dockerfile: str
    args: dict[str, str] = field(default_factory=dict)
    base: str | None = None
    """The image that its last stage starts from, where the Dockerfile says so plainly."""


@dataclass(frozen=True)
class Port:
    """A port of the container that appears on the host's 127.0.0.1."""

    container: int
    host: int | None = None
    """None for the same number if that is free, and else any."""


@dataclass(frozen=True)
class Range:
    """The range from which a parameter's values are drawn."""

    min: float
    max: float
    log: bool = False
    integer: bool = False
    q: float | None = None
    """Each draw is rounded to a multiple of it."""
    values: tuple[str, ...] = ()
    """If there are any, a draw is the position of one of them."""


@dataclass(frozen=True)
class Objective:
    """What better means."""

    direction: Literal["max", "min"]
    metric: str

    def best_of(self, values: Iterable[float]) -> float:
        """Return the best of some values of the metric."""
        return max(values) if self.direction == "max" else min(values)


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
class Origin:
    """Where a job came from that another machine has sent. Its paths are that machine's."""

    project: str
    key: str
    """Names the copy of the project on the host."""
    env_file: tuple[EnvFile, ...] = ()
    from_files: tuple[str, ...] = ()
    """Those of the job's `secrets` and `env` that these files hold."""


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
    """Each run has a view of the project, and what it writes stays there."""
    workdir: str = PROJECT_DIR
    gpus: Gpus = Gpus()
    cpu_fallback: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()
    pip: tuple[str, ...] = ()
    """The lines of one requirements file. Paths that start with `./` lie in the code's folder."""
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
    """Each parameter's values. The keys of mappings are parameters of their own, named like `model.lr`."""
    parallel: int | None = None
    nodes: int = 1
    slurm: Slurm = Slurm()
    notify: Command | None = None
    session: Literal["shell", "notebook"] | None = None
    log_limit_mib: int | None = None
    idle_timeout: float | None = None
    guard: bool = True
    build: Build | None = None
    data_at: tuple[str, ...] = ()
    """Further places of the dataset cache in the container."""
    metrics: str | dict[str, str] | None = None
    """A file in the output folder, or patterns by the names of their metrics."""
    ranges: dict[str, Range] = field(default_factory=dict)
    """Of the parameters whose values were drawn."""
    samples: int | None = None
    ports: tuple[Port, ...] = ()
    inputs: tuple[Mount, ...] = ()
    """The outputs of the jobs of `--after`."""
    preemptible: bool = False
    has_file: bool = True
    """Without one, `file` is a made-up name in the folder where the job was defined."""
    env_file: tuple[EnvFile, ...] = ()
    entrypoint: tuple[str, ...] | None = None
    """None keeps the image's, and an empty one drops it."""
    devices: tuple[Device, ...] = ()
    cap_add: tuple[str, ...] = ()
    tmpfs: dict[str, str] = field(default_factory=dict)
    """The mount options of each path."""
    ulimits: dict[str, Ulimit] = field(default_factory=dict)
    in_place: bool = False
    """Every run works in the project as it is: `snapshot: false` was typed."""
    objective: Objective | None = None
    dotted_keys: tuple[str, ...] = ()
    """The keys of `sweep` that have a dot of their own, as Hydra's do."""
    underscored: tuple[str, ...] = ()
    """The parameters whose options in `${{ args }}` keep their underscores."""
    fail_fast: bool = True
    stepped: tuple[str, ...] = ()
    """The parameters that were written with `from` and `to`."""
    search: Literal["random", "tpe"] | None = None
    """Under `tpe`, the drawn values in `sweep` are only examples: each run gets its own when it starts."""
    prune: bool = False
    origin: Origin | None = None

    def without_sent_variables(self) -> "Job":
        """Return the job without what the env files of its `origin` have added to `env` and `secrets`."""
        if not (sent := self.origin and self.origin.from_files):
            return self
        env = {name: value for name, value in self.env.items() if name not in sent}
        return replace(self, env=env, secrets=tuple(name for name in self.secrets if name not in sent))

    @property
    def source(self) -> str:
        """What messages call the job's definition: its file, or else its name."""
        return self.file if self.has_file else self.name

    def on_host(self, path: str) -> Path | None:
        """Return where a path of the container lies in the code's folder, or None if it lies elsewhere."""
        return self.code / Path(path).relative_to(PROJECT_DIR) if Path(path).is_relative_to(PROJECT_DIR) else None

    @property
    def workspace_folder(self) -> str | None:
        """The host's folder that the job mounts on /workspace, if it does."""
        return next((mount.source for mount in self.mounts if mount.target == WORKSPACE_DIR), None)

    def workspace_mount_points(self) -> list[Path]:
        """Return the places in that folder which the launcher's own mounts cover."""
        if not (folder := self.workspace_folder):
            return []
        of_user = {"root": (), "caller": (CACHE_DIR, HOME_DIR)}.get(self.user, (HOME_DIR,))
        targets = [PROJECT_DIR, DATA_DIR, OUTPUT_DIR, *of_user, *(mount.target for mount in self.inputs)]
        return [folder / Path(target).relative_to(WORKSPACE_DIR) for target in targets]

    def runs(self) -> Iterator["Job"]:
        """Yield one job for each point of the sweep's grid; without a sweep, the job itself."""
        axes = self._axes()
        for positions in itertools.product(*(range(len(self.sweep[axis[0]])) for axis in axes)):
            at = {name: position for axis, position in zip(axes, positions, strict=True) for name in axis}
            point: dict[str, tuple[str, ...]] = {name: (values[at[name]],) for name, values in self.sweep.items()}
            command = point["command"][0] if self.lists_commands else self.command
            yield replace(
                self, command=command, sweep=point, ranges={}, samples=None, stepped=(), search=None, prune=False
            )

    @property
    def is_search(self) -> bool:
        """Whether it is a sweep that looks for the best of its draws."""
        return bool(self.objective and (self.search or self.prune))

    @property
    def searched(self) -> list[str]:
        """The parameters whose best values a search looks for. A seed is never one."""
        return [name for name in self.ranges if not is_seed(name)]

    @property
    def listed(self) -> list[str]:
        """The parameters that are neither drawn nor seeds. Each of their combinations is searched on its own."""
        return [name for name in self.sweep if name not in self.ranges and not is_seed(name)]

    @property
    def study_keys(self) -> list[str]:
        """The keys of `sweep` in which the studies of a search differ."""
        return list(dict.fromkeys(self.key_of(name) for name in self.listed if len(set(self.sweep[name])) > 1))

    @property
    def lists_commands(self) -> bool:
        """Whether each run has a command line of its own, as with `--commands`."""
        return self.command == EACH_COMMAND and "command" in self.sweep

    def for_each_command(self) -> list["Job"]:
        """Return the job once for each command line that its runs have."""
        if not self.lists_commands:
            return [self]
        return [replace(self, command=line) for line in dict.fromkeys(self.sweep["command"])]

    @property
    def grid_size(self) -> int:
        """The number of runs of a sweep; 0 without a sweep."""
        return math.prod(len(self.sweep[axis[0]]) for axis in self._axes()) if self.sweep else 0

    @property
    def parameters(self) -> dict[str, str]:
        """The values of the grid's first point, which for one of `runs()` is its only one."""
        return {key: values[0] for key, values in self.sweep.items()}

    def key_of(self, parameter: str) -> str:
        """Return the key of `sweep` that a parameter comes from."""
        return parameter if parameter in self.dotted_keys else sweep_key(parameter)

    def _axes(self) -> list[list[str]]:
        """Group the parameters that change together: the keys of one list of mappings, and all that are drawn."""
        axes: dict[str, list[str]] = {}
        # A search goes draw by draw, so that more samples keep the numbers of its runs.
        for name in dict.fromkeys([*self.ranges, *self.listed, *self.sweep]) if self.is_search else self.sweep:
            axes.setdefault("" if name in self.ranges else self.key_of(name), []).append(name)
        return list(axes.values())


def is_seed(parameter: str) -> bool:
    """Tell whether a parameter is a seed, such as `seed` or `data_seed`."""
    return "seed" in parameter.lower()


def sweep_key(parameter: str) -> str:
    """Return the key of `sweep` that a parameter comes from: `model` for `model.lr`."""
    return parameter.partition(".")[0]


class Option(NamedTuple):
    """An option such as `--name`, which sets one key to plain text."""

    flag: str
    key: str
    text: str


Override = str | Option
"""A change of one key. A string is `KEY=VALUE`, as for `--set`."""
