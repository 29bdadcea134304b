"""Samples the GPUs for a job's running attempts, and acts on one that outgrows its share."""

from collections.abc import Callable

from msgspec import Struct

from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.gpu_usage import GpuUsage
from launcher.backends.local.supervisor.loop import BackgroundTask, log_failure
from launcher.host import Host
from launcher.runs.events import StopRequested
from launcher.runs.record import Phase, StopReason, names_of
from launcher.units import format_size

# Memory moves most while a job loads, and short jobs need enough samples.
_EARLY_INTERVAL_S, _EARLY_PERIOD_S, _LATE_INTERVAL_S = 0.25, 60.0, 1.0
_PEAK_GROWTH_TO_SAVE = 1.05


class _Sample(Struct, frozen=True):
    host: Host
    stop_overgrown: bool


class GpuMonitor:
    """Takes one snapshot of the host for all of a job's attempts."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._usages: dict[str, GpuUsage] = {}
        self._often_until = 0.0
        self._sampling = BackgroundTask(context.loop, "sample", self._begin, self._on_sample, self._on_failure)

    def add(self, run_id: str, usage: GpuUsage) -> None:
        """Start sampling for a run, if it has GPUs."""
        if usage.uuids:
            self._usages[run_id] = usage
            self._often_until = self._context.loop.clock.monotonic() + _EARLY_PERIOD_S
            self._sampling.request()

    def remove(self, run_id: str) -> None:
        """Stop sampling for a run."""
        self._usages.pop(run_id, None)

    def _begin(self) -> Callable[[], _Sample] | None:
        allocator = self._context.allocator
        if not self._usages or not (gpus := allocator.gpus):
            return None
        return lambda: _Sample(gpus.read(), allocator.settings().stop_overgrown)

    def _on_sample(self, sample: _Sample) -> None:
        is_early = self._context.loop.clock.monotonic() < self._often_until
        self._sampling.request_later(_EARLY_INTERVAL_S if is_early else _LATE_INTERVAL_S)
        for run_id, usage in list(self._usages.items()):
            usage.sample(sample.host, self._context.loop.clock.time())
            self._record(run_id, usage)
            self._check_share(run_id, usage, sample.stop_overgrown)

    def _on_failure(self, error: Exception) -> None:
        log_failure("sample the GPUs", error)
        self._sampling.request_later(_LATE_INTERVAL_S)

    def _record(self, run_id: str, usage: GpuUsage) -> None:
        recorder = self._context.recorder
        run = recorder[run_id]
        if (usage.peak_mib or 0) > _PEAK_GROWTH_TO_SAVE * (run.peak_gpu_memory_mib or 0):
            recorder.update(run_id, peak_gpu_memory_mib=usage.peak_mib)
        if not run.gpus:  # Its last supervisor died before it had saved them.
            recorder.update(run_id, gpus=names_of(usage.gpus))
        recorder.warn(run_id, [f"while the job ran: {gpu} {gpu.fault}" for gpu in usage.gpus if gpu.fault])

    def _check_share(self, run_id: str, usage: GpuUsage, stop_overgrown: bool) -> None:
        run = self._context.recorder[run_id]
        if run.phase is not Phase.RUNNING or not run.gpu_memory_mib or usage.current_mib <= run.gpu_memory_mib:
            return
        then = "this site stops such jobs" if stop_overgrown else "it may run its neighbours out of memory"
        warning = f"the job has outgrown its share of {format_size(run.gpu_memory_mib)}; {then}"
        self._context.recorder.warn(run_id, [warning])
        if stop_overgrown:
            self._context.apply(run_id, StopRequested(StopReason.OVER_SHARE, self._context.loop.clock.time()))
