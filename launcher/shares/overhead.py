"""Measures what a job holds of a card outside torch's allocator: its CUDA contexts, and what other libraries take.

That is NVML's figure less torch's, but the two are never read at one moment. An overhead that is too high would lower
the guard's cap and fail a job within its share, so every figure here is a lower bound. Sizes are in MiB.
"""

from collections import deque

from launcher.guard import USUAL_CONTEXT_MIB

LEAST_CONTEXT_MIB, LARGEST_CONTEXT_MIB = 128, 1024

_MAX_UNRESOLVED = 16


class Overhead:
    """The overhead of one set of processes on one card."""

    def __init__(self) -> None:
        self.largest = 0.0
        self._unresolved: deque[tuple[float, int]] = deque(maxlen=_MAX_UNRESOLVED)
        """NVML's samples, with their times, for which torch's figures are not in yet."""
        self._measured = 0.0
        self._measured_processes = 0
        self._contexts = 0.0
        self._at_least = 0.0
        self._limit_kept: int | None = None
        self._last_reserved = 0.0

    def of(self, processes: int) -> float:
        """Return the overhead of so many processes. Each that has not been measured counts for a usual context."""
        unmeasured = USUAL_CONTEXT_MIB * max(processes - self._measured_processes, 0)
        return max(self._measured + unmeasured, self._at_least)

    def add_sample(self, now: float, used: int) -> None:
        """Take in what NVML shows of the job."""
        self._unresolved.append((now, used))

    def resolve(self, reported_until: float, peak_reserved: float, processes: int) -> None:
        """Subtract torch's peak, as it was reported at that time, from each earlier sample.

        The result is too low while torch is below its peak. Contexts do not shrink, so their part is remembered.
        """
        while self._unresolved and self._unresolved[0][0] < reported_until:
            found = self._unresolved.popleft()[1] - peak_reserved
            self._contexts = min(max(self._contexts, found), LARGEST_CONTEXT_MIB * processes)
            found = max(found, self._contexts)
            is_plausible = found >= LEAST_CONTEXT_MIB * processes
            self._measured, self._measured_processes = (found, processes) if is_plausible else (0.0, 0)
            self.largest = max(self.largest, found)

    def correct(self, used: int, reserved: float, processes: int, limit: int | None) -> None:
        """Raise the overhead if torch keeps to its cap under that limit, and the job is beyond the limit all the same.

        `resolve` cannot see this once the cap keeps torch below an earlier peak.
        """
        if reserved == self._last_reserved:
            self._at_least = min(self._at_least, used - reserved)
        kept = limit if limit and reserved + self.of(processes) <= limit else None
        if kept and self._limit_kept and self._limit_kept <= kept < used:
            self._at_least = self.of(processes) + used - kept
        self._limit_kept, self._last_reserved = kept, reserved
