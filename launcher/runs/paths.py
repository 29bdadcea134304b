"""Every path of a run, and the lock that shows its supervisor to be alive."""

import fcntl
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_BALLAST_BYTES = 512 * 1024


def host_state(state_dir: str) -> Path:
    """Homes are often shared between machines, and neither SQLite nor a PID can be."""
    return Path(state_dir, "hosts", os.uname().nodename)


@dataclass(frozen=True)
class RunFolder:
    state_dir: str
    id: str

    @property
    def path(self) -> Path:
        return Path(self.state_dir, "runs", self.id)

    @property
    def log(self) -> Path:
        return self.path / "log"

    @property
    def output(self) -> Path:
        return self.path / "output"

    @property
    def snapshot(self) -> Path:
        return self.path / "code"

    def claim(self) -> int | None:
        """Become the run's supervisor for as long as the descriptor is open; None if it has one.

        The lock file holds some disk space, for `give_space_back` to hand to the record on a full disk.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        for _ in range(5):  # `is_supervised` holds it for an instant.
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with suppress(OSError):
                    os.posix_fallocate(lock, 0, _BALLAST_BYTES)
                return lock
            time.sleep(0.01)
        os.close(lock)
        return None

    def is_supervised(self) -> bool:
        try:
            with (self.path / "lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False


def give_space_back(lock: int) -> None:
    with suppress(OSError):
        os.ftruncate(lock, 0)
