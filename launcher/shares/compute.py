"""Works out how busy a job keeps its cards. NVML has a figure only for a whole card, so that takes being alone."""

from collections.abc import Sequence
from enum import Enum, auto

from launcher.host import Gpu
from launcher.placement.capacity import has_busy_process

_LEAST_ALONE_S, _ENOUGH_ALONE_S = 0.5, 60.0
_NVML_PERIOD_S = 1.0
"""The longest time that one of NVML's figures covers."""
_SPINNING_PERCENT, _BUSY_BUS_PERCENT = 90, 10
_TRAINING_MIB = 3072
"""More than a context, NCCL's buffers and a model take before the first step."""


class CardPresence(Enum):
    """Whether a job has a process on a card."""

    ABSENT = auto()
    ALONE = auto()
    WITH_OTHERS = auto()
    """Or it cannot be told."""


class ComputeUsage:
    """The utilisation of one attempt's cards. Times are in seconds, added up over the cards."""

    def __init__(self) -> None:
        self.may_be_working = True
        """At the last sample. What cannot be known counts as work."""
        self.may_have_worked = False
        self.has_worked = False
        self.is_obscured = False
        """At the last sample a card was kept busy, and it cannot be told by whom."""
        self.was_obscured = False
        self.working_s = 0.0
        """For how long the load on one of its cards was unlike that of a kernel that only waits."""
        self._seconds = dict.fromkeys(CardPresence, 0.0)
        self._busy_alone = 0.0
        self._since_first_work = 0.0
        self._busy_since_first_period = 0.0

    @property
    def busy_percent(self) -> int | None:
        """The mean over the whole attempt. The time that it was alone stands for the time that it was not."""
        absent, alone, shared = (self._seconds[each] for each in CardPresence)
        if not alone and not shared:
            return 0 if absent >= _LEAST_ALONE_S else None
        if alone < max(min(shared, _ENOUGH_ALONE_S), _LEAST_ALONE_S):
            return None
        return round(self._busy_alone / alone * (alone + shared) / (absent + alone + shared))

    @property
    def working_percent(self) -> int | None:
        """The mean of its work on the GPU, once that has filled a period. The first period began before the work."""
        counted_s = self._since_first_work - _NVML_PERIOD_S
        return round(self._busy_since_first_period / counted_s) if counted_s >= _NVML_PERIOD_S else None

    def resume(self, busy_percent: int | None, seconds: float) -> None:
        """Go on from another supervisor's figure for the time so far."""
        self.may_have_worked = True
        self._seconds[CardPresence.WITH_OTHERS if busy_percent is None else CardPresence.ALONE] = seconds
        self._busy_alone = (busy_percent or 0) * seconds

    def sample(self, seconds: float, cards: Sequence[tuple[Gpu, CardPresence, Gpu | None]]) -> None:
        """Take in each card, whether the job is on it, and the card as it was before the job started."""
        self.may_be_working, self.is_obscured = not cards, False
        own_figures = []
        for gpu, presence, before in cards:
            self.may_be_working |= presence is not CardPresence.ABSENT and gpu.busy_percent != 0
            if gpu.busy_percent is None and presence is CardPresence.ALONE:
                presence = CardPresence.WITH_OTHERS
            self._seconds[presence] += seconds
            self._busy_alone += seconds * (gpu.busy_percent or 0) * (presence is CardPresence.ALONE)
            if (own := _own_load(gpu, presence, before)) is not None:
                own_figures.append(own)
            self.is_obscured |= own is None and has_busy_process(gpu)
        self.working_s += seconds * any(on is not CardPresence.ABSENT and _shows_work(gpu) for gpu, on, _ in cards)
        self.may_have_worked |= self.may_be_working
        self.was_obscured |= self.is_obscured
        self.has_worked |= any(own_figures)
        if self.has_worked and own_figures:
            self._since_first_work += seconds
            counted_s = min(seconds, max(self._since_first_work - _NVML_PERIOD_S, 0))
            self._busy_since_first_period += counted_s * max(own_figures)


def _shows_work(gpu: Gpu) -> bool:
    """A kernel that waits keeps its card fully busy. Its use of the bus is unmeasured, so that alone proves nothing."""
    moves_data = (gpu.memory_bus_percent or 0) >= _BUSY_BUS_PERCENT and (gpu.used_mib or 0) > _TRAINING_MIB
    return moves_data or 0 < (gpu.busy_percent or 0) < _SPINNING_PERCENT


def _own_load(gpu: Gpu, presence: CardPresence, before: Gpu | None) -> int | None:
    """Return the job's part of a card's load. Beside others, that is known only if it alone can have made it busy."""
    if presence is not CardPresence.WITH_OTHERS:
        return gpu.busy_percent if presence is CardPresence.ALONE else 0
    if not before or has_busy_process(before) or not has_busy_process(gpu):
        return None
    earlier = {process.pid for process in before.processes}
    newcomers = {process.container for process in gpu.processes if process.pid not in earlier}
    return gpu.busy_percent if len(newcomers) == 1 else None
