"""What is known about an attempt that has ended, and what is concluded from it."""

from dataclasses import dataclass

from launcher.host import Gpu, Host


@dataclass(frozen=True)
class Evidence:
    """Everything that was observed of an attempt that has ended."""

    output: str = ""
    """The start and the end of stdout and stderr, merged in the order of their arrival."""
    exit_code: int = 1
    oom_killed: bool = False
    gpus: tuple[Gpu, ...] = ()
    """The job's cards in cuda:N order, as last sampled."""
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


@dataclass(frozen=True)
class Diagnosis:
    """The cause of a failure, and what to do about it."""

    cause: str
    hint: str
    """Takes only numbers from the job's output, since the rest may hold secrets."""
