"""What the API needs of a machine as a whole: its GPUs, its engine and its queue, with every user's jobs.

`Backend` is about one job of the caller's. A launch needs only that, and does not load this module.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from launcher.backends.status import Status
from launcher.errors import Exit, LaunchError
from launcher.host import Gpu, Host
from launcher.settings import Settings


@dataclass(frozen=True)
class HostJob:
    """A job that has a container or a ticket on the machine, and no record that we can read."""

    id: str
    name: str
    user: str
    is_own: bool = False
    """It is the caller's, and would be in the history if that could be read."""


@dataclass(frozen=True)
class Usage:
    """One user's use of the GPUs. A share counts as its part of the card."""

    user: str
    jobs: int
    """Those that were started, with each run of a sweep as one."""
    gpu_hours: float
    idle_gpu_hours: float
    since: float
    """The start of the period, or of the host's data if they begin later."""


@dataclass(frozen=True)
class BuiltImage:
    """An image that was built for the caller. Its size includes that of its base."""

    name: str
    used_at: float
    bytes: int


@dataclass(frozen=True)
class Check:
    """The result of one of `doctor`'s checks."""

    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    hint: str = ""
    exit_code: int = 0

    @classmethod
    def failure(cls, name: str, error: LaunchError) -> "Check":
        """Return the check that an error has ended."""
        code = Exit.UNFIT if error.exit_code == Exit.UNFIT else Exit.UNAVAILABLE
        return cls(name, "failed", error.message, error.hint, code)


@dataclass(frozen=True)
class Findings:
    """A machine's checks, and the cards that a container could be tried on."""

    checks: list[Check]
    host: Host
    cards: Sequence[Gpu]


class Machine(Protocol):
    """A machine that users share. But for the checks, a method raises if what it needs does not answer."""

    def hardware(self) -> Host:
        """Return the driver and the GPUs. It needs no engine."""

    def image_env(self, image: str) -> dict[str, str] | None:
        """Return an image's variables, or None if it is not there. Nothing is pulled."""

    def check(self, image: str) -> Findings:
        """Check all that a job in this image needs, without starting a container. A fault is a failed check."""

    def check_toolkit(self, image: str, findings: Findings) -> list[Check]:
        """Check that a container gets each of the findings' cards. A fault is a failed check."""

    def status(self, settings: Settings) -> Status:
        """End the reservations that have expired, and return who holds what and who waits."""

    def usage(self, since: float, settings: Settings) -> list[Usage]:
        """Return each user's use of the GPUs from that Unix time on."""

    def jobs(self, settings: Settings) -> list[HostJob]:
        """Return every user's jobs and runs that hold something or wait."""

    def cancel(self, job: HostJob, reason: str, settings: Settings) -> None:
        """Stop anybody's job, and return when it holds and awaits nothing. Its owner is told the `reason`."""

    def mounted_paths(self) -> Collection[str]:
        """Return the paths that running containers mount."""

    def built_images(self, settings: Settings) -> list[BuiltImage]:
        """Return the images that were built for the caller, each with the time when a job last asked for it."""

    def remove_image(self, image: BuiltImage, settings: Settings) -> None:
        """Remove a built image, unless a job has asked for it since its `used_at`."""
