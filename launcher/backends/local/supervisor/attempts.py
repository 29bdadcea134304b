"""A job's containers: those that are being followed, and those that are to be removed."""

from functools import partial
from typing import TYPE_CHECKING

from launcher.backends.local.supervisor.attempt import LOG_GAP, Adoption, Attempt, NewContainer, Session
from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.loop import log_failure
from launcher.backends.local.supervisor.monitor import GpuSampler, GpuUsage, RunMonitor
from launcher.backends.local.supervisor.next_run import LiveCompute
from launcher.backends.local.supervisor.queue_presence import QueuePresence
from launcher.backends.local.supervisor.stop_requests import StopRequests
from launcher.host import Host, as_devices
from launcher.placement import Reservation
from launcher.plan import Plan
from launcher.runs.events import Adopted, Allocated, EndedBy, Event, Exited
from launcher.runs.record import Phase, names_of
from launcher.scheduling.allocator import Allocation

if TYPE_CHECKING:
    from launcher.backends.local.supervisor.suspender import Suspender

_RETRY_REMOVAL_AFTER_S = 5.0


class Attempts:
    """Keeps one `Attempt` for each run that has a container, and tells the life cycle of its beginning and its end."""

    def __init__(
        self,
        context: Context,
        stops: StopRequests,
        presence: QueuePresence,
        boot_id: str | None,
        session: Session | None,
    ) -> None:
        self._context = context
        self._presence = presence
        self._stops = stops
        self._boot_id = boot_id
        self._session = session
        self._sampler = GpuSampler(context)
        self._monitors: dict[str, RunMonitor] = {}
        self._working_percent: dict[str, int] = {}
        self._has_shown_compute = False
        self._attempts: dict[str, Attempt] = {}
        self._suspenders: dict[str, Suspender] = {}
        self.unjudged: set[str] = set()
        """Runs whose containers had exited before a takeover, and whose results are not in yet."""

    def add_new(self, run_id: str, allocation: Allocation, plan: Plan) -> None:
        """Take on a container that has just been created. If its run no longer waits, the life cycle has it removed."""
        recorder, placement = self._context.recorder, allocation.placement
        usage = GpuUsage(allocation.container, placement, allocation.host, allocation.settings.idle_threshold)
        if recorder[run_id].phase is Phase.QUEUED:
            self._add(run_id, usage, NewContainer(plan, self._session))
            recorder.say(run_id, f"starting {recorder[run_id].name} ({run_id}): {as_devices(usage.gpus)}")
        event = Allocated(allocation.container, names_of(usage.gpus), placement.share_mib, self._boot_id)
        self._context.apply(run_id, event)

    def adopt(self, found: Reservation, logged_until: float) -> None:
        """Take on a container that an earlier supervisor created."""
        run = self._context.recorder[found.id]
        usage = GpuUsage(found.container, found.placement, Host(), idle_threshold=0)
        usage.resume(run)
        if found.has_exited:
            self.unjudged.add(run.id)
        if found.state != "created":
            self._context.recorder.warn(run.id, [f"its supervisor ended and another took over; {LOG_GAP}"])
        self._add(
            run.id,
            usage,
            Adoption(found.state, found.has_exited, run.is_from_earlier_boot(self._boot_id)),
            output_since=logged_until,
        )
        self._context.apply(run.id, Adopted(found.container, found.attempt, found.created, found.placement.share_mib))

    def follow(self, run_id: str) -> None:
        """Start a run's container, unless it is adopted, and follow it."""
        self._attempts[run_id].begin()

    def stop(self, run_id: str, grace: float) -> None:
        """Stop a run's container. At a takeover, a record may name one that is gone."""
        if run_id in self._attempts:
            self._attempts[run_id].stop(grace)

    def suspender(self, run_id: str) -> "Suspender":
        """Return what suspends and resumes a run that has a container."""
        from launcher.backends.local.supervisor.suspender import Suspender  # Most jobs never need one.

        if run_id not in self._suspenders:
            set_watched = self._attempts[run_id].set_watched
            self._suspenders[run_id] = Suspender(self._context, run_id, self._presence, set_watched)
        return self._suspenders[run_id]

    def monitor(self, run_id: str) -> RunMonitor | None:
        """Return the monitor of a run's attempt, if it has one."""
        return self._monitors.get(run_id)

    def try_to_resume(self) -> None:
        """See whether the suspended runs that are to go on can do so now."""
        for suspender in self._suspenders.values():
            suspender.try_again()

    def remove_once_saved(self, container: str) -> None:
        """Remove a container as soon as the records are saved, and keep trying until both have worked."""
        loop, recorder = self._context.loop, self._context.recorder

        def try_again() -> None:
            loop.call_later(_RETRY_REMOVAL_AFTER_S, partial(self.remove_once_saved, container))

        def on_error(error: Exception) -> None:
            log_failure("remove a container", error)
            try_again()

        def remove(is_saved: bool) -> None:
            if not is_saved:
                try_again()
            elif recorder.root.active:  # Otherwise the final clean-up does it.
                loop.run_in_thread(partial(self._context.allocator.runtime.remove, container), lambda _: None, on_error)

        recorder.after_save(remove)

    def live_compute(self) -> LiveCompute:
        """Return what the attempts so far have shown of their compute."""
        for run_id, monitor in self._monitors.items():
            self._has_shown_compute |= monitor.has_shown_compute
            if (percent := monitor.usage.compute.working_percent) is not None:
                self._working_percent[run_id] = percent
        is_obscured = any(monitor.usage.compute.is_obscured for monitor in self._monitors.values())
        return LiveCompute(dict(self._working_percent), not self._has_shown_compute, is_obscured)

    def _add(self, run_id: str, usage: GpuUsage, origin: NewContainer | Adoption, output_since: float = 0.0) -> None:
        context, on_end = self._context, partial(self._on_end, run_id)
        container = context.allocator.runtime.container(usage.container, output_since)
        self._monitors[run_id] = RunMonitor(context, self._sampler, run_id, container, usage)
        self._attempts[run_id] = Attempt(
            context, run_id, container, self._monitors[run_id], on_end, partial(self._on_running, run_id), origin
        )

    def _on_running(self, run_id: str) -> None:
        if self._context.recorder[run_id].suspension:
            self.suspender(run_id).take_over()

    def _on_end(self, run_id: str, event: Event) -> None:
        def finish() -> None:
            del self._attempts[run_id]
            if suspender := self._suspenders.pop(run_id, None):
                suspender.end()
            compute = self._monitors.pop(run_id).usage.compute
            self._has_shown_compute |= isinstance(event, Exited) and not compute.was_obscured
            self.unjudged.discard(run_id)
            self._context.apply(run_id, event)

        if self._context.recorder[run_id].stopping or (isinstance(event, Exited) and event.ended_by is EndedBy.PROGRAM):
            finish()
        else:  # Another user's cancel may have stopped the container while we were frozen.
            self._stops.check_then(finish)
