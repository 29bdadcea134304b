"""Follows how much GPU memory an attempt uses, from samples of the host."""

from dataclasses import dataclass, field

from launcher.host import Gpu, Host
from launcher.placement.capacity import used_by

# Less than any CUDA context takes.
_NOISE_MIB = 128
# A program needs about this long to start CUDA, use it and end, so longer gaps between samples could hide one.
_LONGEST_GAP_S = 1.5
_SECONDS_TO_PROVE_IDLE = 2.0


@dataclass
class GpuUsage:
    """The GPU memory of one container: now, and at its peak."""

    container: str
    uuids: tuple[str, ...]
    before: Host
    """The host just before the start."""
    idle_threshold: int
    last: Host = field(init=False)
    current_mib: int = 0
    peak_mib: int | None = None
    """On its fullest card; None until it is seen to use any."""
    _sampled_at: float | None = None
    _obscured: bool = False

    def __post_init__(self) -> None:
        self.last = self.before

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """The container's cards, as last sampled."""
        return self.last.cards(self.uuids)

    def was_idle(self, started_at: float, finished_at: float) -> bool:
        """Tell whether the samples prove that it used no GPU in all that time."""
        watched = self._sampled_at is not None and self._sampled_at > finished_at - _LONGEST_GAP_S
        return watched and not self._obscured and finished_at - started_at >= _SECONDS_TO_PROVE_IDLE

    def resume(self, peak_mib: int | None) -> None:
        """Go on from another supervisor's samples, after a gap in which anything may have happened."""
        self.peak_mib, self._obscured = peak_mib, True

    def sample(self, host: Host, now: float) -> None:
        """Take in a snapshot of the host."""
        self.last = host
        self.current_mib = max((used_by(self.container, gpu) for gpu in self.gpus), default=0)
        self.peak_mib = max(self.peak_mib or 0, self.current_mib) or None
        earlier = {gpu.uuid: gpu for gpu in self.before.gpus}
        clear = self.gpus and all(self._is_clear(gpu, earlier.get(gpu.uuid, gpu)) for gpu in self.gpus)
        self._obscured |= not clear or now > (self._sampled_at or now) + _LONGEST_GAP_S
        self._sampled_at = now

    def _is_clear(self, gpu: Gpu, earlier: Gpu) -> bool:
        """Tell whether all that is on the card is known not to be ours."""
        old = {process.pid for process in earlier.processes}
        others = all(process.pid in old or process.container not in (None, self.container) for process in gpu.processes)
        floor = min(_unexplained(earlier), self.idle_threshold)
        return gpu.used_mib is not None and others and _unexplained(gpu) < floor + _NOISE_MIB


def _unexplained(gpu: Gpu) -> int:
    return (gpu.used_mib or 0) - sum(process.used_mib or 0 for process in gpu.processes)
