"""The interface to a container engine, in plain values.

Every method may block, and raises the errors of `runtime.errors`. Calls that expect a prompt answer have a time limit.
"""

import socket
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from launcher.host import Gpu
from launcher.placement import Reservation
from launcher.runs.record import EngineIdentity
from launcher.runtime.gpu_access import GpuAccess, GpuRequest
from launcher.runtime.request import ContainerRequest, EngineTraits, OneShotRequest

OutputSink = Callable[[int, bytes], None]
"""Takes the number of a stream, 1 or 2, and bytes from it."""


class EngineInfo(Struct, frozen=True):
    """What an engine says of itself."""

    identity: EngineIdentity
    version: str
    cores: tuple[int, ...]
    """The numbers of those that its containers may use."""
    ram_mib: int
    socket_path: str | None = None
    """None if it is reached over the network."""
    is_remote: bool = False
    runtimes: tuple[str, ...] = ()
    kind: Literal["Docker", "Podman"] = "Docker"
    is_snap: bool = False
    image_folder: str = ""

    @property
    def cpus(self) -> int:
        """How many cores it has."""
        return len(self.cores)


class LocalImage(Struct, frozen=True):
    """An image that the engine has."""

    id: str
    digest: str
    """The registry's where it has one, else the id."""
    env: dict[str, str]
    bytes: int = 0
    """Its size, with the layers that it shares with other images."""
    entrypoint: tuple[str, ...] = ()
    stop_signal: int = 15
    names: tuple[str, ...] = ()


class BuildRequest(Struct, frozen=True):
    """All that an image is built from."""

    dockerfile: bytes
    context: Path | Mapping[str, str | Path]
    """A folder, or by their names in the build: texts, and files or empty folders of the host."""
    ignore: bytes = b""
    """The lines of a .dockerignore, which replace those of the folder."""
    args: Mapping[str, str] = {}
    secret: str = ""
    """The file /run/secrets/launch of a step with `--mount=type=secret,id=launch`."""
    masked: tuple[str, ...] = ()
    """Texts to hide in the build's output."""
    uses_cache: bool = True


class BuildLine(NamedTuple):
    """What a build reports: an image that it takes from, a step that runs, a step's output, or other progress."""

    kind: Literal["base", "step", "output", "progress"]
    text: str


class PullProgress(NamedTuple):
    """How far a pull has come."""

    layers_done: int
    layers: int
    bytes: int


class ContainerExit(Struct, frozen=True):
    """How a container ended, as far as the engine knows."""

    code: int
    started_at: float | None
    """None if it never ran; the other fields then mean nothing."""
    finished_at: float
    oom_killed: bool = False
    engine_restarted: bool = False
    """The engine has gone down, and stopped its containers, since this one started."""
    output_has_gap: bool = False
    """Some output came from the engine's own log, so a few lines may be missing or repeated."""


class Container(Protocol):
    """One container, from its start to its exit. Other threads may use it while one follows it."""

    def start(self, interactive: bool = False) -> None:
        """Attach to the container and start it."""

    def take_terminal(self) -> socket.socket:
        """Return the two-way stream of a container that was started as interactive."""

    def resize(self, columns: int, lines: int) -> None:
        """Set the size of the container's terminal."""

    def follow(self, sink: OutputSink) -> ContainerExit:
        """Pass on the container's output until it exits. After an error, a new call goes on where this one ended."""

    def variables(self) -> dict[str, str]:
        """Return the container's environment, secrets included."""

    def cpu_seconds(self) -> float | None:
        """Return the CPU time that the container has used, or None if the engine does not count it."""

    def ram_mib(self) -> int | None:
        """Return the RAM that the container uses and could not give up, or None if the engine does not count it."""

    def is_paused(self) -> bool:
        """Tell whether the container is paused. Raises ContainerGoneError if it no longer runs."""

    def set_paused(self, paused: bool) -> None:
        """Freeze all of the container's processes, or let them go on, unless that is so already."""

    def stop(self, grace: float | None = None) -> None:
        """Send SIGTERM, and SIGKILL after the grace, by default the job's. The engine does so even if we die."""

    def close(self) -> None:
        """Close the connections to the engine. The container stays as it is."""


