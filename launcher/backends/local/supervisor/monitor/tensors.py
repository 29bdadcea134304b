"""Combines the guard's reports with NVML's figures, to tell what a job needs of a card from what it only caches."""

import math
from collections import deque
from collections.abc import Collection, Sequence

from launcher.guard import USUAL_CONTEXT_MIB, ProcessReport

LEAST_CONTEXT_MIB, LARGEST_CONTEXT_MIB = 128, 1024

_FRAGMENTATION = 1.15
"""What torch reserves for tensors of changing sizes when it has to be sparing: 2,544 MiB for 2,193 on an H100."""
_SILENT_AFTER_S = 3.0
_FIRST_REPORT_TAKES_S = 0.5
_MAX_UNRESOLVED = 16


class TensorUsage:
    """What a job's processes hold through torch on one card, and what they hold besides. Sizes are in MiB."""

    def __init__(self, uuid: str) -> None:
        self.uuid = uuid
        self.has_reported = False
        self.peak_tensors = 0.0
        self.peak_held = 0.0
        """With the cache and the overhead. Unlike NVML's samples, it misses no spike."""
        self.needed = 0.0
        """The peak of the tensors, the overhead, and room for fragmentation."""
        self.is_capped = False
        self.keeps_cache = False
        self.overhead_at_last_report = 0.0
        self.running: list[ProcessReport] = []
        self.is_exiting = False
        """A process that reports no more still holds its memory."""
        self._measured_overhead = 0.0
        self._measured_processes = 0
        self._contexts = 0.0
        self._least_overhead = 0.0
        self._kept_to: int | None = None
        self._last_reserved = 0.0
        self._unresolved: deque[tuple[float, int]] = deque(maxlen=_MAX_UNRESOLVED)
        self._gone: set[tuple[int, float]] = set()
        self._pids_when_one_went: set[int] = set()

    @property
    def overhead(self) -> float:
        """What is held outside torch's allocator: the CUDA contexts, and what other libraries have taken."""
        return self._overhead_of(len(self.running))

    def could_shrink_to(self, mib: int) -> bool:
        """Tell whether the guard can bring the job's use down to that, by emptying torch's cache."""
        return bool(self.running) and self.overhead + sum(p.cards[self.uuid].tensors_mib for p in self.running) <= mib

    def check_overhead(self, used_mib: int, limit_mib: int | None) -> None:
        """Raise the overhead if torch keeps to its cap and the job is beyond its limit all the same.

        `_measure_overhead` sees too little once a cap keeps torch below an earlier peak.
        """
        reserved = sum(each.cards[self.uuid].reserved_mib for each in self.running)
        if reserved == self._last_reserved:
            self._least_overhead = min(self._least_overhead, used_mib - reserved)
        is_kept = limit_mib and self.running and self.is_capped and reserved + self.overhead <= limit_mib
        if limit_mib and is_kept and (self._kept_to or math.inf) <= limit_mib < used_mib:
            self._least_overhead = self.overhead + used_mib - limit_mib
        self._kept_to, self._last_reserved = limit_mib if is_kept else None, reserved

    def sample(self, now: float, used_mib: int, pids: Collection[int], reports: Sequence[ProcessReport]) -> None:
        """Take in what NVML has just shown of the job, and the reports that were read after that."""
        reports = [each for each in reports if self.uuid in each.cards]
        news = [each for each in reports if _is_running(each, now) or _key(each) not in self._gone]
        self._measure_overhead(now, news)
        self._note_peaks(news)

        self.running = [each for each in reports if _is_running(each, now)]
        self._gone = {_key(each) for each in reports if not _is_running(each, now)}
        if len(news) > len(self.running):
            self._pids_when_one_went = set(pids)
            self._unresolved.clear()
            self._measured_overhead, self._measured_processes, self._contexts = 0.0, 0, 0.0
            self._least_overhead = 0.0
        self.is_exiting = len(self._pids_when_one_went.intersection(pids)) > len(self.running)
        if not self.is_exiting:
            self._unresolved.append((now, used_mib))

    def _measure_overhead(self, now: float, reports: Sequence[ProcessReport]) -> None:
        """Subtract torch's peak, as reported later, from each of NVML's samples.

        The two are never read at one moment, and this way the overhead is never overestimated, which would fail a job
        within its share. It is underestimated while torch is below its peak, so the contexts' part is remembered.
        """
        unfinished = [each.written_at for each in reports if not each.has_ended]
        reported_until = min(unfinished, default=now if reports else now - _FIRST_REPORT_TAKES_S)
        while self._unresolved and self._unresolved[0][0] < reported_until:
            overhead = self._unresolved.popleft()[1] - sum(each.cards[self.uuid].peak_reserved_mib for each in reports)
            self._contexts = min(max(self._contexts, overhead), LARGEST_CONTEXT_MIB * len(reports))
            overhead = max(overhead, self._contexts)
            is_plausible = overhead >= LEAST_CONTEXT_MIB * len(reports)
            self._measured_overhead, self._measured_processes = (overhead, len(reports)) if is_plausible else (0.0, 0)
            self.needed = max(self.needed, overhead)

    def _note_peaks(self, reports: Sequence[ProcessReport]) -> None:
        """Add up the peaks of the processes that ran at the same time."""
        for last in reports:
            group = [each.cards[self.uuid] for each in reports if each is last or _ran_at(each, last.started_at)]
            tensors, reserved = sum(p.peak_tensors_mib for p in group), sum(p.peak_reserved_mib for p in group)
            overhead = self._overhead_of(len(group))
            self.peak_tensors = max(self.peak_tensors, tensors)
            self.peak_held = max(self.peak_held, reserved + overhead)
            self.needed = max(self.needed, min(tensors * _FRAGMENTATION, reserved) + overhead)
        if reports:
            self.has_reported, self.overhead_at_last_report = True, self._overhead_of(len(reports))
            self.is_capped = any(each.cards[self.uuid].is_capped for each in reports)
            self.keeps_cache = any(each.keeps_cache for each in reports)

    def _overhead_of(self, processes: int) -> float:
        unmeasured = USUAL_CONTEXT_MIB * max(processes - self._measured_processes, 0)
        return max(self._measured_overhead + unmeasured, self._least_overhead)


def _key(report: ProcessReport) -> tuple[int, float]:
    return report.pid, report.started_at


def _is_running(report: ProcessReport, now: float) -> bool:
    return not report.has_ended and now <= report.written_at + _SILENT_AFTER_S


def _ran_at(report: ProcessReport, moment: float) -> bool:
    return report.started_at <= moment <= report.written_at + (0 if report.has_ended else _SILENT_AFTER_S)
