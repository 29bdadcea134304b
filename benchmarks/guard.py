"""What the guard adds to the start of every Python process in a job. It is compiled each time, as in a container."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.figures import Figure, duration, interleaved
from launcher.guard import GuardFolder

TARGET_MS = 10


def measure(quick: bool) -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        GuardFolder(Path(folder)).install("caller")
        ours, bare = interleaved(5 if quick else 100, partial(_start, PYTHONPATH=folder), _start)
    added_ms = (median(ours) - median(bare)) * 1000
    beside, target = f"without: {duration(bare)}", f"under {TARGET_MS} ms"
    return [
        Figure(
            "Python's start with the guard",
            duration(ours),
            beside,
            f"{added_ms:.1f} ms more",
            target,
            added_ms < TARGET_MS,
        )
    ]


def _start(**env: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-B", "-c", "pass"], env=env, check=True)
    return time.perf_counter() - began
