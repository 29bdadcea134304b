"""Acts on what is seen of one running attempt: it records, warns, publishes limits, and stops the job if need be."""

from collections.abc import Callable, Sequence
from functools import partial

from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.loop import BackgroundTask
from launcher.backends.local.supervisor.monitor.idle_watch import IdleWatch
from launcher.backends.local.supervisor.monitor.sampler import GpuSampler, Sample
from launcher.backends.local.supervisor.monitor.share_watch import ShareWatch
from launcher.backends.local.supervisor.monitor.usage import GpuUsage
from launcher.backends.local.supervisor.monitor.usage_meter import UsageMeter
from launcher.errors import suppress_and_log
from launcher.guard import ProcessReport
from launcher.runs.events import StopRequested
from launcher.runs.record import Phase, Record, StopReason, names_of
from launcher.runtime.interface import Container
from launcher.scheduling.activity import Activity
from launcher.settings import Settings
from launcher.units import format_duration, format_size

STALL_WARNING_AFTER_S = 30 * 60.0

_STALL_WARNING = (
    f"the job had no output, no CPU time and no GPU work for {format_duration(STALL_WARNING_AFTER_S)}, so it may hang; "
    "`idle_timeout` stops such a job"
)
_RENEW_EVERY_S = 4.0
"""Limits and the activity both expire after 15 s."""
_PEAK_GROWTH_TO_SAVE = 1.05
_SAVE_AT_LEAST_AFTER_S, _SAVE_AT_MOST_AFTER_S = 2.0, 60.0
_LONGEST_START_UP_S = 60.0
_LOADING_CORES = 0.2
_SETTLED_AFTER_S = 5.0


def outgrown_warning(share_mib: int, settings: Settings) -> str:
    """Return the warning for a job that needs more than its share."""
    then = (
        "this site stops such jobs"
        if settings.stop_overgrown
        else "it fails if it reaches for what others were promised"
    )
    return f"the job has outgrown its share of {format_size(share_mib)}; {then}"


