"""Acts on what is seen of one running attempt: it records, warns, publishes limits, and stops the job if need be."""

import asyncio
from asyncio import to_thread
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec import Struct

from launcher.errors import suppress_and_log
from launcher.guard import CardLimit, ProcessReport
from launcher.host import Host
from launcher.placement.capacity import Occupancy
from launcher.runs.record import Phase, Record, StopReason, names_of
from launcher.runtime.docker.container import Container
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.postings import Activity
from launcher.shares.idle import IdleWatch
from launcher.shares.limits import ShareWatch, outgrown_warning
from launcher.shares.meter import UsageMeter
from launcher.shares.usage import GpuUsage
from launcher.supervisor.records import Records
from launcher.supervisor.tasks import Wakeup, beside, log_errors, log_failure, start_task
from launcher.supervisor.workspace import Workspace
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


class Sample(Struct, frozen=True):
    """The host at one moment, with what else a job's limits depend on."""

    at: float
    host: Host
    """Without the site's exclusions, which `occupancy` shows as faults. Only the job's cards are always fresh."""
    occupancy: Occupancy
    ledger_read_at: float
    reports: Mapping[str, Sequence[ProcessReport]]
    """By container."""
    wanted: Mapping[str, int]
    """What waiting jobs would take of each card, if caches were given back."""
    culprits: Collection[str]
    """The containers because of which another job has lately run out of memory."""
    has_waiters: bool = False


