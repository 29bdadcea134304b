"""What is known about an attempt that has ended, and what is concluded from it."""

from collections.abc import Collection
from dataclasses import dataclass

from msgspec import Struct

from launcher.host import Gpu, Host
from launcher.job import Job


class Evidence(Struct, frozen=True):
    """Everything that was observed of an attempt that has ended."""

    output: str = ""
    """The start and the end of stdout and stderr, merged in the order of their arrival."""
    exit_code: int = 1
    oom_killed: bool = False
    gpus: tuple[Gpu, ...] = ()
    """The job's cards in cuda:N order, as they were at their fullest shortly before its end."""
    neighbours: tuple[str, ...] = ()
    """Who else was on them, such as "train-3f2a (alice, 12 GiB)"."""
    share_mib: int | None = None
    peak_mib: int | None = None
    ram_mib: int | None = None
    ipc: str = "host"
    data_dir: str = ""
    """The dataset cache's path on the host."""
    image: str = ""
    host: Host | None = None
    job: Job | None = None
    code_files: Collection[str] = ()

    @property
    def free_mib(self) -> int | None:
        """What was left on its fullest card. Its peak counts too, since that can fall between two samples."""
        figures = [gpu.free_mib for gpu in self.gpus if gpu.free_mib is not None]
        if not figures:
            return None
        largest = max(gpu.total_mib or 0 for gpu in self.gpus)
        return max(min(*figures, largest - (self.peak_mib or 0)), 0) if largest else min(figures)

    @property
    def may_hang_in_p2p(self) -> bool:
        """Whether NCCL may use peer-to-peer transfers between consumer cards, where they often never complete."""
        is_disabled = self.job is not None and self.job.env.get("NCCL_P2P_DISABLE") == "1"
        return sum(not gpu.data_centre for gpu in self.gpus) > 1 and not is_disabled


@dataclass(frozen=True)
class Failure:
    """What happened to a failed run, in the words of its own output or else of the launcher."""

    line: str
    where: str | None = None
    """The last place in the user's own code, as `train.py:12`."""

    def __str__(self) -> str:
        return f"{self.line} ({self.where})" if self.where else self.line


@dataclass(frozen=True)
class Diagnosis:
    """The cause of a failure, and what to do about it."""

    cause: str
    hint: str
    """Takes only numbers and a module's name from the job's output, since the rest may hold secrets."""
