"""What /proc says about processes."""

import os
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from launcher.supervisor.main import PROCESS_NAME
from tests.bench import Engine


def cpu_seconds(pids: Iterable[int]) -> float:
    """User and system time, with that of children that have ended."""
    return sum(int(ticks) for pid in pids for ticks in _stat(pid)[11:15]) / os.sysconf("SC_CLK_TCK")


def loads(groups: Mapping[str, Collection[int]], seconds: float) -> dict[str, float]:
    """The part of one core that each group of processes takes in the next so many seconds."""
    before, began = {name: cpu_seconds(pids) for name, pids in groups.items()}, time.monotonic()
    time.sleep(seconds)
    after, took = {name: cpu_seconds(pids) for name, pids in groups.items()}, time.monotonic() - began
    return {name: (after[name] - before[name]) / took for name in groups}


def pss_mb(pids: Iterable[int]) -> float:
    """Memory, with each shared page divided among its users."""
    return sum(_megabytes(pid, "smaps_rollup", "Pss") for pid in pids)


def peak_rss_mb(pid: int) -> float:
    return _megabytes(pid, "status", "VmHWM")


def is_supervisor(pid: int) -> bool:
    return _read(pid, "comm").strip() == PROCESS_NAME


def of_engine(engine: Engine) -> list[int]:
    """dockerd and its containerd."""
    dockerd = int((engine.dir / "pid").read_text())
    return [dockerd, *children([dockerd])]


def parent(pid: int) -> int:
    """0 once the process has gone."""
    return int(fields[1]) if (fields := _stat(pid)) else 0


def children(parents: Collection[int]) -> list[int]:
    pids = (int(folder.name) for folder in Path("/proc").glob("[0-9]*"))
    return [pid for pid in pids if parent(pid) in parents]


def descendants(parents: Collection[int]) -> list[int]:
    found = children(parents)
    return found and [*found, *descendants(found)]


def _stat(pid: int) -> list[str]:
    return _read(pid, "stat").rpartition(")")[2].split()


def _megabytes(pid: int, file: str, key: str) -> float:
    lines = _read(pid, file).splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{key}:")) * 1024 / 1e6


def _read(pid: int, file: str) -> str:
    """Empty once the process has gone."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/{file}").read_text(errors="replace")
    return ""