class Process(Protocol):
    """A further process in a container. One thread may write to it while another follows it."""

    def write(self, data: bytes) -> None:
        """Write to its stdin. No data ends that."""

    def resize(self, columns: int, lines: int) -> None:
        """Set the size of its terminal."""

    def follow(self, sink: OutputSink) -> int:
        """Pass on its output until it exits, and return its exit code."""


class LedgerEvents(Protocol):
    """A subscription to changes among the launcher's containers."""

    def __iter__(self) -> Iterator[None]:
        """Yield whenever the ledger has changed, until the subscription is closed."""

    def close(self) -> None:
        """End the subscription. Another thread may do so."""


class Runtime(Protocol):
    """A container engine."""

    info: EngineInfo

    def gpu_accesses(self) -> Sequence[GpuAccess]:
        """Return the ways to ask for GPUs that this engine may honour, the likeliest first. Raise if it has none."""

    def gpu_request(self, cards: Sequence[Gpu]) -> GpuRequest:
        """Return the likeliest request for exactly these cards. Raise if each would give other ones.

        If the engine refuses it at the start with a TransientError, the next call returns another.
        """

    def traits(self) -> EngineTraits:
        """Return what shapes a request to this engine."""

    def host_path(self, path: str) -> str:
        """Translate one of our paths to the engine's. They differ where the launcher itself runs in a container."""

    def reservations(self) -> list[Reservation]:
        """List the launcher's containers, of all users, that have not exited. The oldest comes first."""

    def containers(self, user: str | None = None) -> list[Reservation]:
        """List the launcher's containers, also those that have exited."""

    def mounted_paths(self) -> set[str]:
        """Return the host paths that any running container mounts."""

    def ledger_events(self, cards: Collection[str] | None = None) -> LedgerEvents:
        """Subscribe to the ends of all reservations, or to the beginnings and ends of those on some cards.

        The caller may change that collection later.
        """

    def create(self, request: ContainerRequest, warn: Callable[[str], None] = ...) -> str:
        """Create a container and return its id. The job's secrets are read from our environment.

        `warn` is told of each part of the request that the engine has discarded.
        """

    def container(self, container_id: str, output_since: float = 0.0) -> Container:
        """Return a handle. If it is followed without being started, its output is read from `output_since` on."""

    def started_at(self, container_id: str) -> float | None:
        """Return when a container started, or None if it never has."""

    def stop_grace(self, container_id: str) -> float:
        """Return the seconds that a container is given between SIGTERM and SIGKILL."""

    def remove(self, container_id: str) -> None:
        """Remove a container, killing it if need be. One that is gone already is no error."""

    def remove_unstarted(self, container_id: str) -> bool:
        """Remove a container only if it has never started, and tell whether it is gone."""

    def run_once(self, request: OneShotRequest) -> tuple[int, str]:
        """Run a short helper container to its end, remove it, and return its exit code and its output."""

    def find_image(self, name: str) -> LocalImage | None:
        """Look up an image without pulling it."""

    def pull(self, name: str) -> Iterator[PullProgress]:
        """Pull an image, and yield as it advances."""

    def check_builder(self) -> None:
        """Raise an error with the cure if this host lacks what a build needs."""

    def build(self, name: str, request: BuildRequest, on_line: Callable[[BuildLine], None]) -> None:
        """Build an image under that name. The build ends if `on_line` raises, or this process ends."""

    def name_image(self, image_id: str, name: str) -> None:
        """Give an image one more name, as REPOSITORY:TAG."""

    def remove_image(self, name: str) -> None:
        """Take a name from an image, which is deleted with its last name. The engine refuses while it is in use."""

    def start_process(self, container_id: str, command: Sequence[str], terminal: bool) -> Process:
        """Start a further process in a container that runs, with its user, variables and working folder."""
