"""Combines the guard's reports with NVML's figures, to tell what a job needs of a card from what it only caches."""

from collections.abc import Collection, Sequence

from launcher.guard import CardReport, ProcessReport
from launcher.shares.overhead import Overhead

_FRAGMENTATION = 1.15
"""What torch reserves for tensors of changing sizes when it has to be sparing: 2,544 MiB for 2,193 on an H100."""
_SILENT_AFTER_S = 3.0
_FIRST_REPORT_TAKES_S = 0.5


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
        self.at_oom: list[CardReport] = []
        """The figures by which to judge an out-of-memory error, one for each process that may have had it."""
        self.overhead_at_last_report = 0.0
        self.running: list[ProcessReport] = []
        self.is_exiting = False
        """A process that reports no more still holds its memory."""
        self._overhead = Overhead()
        self._gone: set[tuple[int, float]] = set()
        self._pids_when_one_went: set[int] = set()

    @property
    def overhead(self) -> float:
        """What is held outside torch's allocator: the CUDA contexts, and what other libraries have taken."""
        return self._overhead.of(len(self.running))

    def could_shrink_to(self, mib: int) -> bool:
        """Tell whether the guard can bring the job's use down to that, by emptying torch's cache."""
        return bool(self.running) and self.overhead + sum(p.cards[self.uuid].tensors_mib for p in self.running) <= mib

    def check_overhead(self, used_mib: int, limit_mib: int | None) -> None:
        """Correct the overhead by how the job fares under the limit that was last published."""
        reserved = sum(each.cards[self.uuid].reserved_mib for each in self.running)
        limit_in_force = limit_mib if self.running and self.is_capped else None
        self._overhead.correct(used_mib, reserved, len(self.running), limit_in_force)

    def sample(self, now: float, used_mib: int, pids: Collection[int], reports: Sequence[ProcessReport]) -> None:
        """Take in what NVML has just shown of the job, and the reports that were read after that."""
        reports = [each for each in reports if self.uuid in each.cards]
        news = [each for each in reports if _is_running(each, now) or _key(each) not in self._gone]
        self._measure_overhead(now, news)
        self._note_peaks(news)
        self._note_oom(reports)

        self.running = [each for each in reports if _is_running(each, now)]
        self._gone = {_key(each) for each in reports if not _is_running(each, now)}
        if len(news) > len(self.running):
            self._pids_when_one_went, self._overhead = set(pids), Overhead()
        self.is_exiting = len(self._pids_when_one_went.intersection(pids)) > len(self.running)
        if not self.is_exiting:
            self._overhead.add_sample(now, used_mib)

    def _measure_overhead(self, now: float, reports: Sequence[ProcessReport]) -> None:
        unfinished = [each.written_at for each in reports if not each.has_ended]
        reported_until = min(unfinished, default=now if reports else now - _FIRST_REPORT_TAKES_S)
        peak_reserved = sum(each.cards[self.uuid].peak_reserved_mib for each in reports)
        self._overhead.resolve(reported_until, peak_reserved, len(reports))
        self.needed = max(self.needed, self._overhead.largest)  # Some steps of a job may not use torch at all.

    def _note_peaks(self, reports: Sequence[ProcessReport]) -> None:
        """Add up the peaks of the processes that ran at the same time."""
        for last in reports:
            group = [each.cards[self.uuid] for each in reports if each is last or _ran_at(each, last.started_at)]
            tensors, reserved = sum(p.peak_tensors_mib for p in group), sum(p.peak_reserved_mib for p in group)
            overhead = self._overhead.of(len(group))
            self.peak_tensors = max(self.peak_tensors, tensors)
            self.peak_held = max(self.peak_held, reserved + overhead)
            self.needed = max(self.needed, min(tensors * _FRAGMENTATION, reserved) + overhead)
        if reports:
            self.has_reported, self.overhead_at_last_report = True, self._overhead.of(len(reports))
            self.is_capped = any(each.cards[self.uuid].is_capped for each in reports)
            self.keeps_cache = any(each.keeps_cache for each in reports)

    def _note_oom(self, reports: Sequence[ProcessReport]) -> None:
        """Leave out a command's earlier steps. The last figures serve for TorchScript, which raises a plain error."""
        if failed := [each for each in reports if each.cards[self.uuid].at_oom] or reports:
            since = max(failed, key=lambda each: each.written_at).started_at
            cards = [each.cards[self.uuid] for each in failed if each.written_at >= since]
            self.at_oom = [card.at_oom or card for card in cards]


def _key(report: ProcessReport) -> tuple[int, float]:
    return report.pid, report.started_at


def _is_running(report: ProcessReport, now: float) -> bool:
    return not report.has_ended and now <= report.written_at + _SILENT_AFTER_S


def _ran_at(report: ProcessReport, moment: float) -> bool:
    return report.started_at <= moment <= report.written_at + (0 if report.has_ended else _SILENT_AFTER_S)
