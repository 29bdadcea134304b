"""Counts an attempt's time on its GPUs, for its user's file of usage."""

from launcher.placement.pool import fraction
from launcher.runs.record import Record
from launcher.scheduling.usage import Amount
from launcher.shares.usage import GpuUsage

_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 2.0, 60.0


class UsageMeter:
    """Counts on from where the run's record says that an earlier supervisor had come."""

    def __init__(self, run: Record, usage: GpuUsage, now: float) -> None:
        self.began = (run.started_at or 0) if usage.is_resumed else now
        self.counted_until = self._idle_until = self._taken_at = max(run.usage_counted_until or 0, self.began)
        self._usage = usage
        self._is_idle = False
        self._is_suspended = run.suspension is not None
        self._unwritten = Amount(runs=run.usage_counted_until is None and not run.attempt_results)

    def count(self, now: float, idle_since: float | None) -> None:
        """Count the time up to now."""
        usage, seconds = self._usage, max(now - self.counted_until, 0)
        size = sum(fraction(usage.share_mib, gpu) for gpu in usage.gpus) or len(usage.uuids) * (usage.share_mib is None)
        idle = 0 if idle_since is None else max(now - max(idle_since, self._idle_until), 0)
        if not self._is_suspended:
            self._unwritten = self._unwritten.plus(Amount(0, size * seconds, size * idle))
        self.counted_until, self._is_idle = max(now, self.counted_until), idle_since is not None
        self._idle_until = now if self._is_idle or self._is_suspended else self._idle_until

    def set_suspended(self, now: float, is_suspended: bool) -> None:
        """Count up to now, and then stop counting or go on."""
        if is_suspended != self._is_suspended:
            self.count(now, self._idle_until if self._is_idle else None)
            self._is_suspended = is_suspended

    def is_due(self, now: float) -> bool:
        """Tell whether it is time to write."""
        return now >= self._taken_at + min(max((now - self.began) / 2, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S)

    def take(self, now: float) -> Amount:
        """Return what has been counted since the last call."""
        amount, self._unwritten, self._taken_at = self._unwritten, Amount(), now
        return amount

    def put_back(self, amount: Amount) -> None:
        """Keep an amount that could not be written."""
        self._unwritten = self._unwritten.plus(amount)
