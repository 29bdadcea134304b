"""Finds out since when an attempt has had no output, no CPU time to speak of and no GPU work."""

import math

from launcher.shares.usage import SAMPLE_HOLDS_FOR_S, GpuUsage

_IDLE_CORES = 0.05
_MEAN_HOLDS_FOR = 2
"""Times the job's age when that was measured."""
_SHORTEST_INTERVAL_S, _FIRST_INTERVAL_S, _LONGEST_INTERVAL_S = 0.5, 1.0, 10.0
"""A reading costs the engine more than a sample costs us, and delays the exit of a container that it meets."""


class IdleWatch:
    """Takes in a container's signs of work and readings of its CPU time. What cannot be known counts as activity."""

    def __init__(self, usage: GpuUsage, timeout: float | None) -> None:
        self.cores: float | None = None
        """How many it kept busy between the last two readings."""
        self.mean_cores: float | None = None
        self.has_reading = False
        self.silent_since = math.inf
        """Its last output before it was told to stop, or else the start of this watch."""
        self._usage = usage
        self._timeout = timeout
        self._started_at = self._active_at = self._read_at = 0.0
        self._read_before_at = -math.inf
        self._cpu_seconds: float | None = None
        self._mean_age = 0.0

    @property
    def idle_since(self) -> float | None:
        """When it was last active; None if that was since the reading before the last."""
        return self._active_at if self._active_at <= self._read_before_at else None

    def start(self, started_at: float, now: float) -> None:
        """Begin to watch, or go on after a suspension."""
        self._started_at, self._cpu_seconds = started_at, None
        self._active_at = self._read_at = self.silent_since = now

    def note_activity(self, now: float) -> None:
        """Note that it has used its terminal or its GPU. Any thread may call this."""
        self._active_at = now

    def note_output(self, now: float, is_stopping: bool) -> None:
        """Note that it has printed something. What it prints on being stopped is no sign of progress."""
        self._active_at = now
        if not is_stopping:
            self.silent_since = now

    def interval(self, age: float) -> float:
        """Return the time to the next reading, which is short enough for the job's `idle_timeout`."""
        interval = min(max(age / 2, _FIRST_INTERVAL_S), (self._timeout or math.inf) / 4, _LONGEST_INTERVAL_S)
        return max(interval, _SHORTEST_INTERVAL_S)

    def needs_cpu_time(self, now: float) -> bool:
        """Tell whether to ask the engine. Of a job that shows itself active, only `mean_cores` needs that at times."""
        is_mean_recent = now - self._started_at < _MEAN_HOLDS_FOR * self._mean_age
        return self._active_at <= self._read_at or bool(self._timeout) or not is_mean_recent

    def add_reading(self, cpu_seconds: float | None, now: float) -> None:
        """Take in the container's CPU time, or that it is not known."""
        self.cores = None
        # A longer gap means that the clock has jumped, or that the host has slept.
        is_timely = max(self._read_at, self._started_at) < now < self._read_at + 2 * _LONGEST_INTERVAL_S
        if cpu_seconds is not None and is_timely:
            self._mean_age = now - self._started_at
            self.mean_cores = cpu_seconds / self._mean_age
            if self._cpu_seconds is not None:
                self.cores = (cpu_seconds - self._cpu_seconds) / (now - self._read_at)
        gpus_are_unknown = self._usage.uuids and (self._usage.sampled_at or 0) < now - SAMPLE_HOLDS_FOR_S
        if self.cores is None or self.cores >= _IDLE_CORES or gpus_are_unknown:
            self._active_at = now
        self._read_before_at, self._read_at = self._read_at, now
        self._cpu_seconds, self.has_reading = cpu_seconds, True
