"""Finding the line that matters, in output of the usual size and of ten times that."""

import time
import tracemalloc
from functools import partial
from statistics import median

from benchmarks.figures import Figure, duration, interleaved
from benchmarks.stage import TrialError
from launcher.diagnosis import find_failure
from launcher.runs.log import Excerpt, Stream

TARGET_MS = 50

_MEGABYTE = b"Epoch: 001, Loss: 0.1234, Val: 0.8120, Test: 0.79\n" * 20_000
_ERROR = b'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\nKeyError: 0\n'


def measure(quick: bool) -> list[Figure]:
    megabytes = 10 if quick else 1000
    (large, large_peak), (small, small_peak) = _excerpt(megabytes), _excerpt(megabytes // 10)
    ours, tenth = interleaved(5 if quick else 45, partial(_find, large), partial(_find, small))
    name, peaks = f"the failure's line in {megabytes:,} MB of output", f"{large_peak / small_peak:.2f} times"
    times, is_fast = f"{median(ours) / median(tenth):.2f} times", median(ours) * 1000 < TARGET_MS
    return [
        Figure(name, duration(ours), f"a tenth: {duration(tenth)}", times, f"under {TARGET_MS} ms", is_fast),
        Figure(
            "its peak memory",
            f"{large_peak / 1e6:.1f} MB",
            f"a tenth: {small_peak / 1e6:.1f} MB",
            peaks,
            "constant",
            large_peak < 1.1 * small_peak,
        ),
    ]


def _excerpt(megabytes: int) -> tuple[Excerpt, int]:
    """Return what a supervisor keeps of that much output, and the peak of memory for keeping and searching it."""
    excerpt = Excerpt()
    tracemalloc.start()
    for piece in [_MEGABYTE] * megabytes + [_ERROR]:
        excerpt.add(Stream.STDERR, piece)
    _find(excerpt)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return excerpt, peak


def _find(excerpt: Excerpt) -> float:
    began = time.perf_counter()
    if find_failure(str(excerpt), 1).where != "train.py:9":
        raise TrialError("the error was not found")
    return time.perf_counter() - began