class RunMonitor:
    """Watches one attempt from its start to its exit."""

    def __init__(
        self, context: Context, sampler: GpuSampler, run_id: str, container: Container, usage: GpuUsage
    ) -> None:
        self.usage = usage
        self.shares = ShareWatch(usage)
        self.idle = IdleWatch(context.loop, container, usage, self._on_cpu_reading)
        self.meter = UsageMeter(context, run_id, usage)
        self.held_when_stopped_mib: int | None = None
        self.suspension_was_refused = False
        self._context = context
        self._sampler = sampler
        self._run_id = run_id
        has_guard = self._run.job.guard and usage.uuids
        self._guard = context.workspace.guard_folder(run_id) if has_guard else None
        self._is_running = False
        self._started_at = self._watched_since = self._saved_at = context.loop.clock.time()
        self._published: tuple[object, ...] = ()
        self._published_at = 0.0
        self._publishing = BackgroundTask(context.loop, "publish the job's limits", self._begin_publishing)

    @property
    def has_shown_compute(self) -> bool:
        """Whether there is no more to wait for, to know how busy it keeps its card. One that sleeps has shown that."""
        compute, age = self.usage.compute, self._context.loop.clock.time() - self._started_at
        if compute.working_percent is not None or any(gpu.busy_percent is None for gpu in self.usage.gpus):
            return True
        cores = self.idle.mean_cores if self.idle.cores is None else self.idle.cores
        is_asleep = self.idle.has_reading and (cores or 0) < _LOADING_CORES and not compute.has_worked
        return not compute.is_obscured and (is_asleep or age > _LONGEST_START_UP_S)

    @property
    def is_settled(self) -> bool:
        """Whether few samples will do: its guard caps it and notes its peaks, it keeps to its share, and nothing moves.

        Only frequent samples can prove that a job is idle, or that it has done nothing with its context.
        """
        usage = self.usage
        if usage.unchanged_s < _SETTLED_AFTER_S or not usage.is_guarded or self._run.job.idle_timeout:
            return False
        return (usage.peak_tensors_mib or 0) > 1 and not self.shares.is_beyond_share and not self.shares.can_give_back

    @property
    def _run(self) -> Record:
        return self._context.recorder[self._run_id]

    def start(self, started_at: float) -> None:
        """Begin to watch a container that runs."""
        self._is_running, self._started_at, self._watched_since = True, started_at, self._context.loop.clock.time()
        self.idle.start(started_at, self._run.job.idle_timeout)
        if self.usage.uuids:
            self._sampler.add(self)

    def stop(self) -> None:
        """Stop watching."""
        self._is_running = False
        self.idle.stop()
        self._sampler.remove(self)
        if self._published:
            self._publishing.request()

    def read_reports(self) -> Sequence[ProcessReport]:
        """In a thread: return the guard's reports."""
        if self._guard:
            with suppress_and_log("read the guard's reports", OSError):
                return self._guard.read_reports(self._context.loop.clock.time())
        return ()

    def finish(self, finished_at: float) -> None:
        """In a thread, once the container has exited: take in the last figures."""
        self.meter.finish(finished_at)
        self.usage.finish(self.read_reports(), self._context.loop.clock.time())

    def on_sample(self, sample: Sample) -> None:
        """Take in a sample of the host."""
        self.usage.sample(sample.host, sample.reports[self.usage.container], sample.at, self._started_at)
        if self.usage.compute.may_be_working:
            self.idle.note_activity()
        self._record(sample.at)
        if sample.ledger_read_at >= self._watched_since and self.usage.share_mib:
            self.shares.sample(sample.occupancy, sample.at)
            self.shares.set_limits(sample.occupancy, sample.wanted)
            self._check_share(sample)
            self._publish_if_due()

    def _record(self, now: float) -> None:
        recorder, run, usage = self._context.recorder, self._run, self.usage
        interval = min(max((now - self._started_at) / 4, _SAVE_AT_LEAST_AFTER_S), _SAVE_AT_MOST_AFTER_S)
        peaks = (usage.peak_mib, run.peak_gpu_memory_mib), (usage.needed_mib, run.needed_gpu_memory_mib)
        has_grown = any((new or 0) > _PEAK_GROWTH_TO_SAVE * (old or 0) for new, old in peaks)
        if has_grown or now >= self._saved_at + interval:
            self._saved_at = now
            recorder.update(run.id, **usage.figures())
        if not run.gpus:  # Its last supervisor died before it had saved them.
            recorder.update(run.id, gpus=names_of(usage.gpus))
        recorder.warn(run.id, [f"while the job ran: {gpu} {gpu.fault}" for gpu in usage.gpus if gpu.fault])

    def _check_share(self, sample: Sample) -> None:
        usage, must_stop = self.usage, self.shares.must_stop(sample.occupancy, sample.at, sample.ledger_read_at)
        if self._run.phase is not Phase.RUNNING or not usage.share_mib or not self.shares.is_beyond_share:
            return
        if not must_stop and usage.needed_mib is not None and usage.needed_mib <= usage.share_mib:
            return  # It is only torch's cache.
        self._context.recorder.warn(self._run_id, [outgrown_warning(usage.share_mib, sample.occupancy.settings)])
        if must_stop or usage.container in sample.culprits:
            self.held_when_stopped_mib = usage.current_mib
            self._stop_run(StopReason.OVER_SHARE, f"it holds {format_size(usage.current_mib)}, beyond its limit")

    def _on_cpu_reading(self) -> None:
        run, now = self._run, self._context.loop.clock.time()
        self.meter.note(now, self.idle.idle_since)
        idle_for = now - (self.idle.idle_since or now)
        if run.job.idle_timeout and idle_for >= run.job.idle_timeout and run.phase is Phase.RUNNING:
            self._stop_run(StopReason.STALLED, f"idle for {format_duration(run.job.idle_timeout)}")
        elif run.job.idle_timeout is None and not run.job.session and idle_for >= STALL_WARNING_AFTER_S:
            self._context.recorder.warn(run.id, [_STALL_WARNING])
        self._publish_if_due()

    def _stop_run(self, reason: StopReason, why: str) -> None:
        self._context.recorder.say(self._run_id, f"stopping: {why}")
        self._context.apply(self._run_id, StopRequested(reason, self._context.loop.clock.time()))

    def _activity(self) -> Activity:
        can_suspend = bool(self.usage.uuids) and not self.suspension_was_refused and self._run.engine is not None
        return Activity(self.usage.container, self.idle.idle_since, self.shares.can_give_back, can_suspend=can_suspend)

    def _publish_if_due(self) -> None:
        now, state = self._context.loop.clock.time(), (self.shares.limits, self._activity())
        if state != self._published or not self._published_at <= now < self._published_at + _RENEW_EVERY_S:
            self._published, self._published_at = state, now
            self._publishing.request()

    def _begin_publishing(self) -> Callable[[], None]:
        activity_dir = self._context.allocator.queue_dir.activity
        if not self._is_running:
            return partial(activity_dir.withdraw, self._run_id)
        activity, limits, sampled_at = self._activity(), self.shares.limits, self.usage.sampled_at

        def publish() -> None:
            if self._guard and limits and sampled_at:
                with suppress_and_log("publish the guard's limits", OSError):
                    self._guard.publish(limits, sampled_at)
            activity_dir.post(self._run_id, activity)

        return publish
