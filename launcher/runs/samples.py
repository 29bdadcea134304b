"""A run's GPU memory and utilisation over time, in a fixed amount of space."""

from msgspec import Struct

MAX_POINTS = 60


class Samples(Struct, frozen=True):
    """One point for each interval since the attempt's start. A point is None where nothing was sampled."""

    interval_s: float = 1.0
    memory_mib: tuple[int | None, ...] = ()
    """The most that the job held on its fullest card."""
    busy_percent: tuple[int | None, ...] = ()
    """The mean of its cards, with the work of any other jobs on them."""


class SampleCollector:
    """Gathers samples into points. Whenever there would be too many, each two become one."""

    def __init__(self, earlier: Samples | None = None) -> None:
        earlier = earlier or Samples()
        self._interval_s = earlier.interval_s
        self._points = [
            _Point(memory, (busy or 0) * earlier.interval_s, 0 if busy is None else earlier.interval_s)
            for memory, busy in zip(earlier.memory_mib, earlier.busy_percent, strict=False)
        ]

    def add(self, age_s: float, seconds: float, memory_mib: int | None, busy_percent: float | None) -> None:
        """Add a sample that was taken so long after the start, and that stands for so many seconds."""
        while age_s >= MAX_POINTS * self._interval_s:
            self._interval_s *= 2
            self._points = [sum(self._points[at : at + 2], _Point()) for at in range(0, len(self._points), 2)]
        point = _Point(memory_mib, (busy_percent or 0) * seconds, 0 if busy_percent is None else seconds)
        first, last = (int(max(at, 0) / self._interval_s) for at in (age_s - seconds, age_s))
        self._points += [point if index > first else _Point() for index in range(len(self._points), last)]
        self._points += [_Point()] * (last + 1 - len(self._points))
        self._points[last] += point

    def samples(self) -> Samples | None:
        """Return the points so far, if there are any."""
        busy = tuple(round(each.busy_sum / each.seconds) if each.seconds else None for each in self._points)
        return Samples(self._interval_s, tuple(each.memory_mib for each in self._points), busy) if busy else None


class _Point(Struct, frozen=True):
    memory_mib: int | None = None
    busy_sum: float = 0.0
    seconds: float = 0.0

    def __add__(self, other: "_Point") -> "_Point":
        memory = max((each for each in (self.memory_mib, other.memory_mib) if each is not None), default=None)
        return _Point(memory, self.busy_sum + other.busy_sum, self.seconds + other.seconds)
