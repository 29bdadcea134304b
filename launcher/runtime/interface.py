"""The plain values that a container engine takes and gives."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from launcher.runs.record import EngineIdentity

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
