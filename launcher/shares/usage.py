"""Follows what an attempt uses of its GPUs, from samples of the host and the guard's reports."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from launcher.guard import ProcessReport
from launcher.host import Gpu, Host
from launcher.placement import Placement
from launcher.placement.capacity import untraced_mib, used_by
from launcher.runs.record import Record
from launcher.runs.samples import SampleCollector
from launcher.shares.compute import CardPresence, ComputeUsage
from launcher.shares.overhead import LARGEST_CONTEXT_MIB, LEAST_CONTEXT_MIB
from launcher.shares.tensors import TensorUsage

# A program needs about this long to start CUDA, use it and end, so longer gaps between samples could hide one.
_LONGEST_GAP_S = 1.5
SAMPLE_HOLDS_FOR_S = 6.0
"""The longest time that one sample stands for."""
_SECONDS_TO_PROVE_IDLE = 2.0
_EXIT_TAKES_S = 10.0
"""From an error to the end of the container, by when the job has freed its memory."""


class GpuUsage:
    """The GPU memory and compute of one container. `before` is the host just before its start."""

    def __init__(self, container: str, placement: Placement, before: Host, idle_threshold: int) -> None:
        self.container = container
        self.uuids = placement.gpus
        self.share_mib = placement.share_mib
        self.last = before
        self.sampled_at: float | None = None
        self.unchanged_s = 0.0
        """For how long every process on its cards has held the same."""
        self.current_mib = 0
        self.last_held_mib = 0
        """What it held at the last sample in which it held anything."""
        self.is_resumed = False
        self.tensors = {uuid: TensorUsage(uuid) for uuid in self.uuids}
        self.compute = ComputeUsage()
        self.before = {gpu.uuid: gpu for gpu in before.gpus}
        self._idle_threshold = idle_threshold
        self._samples = SampleCollector()
        self._sampled_peak_mib = 0
        self._earlier_tensors_mib: int | None = None
        self._earlier_needed_mib = 0
        self._recent: deque[tuple[float, tuple[Gpu, ...]]] = deque()
        self._last_held_on: tuple[Gpu, ...] = ()
        self._has_gap = False
        self._was_always_absent = True

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """The container's cards, as last sampled."""
        return self.last.cards(self.uuids)

    @property
    def gpus_before_exit(self) -> tuple[Gpu, ...]:
        """Its cards, each at its fullest in the last seconds or when the container last held memory."""
        seen = [*self._last_held_on, *(gpu for _, cards in self._recent for gpu in cards)]
        return tuple(
            max([now, *(gpu for gpu in seen if gpu.uuid == now.uuid)], key=lambda gpu: gpu.used_mib or 0)
            for now in self.gpus
        )

    @property
    def peak_mib(self) -> int | None:
        """The most that it has held on its fullest card; None until it is seen to use any."""
        return math.ceil(max([self._sampled_peak_mib, *(card.peak_held for card in self.tensors.values())])) or None

    @property
    def peak_tensors_mib(self) -> int | None:
        """The peak of its tensors on its fullest card, if the guard has reported."""
        peaks = [math.ceil(card.peak_tensors) for card in self.tensors.values() if card.has_reported]
        return max([*peaks, self._earlier_tensors_mib or 0]) if peaks else self._earlier_tensors_mib

    @property
    def is_guarded(self) -> bool:
        """Whether the guard in one of its processes is reporting."""
        return any(card.running for card in self.tensors.values())

    @property
    def needed_mib(self) -> int | None:
        """What it has needed without torch's cache, if the guard has reported."""
        if self.peak_tensors_mib is None:
            return None
        return math.ceil(max([self._earlier_needed_mib, *(card.needed for card in self.tensors.values())]))

    def figures(self) -> dict[str, Any]:
        """Return the fields of the run's record that say what it has used."""
        return {
            "peak_gpu_memory_mib": self.peak_mib,
            "peak_tensor_memory_mib": self.peak_tensors_mib,
            "needed_gpu_memory_mib": self.needed_mib,
            "gpu_busy_percent": self.compute.busy_percent,
            "samples": self._samples.samples(),
        }

    @property
    def was_never_seen(self) -> bool:
        """Whether it was sampled, and had no process on its cards in any sample."""
        return self.sampled_at is not None and self._was_always_absent and not self.peak_mib

    def was_unused(self, started_at: float, finished_at: float) -> bool:
        """Tell whether the samples prove that it held no GPU memory in all that time."""
        return self._was_watched(started_at, finished_at) and self._was_always_absent and not self.peak_mib

    def had_only_a_context(self, started_at: float, finished_at: float) -> bool:
        """Tell whether it is proved to have opened its cards, and to have computed nothing there."""
        if not self.peak_mib or self.peak_mib > LARGEST_CONTEXT_MIB or not self._was_watched(started_at, finished_at):
            return False
        if self.peak_tensors_mib is None:
            return not self.compute.may_have_worked
        return self.peak_tensors_mib <= 1 and not self.compute.busy_percent

    def resume(self, run: Record) -> None:
        """Go on from another supervisor's figures, after a gap in which anything may have happened."""
        self._sampled_peak_mib, self._has_gap, self.is_resumed = run.peak_gpu_memory_mib or 0, True, True
        self._earlier_tensors_mib, self._earlier_needed_mib = run.peak_tensor_memory_mib, run.needed_gpu_memory_mib or 0
        self._samples = SampleCollector(run.samples)
        sampled_s = run.samples.interval_s * len(run.samples.busy_percent) if run.samples else 0
        self.compute.resume(run.gpu_busy_percent, sampled_s * len(self.uuids))

    def sample(self, host: Host, reports: Sequence[ProcessReport], now: float, started_at: float) -> None:
        """Take in a snapshot of the host, and the guard's reports that were read after it."""
        since_last = 0 if self.sampled_at is None else max(now - self.sampled_at, 0)
        is_same = _holdings(host.cards(self.uuids)) == _holdings(self.gpus)
        self.unchanged_s = self.unchanged_s + since_last if is_same else 0
        self.last, self.sampled_at = host, now
        cards = [(gpu, self._presence(gpu), self.before.get(gpu.uuid)) for gpu in self.gpus]
        self._has_gap |= not cards or since_last > _LONGEST_GAP_S
        self._was_always_absent &= all(presence is CardPresence.ABSENT for _, presence, _ in cards)

        self.current_mib = max((used_by(self.container, gpu) for gpu in self.gpus), default=0)
        self._sampled_peak_mib = max(self._sampled_peak_mib, self.current_mib)
        if self.current_mib:
            self.last_held_mib, self._last_held_on = self.current_mib, self.gpus
        self._recent.append((now, self.gpus))
        while not now - _EXIT_TAKES_S <= self._recent[0][0] <= now:
            self._recent.popleft()
        for gpu in self.gpus:
            pids = [process.pid for process in gpu.processes if process.container == self.container]
            self.tensors[gpu.uuid].sample(now, used_by(self.container, gpu), pids, reports)

        seconds = min(since_last, SAMPLE_HOLDS_FOR_S)
        self.compute.sample(seconds, cards)
        busy = [gpu.busy_percent for gpu in self.gpus if gpu.busy_percent is not None]
        self._samples.add(now - started_at, seconds, self.current_mib, sum(busy) / len(busy) if busy else None)

    def finish(self, reports: Sequence[ProcessReport], now: float) -> None:
        """Take in the guard's last reports, once the container has exited."""
        for card in self.tensors.values():
            card.sample(now, 0, (), reports)

    def _was_watched(self, started_at: float, finished_at: float) -> bool:
        to_the_end = self.sampled_at is not None and self.sampled_at > finished_at - _LONGEST_GAP_S
        return to_the_end and not self._has_gap and finished_at - started_at >= _SECONDS_TO_PROVE_IDLE

    def _presence(self, gpu: Gpu) -> CardPresence:
        if self._is_absent(gpu):
            return CardPresence.ABSENT
        owners = {process.container for process in gpu.processes}
        # Where processes cannot be traced, a card that is reserved whole is taken to have no others.
        is_alone = owners == {self.container} or (self.share_mib is None and self.container not in owners)
        return CardPresence.ALONE if is_alone else CardPresence.WITH_OTHERS

    def _is_absent(self, gpu: Gpu) -> bool:
        """Tell whether all that is on the card is known not to be ours."""
        earlier = self.before.get(gpu.uuid)
        old = {process.pid for process in earlier.processes} if earlier else ()
        others = all(process.pid in old or process.container not in (None, self.container) for process in gpu.processes)
        floor = min(untraced_mib(earlier or gpu), self._idle_threshold)
        return gpu.used_mib is not None and others and untraced_mib(gpu) < floor + LEAST_CONTEXT_MIB


def _holdings(gpus: Sequence[Gpu]) -> list[object]:
    return [(gpu.used_mib, gpu.processes) for gpu in gpus]
