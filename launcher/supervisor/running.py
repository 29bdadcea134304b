"""The attempts that are under way: sampling them, stopping them, and collecting those that end."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from launcher.errors import Exit, LaunchError
from launcher.runs.submission import Submission
from launcher.scheduling.allocator import Allocator
from launcher.supervisor.attempt import Attempt
from launcher.supervisor.journal import Journal
from launcher.units import format_duration, format_size

# Memory moves most while a job loads, and short jobs need enough samples.
_EARLY_INTERVAL, _EARLY_SECONDS, _LATE_INTERVAL = 0.25, 60.0, 1.0


class Running:
    def __init__(self, submission: Submission, desk: Allocator, journal: Journal) -> None:
        self.attempts: dict[str, Attempt] = {}
        self._submission = submission
        self._desk = desk
        self._journal = journal
        self._next_sample = 0.0

    def tend(self, kill: bool) -> float:
        """Returns the seconds until it wants to be called again."""
        now = time.time()
        started = {run_id: each for run_id, each in self.attempts.items() if each.started_at and not each.done.is_set()}
        if started and time.monotonic() >= self._next_sample:
            young = any(now < (each.started_at or now) + _EARLY_SECONDS for each in started.values())
            self._next_sample = time.monotonic() + (_EARLY_INTERVAL if young else _LATE_INTERVAL)
            self._sample(started)
        for run_id, attempt in started.items():
            self._enforce_limits(run_id, attempt, now)
            record = self._journal[run_id]
            if record.stopping or attempt.overgrown:
                self._journal.try_to_save()  # First, so that a successor knows why the container stopped.
                attempt.stop(0 if kill else record.job.stop_grace)
        return self._next_sample - time.monotonic() if started else _LATE_INTERVAL * 60

    def stop(self, run_id: str, code: int) -> None:
        record = self._journal[run_id]
        if not record.stopping:
            self._journal.put(replace(record, stopping=int(code)))

    def ended(self) -> Iterator[tuple[str, Attempt]]:
        for run_id in [run_id for run_id, attempt in self.attempts.items() if attempt.done.is_set()]:
            yield run_id, self.attempts.pop(run_id)

    def _sample(self, attempts: dict[str, Attempt]) -> None:
        if not self._desk.driver:
            return
        with suppress(LaunchError):
            host = self._desk.driver.read()
            for run_id, attempt in attempts.items():
                attempt.usage.sample(host)
                record, peak = self._journal[run_id], attempt.usage.peak_mib
                if peak and peak > 1.05 * (record.peak_gpu_memory_mib or 0):
                    self._journal.put(replace(record, peak_gpu_memory_mib=peak))

    def _enforce_limits(self, run_id: str, attempt: Attempt, now: float) -> None:
        record, idle, share = self._journal[run_id], self._submission.idle, attempt.placement.share_mib
        if record.stopping:
            return
        if record.job.timeout and now >= (attempt.started_at or now) + record.job.timeout:
            attempt.log.say(f"stopping: the time limit of {format_duration(record.job.timeout)} is up")
            self.stop(run_id, Exit.TIME_LIMIT)
        elif idle and now >= attempt.last_traffic + idle:
            attempt.log.say(f"stopping: idle for {format_duration(idle)}")
            self.stop(run_id, Exit.TIME_LIMIT)
        elif share and attempt.usage.current_mib > share:
            attempt.overgrown = self._desk.settings.stop_overgrown
            then = "this site stops such jobs" if attempt.overgrown else "it may run its neighbours out of memory"
            self._journal.warn(run_id, [f"the job has outgrown its share of {format_size(share)}; {then}"])