class Monitor:
    """Watches one attempt from its start to its exit."""

    def __init__(
        self,
        run_id: str,
        usage: GpuUsage,
        container: Container,
        records: Records,
        workspace: Workspace,
        allocator: Allocator,
    ) -> None:
        run, now = records[run_id], records.now()
        self.run_id = run_id
        self.usage = usage
        self.shares = ShareWatch(usage)
        self.idle = IdleWatch(usage, run.job.idle_timeout)
        self.can_suspend = bool(usage.uuids)
        self._meter = UsageMeter(run, usage, now)
        self._container = container
        self._records = records
        self._queue_dir = allocator.queue_dir
        self._guard = workspace.guard_folder(run_id) if run.job.guard and usage.uuids else None
        self._started_at = self._saved_at = now
        self._watched_since: float | None = None
        self._published: tuple[list[CardLimit], Activity] | None = None
        self._published_at = 0.0
        self._is_finished = False
        self._write_due = Wakeup()
        self._writing: asyncio.Task[None] | None = None

    @property
    def has_shown_compute(self) -> bool:
        """Whether there is no more to wait for, to know how busy it keeps its card. One that sleeps has shown that."""
        compute, age = self.usage.compute, self._records.now() - self._started_at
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
    def is_suspended(self) -> bool:
        """Whether its run is suspended, or about to be."""
        return self._run.suspension is not None

    @property
    def _run(self) -> Record:
        return self._records[self.run_id]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch a container that runs, until it is suspended or has exited."""
        now = self._watched_since = self._records.now()
        self._started_at = self._run.started_at or now
        self.idle.start(self._started_at, now)
        self._meter.set_suspended(now, False)
        self._start_writing()
        try:
            with beside(self._keep_reading_cpu_time()):
                yield
        finally:
            self._watched_since = None
            if self.is_suspended:
                self._meter.set_suspended(self._records.now(), True)
                self._write_due.set()

    async def finish(self, finished_at: float | None) -> None:
        """Count the rest of an attempt that has ended, and withdraw what was published of it."""
        if finished_at is not None:
            self._meter.set_suspended(finished_at, True)
        self._is_finished = True
        self._write_due.set()
        await self._start_writing()

    def read_reports(self) -> Sequence[ProcessReport]:
        """In a thread: return the guard's reports."""
        if self._guard:
            with suppress_and_log("read the guard's reports", OSError):
                return self._guard.read_reports(self._records.now())
        return ()

    def on_sample(self, sample: Sample) -> None:
        """Take in a sample of the host."""
        self.usage.sample(sample.host, sample.reports[self.usage.container], sample.at, self._started_at)
        if self.usage.compute.may_be_working:
            self.idle.note_activity(self._records.now())
        self._record(sample.at)
        if self._watched_since and sample.ledger_read_at >= self._watched_since and self.usage.share_mib:
            self.shares.sample(sample.occupancy, sample.at)
            self.shares.set_limits(sample.occupancy, sample.wanted)
            self._check_share(sample)
            self._publish_if_due()

    def _record(self, now: float) -> None:
        records, run, usage = self._records, self._run, self.usage
        interval = min(max((now - self._started_at) / 2, _SAVE_AT_LEAST_AFTER_S), _SAVE_AT_MOST_AFTER_S)
        peaks = (usage.peak_mib, run.peak_gpu_memory_mib), (usage.needed_mib, run.needed_gpu_memory_mib)
        has_grown = any((new or 0) > _PEAK_GROWTH_TO_SAVE * (old or 0) for new, old in peaks)
        if has_grown or now >= self._saved_at + interval:
            self._saved_at = now
            records.update(run.id, **usage.figures())
        if not run.gpus:  # Its last supervisor died before it had saved them.
            records.update(run.id, gpus=names_of(usage.gpus))
        records.warn(run.id, [f"while the job ran: {gpu} {gpu.fault}" for gpu in usage.gpus if gpu.fault])

    def _check_share(self, sample: Sample) -> None:
        usage, must_stop = self.usage, self.shares.must_stop(sample.occupancy, sample.at, sample.ledger_read_at)
        if self._run.phase is not Phase.RUNNING or not usage.share_mib or not self.shares.is_beyond_share:
            return
        if not must_stop and usage.needed_mib is not None and usage.needed_mib <= usage.share_mib:
            return  # It is only torch's cache.
        self._records.warn(self.run_id, [outgrown_warning(usage.share_mib, sample.occupancy.settings)])
        if must_stop or usage.container in sample.culprits:
            self.shares.held_when_stopped_mib = usage.current_mib
            why = f"stopping: it holds {format_size(usage.current_mib)}, beyond its limit"
            self._records.stop(self.run_id, StopReason.OVER_SHARE, why)

    async def _keep_reading_cpu_time(self) -> None:
        age = 0.0
        while True:
            await asyncio.sleep(self.idle.interval(age))
            cpu_seconds = None
            if self.idle.needs_cpu_time(self._records.now()):
                with log_errors("read the container's CPU time"):
                    cpu_seconds = await to_thread(self._container.cpu_seconds)
            now = self._records.now()
            age = now - self._started_at
            self.idle.add_reading(cpu_seconds, now)
            self._meter.count(now, self.idle.idle_since)
            self._check_idle(now - (self.idle.idle_since or now))
            self._publish_if_due()

    def _check_idle(self, idle_for: float) -> None:
        run, limit = self._run, self._run.job.idle_timeout
        if limit and idle_for >= limit and run.phase is Phase.RUNNING:
            self._records.stop(run.id, StopReason.STALLED, f"stopping: idle for {format_duration(limit)}")
        elif limit is None and not run.job.session and idle_for >= STALL_WARNING_AFTER_S:
            self._records.warn(run.id, [_STALL_WARNING])

    def _publish_if_due(self) -> None:
        now, shares = self._records.now(), self.shares
        activity = Activity(
            self.usage.container, self.idle.idle_since, shares.can_give_back, can_suspend=self.can_suspend
        )
        is_fresh = self._published_at <= now < self._published_at + _RENEW_EVERY_S
        if (shares.limits, activity) != self._published or not is_fresh:
            self._published, self._published_at = (shares.limits, activity), now
            self._write_due.set()

    def _start_writing(self) -> asyncio.Task[None]:
        self._writing = self._writing or start_task(self._keep_writing())
        return self._writing

    async def _keep_writing(self) -> None:
        """Write for the guard and for other users, one change at a time, so that the withdrawal comes last."""
        is_last = False
        while not is_last:
            await self._write_due.sleep()
            is_last, is_watched = self._is_finished, self._watched_since is not None and not self._is_finished
            with log_errors("publish the job's limits"):
                if self._published and is_watched:
                    await to_thread(self._publish, *self._published)
                elif self._published:
                    self._published = None
                    await to_thread(self._queue_dir.activity.withdraw, self.run_id)
            if not is_watched or self._meter.is_due(self._records.now()):
                await self._write_usage()

    def _publish(self, limits: list[CardLimit], activity: Activity) -> None:
        if self._guard and limits and self.usage.sampled_at:
            with suppress_and_log("publish the guard's limits", OSError):
                self._guard.publish(limits, self.usage.sampled_at)
        self._queue_dir.activity.post(self.run_id, activity)

    async def _write_usage(self) -> None:
        """The record says how far the usage is counted, so that a successor goes on from there."""
        now, until = self._records.now(), self._meter.counted_until
        if any(amount := self._meter.take(now)):
            try:
                await to_thread(self._queue_dir.usage.add, amount, self._meter.began, now)
            except Exception as error:
                log_failure("add to the usage", error)
                self._meter.put_back(amount)
                return
        self._records.update(self.run_id, usage_counted_until=until)
