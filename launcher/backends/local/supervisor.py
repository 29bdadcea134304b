"""The supervisor of one job or sweep: it passes events to the life cycle, and has the resulting actions carried out."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from launcher.backends.local import recovery
from launcher.backends.local.admission import Admission
from launcher.backends.local.attempt import LOG_GAP, Adoption, Attempt, Session
from launcher.backends.local.cancel_files import StopOrder
from launcher.backends.local.cleanup import clean_up
from launcher.backends.local.code_check import CodeCheck
from launcher.backends.local.context import Context
from launcher.backends.local.dispatcher import Dispatcher
from launcher.backends.local.gpu_monitor import GpuMonitor
from launcher.backends.local.gpu_usage import GpuUsage
from launcher.backends.local.loop import BackgroundTask, EventLoop, log_failure
from launcher.backends.local.preparation import Preparation
from launcher.backends.local.recorder import RunRecorder
from launcher.backends.local.results import Absence
from launcher.backends.local.workspace import Heartbeat, Workspace
from launcher.errors import as_launch_error, logger
from launcher.host import Host, as_devices
from launcher.host.users import user_name
from launcher.placement import Reservation
from launcher.plan.cache import PrepareError
from launcher.runs import events as ev
from launcher.runs.lifecycle import describe_change, step
from launcher.runs.record import WAITING_PHASES, Phase, Record, StopReason, names_of
from launcher.scheduling.allocator import Allocation, Allocator
from launcher.scheduling.watcher import Watcher

_HEARTBEAT_S = 5.0
_RETRY_REMOVAL_AFTER_S = 5.0
_CODE_CHECK_TIMEOUT_S = 3.0
_TAKEOVER_TIMEOUT_S = 5.0
_PAUSE_AFTER_REBOOT_S = 5.0
"""For the other users' waiting jobs to get back their places in the queue."""


class Supervisor:
    """Takes a job from `preparing` to `finished`. Only `take_over` and `run` block: they run the loop."""

    def __init__(
        self,
        loop: EventLoop,
        record: Record,
        workspace: Workspace,
        allocator: Allocator,
        watcher: Watcher,
        boot_id: str | None,
        session: Session | None = None,
    ) -> None:
        self.recorder = RunRecorder(loop, record, workspace)
        self._context = context = Context(loop, self.recorder, workspace, allocator, self._apply)
        self._loop = loop
        self._boot_id = boot_id
        self._session = session
        self._preparation = Preparation(context, self._on_prepared, self._fail_waiting_runs)
        self._cancel_check = BackgroundTask(loop, "read the requests to cancel", lambda: self._read_orders, self._stop)
        self._dispatcher = Dispatcher(
            context, watcher, bool(session), self._on_allocated, self.check_for_cancels, self._fail_waiting_runs
        )
        self._monitor = GpuMonitor(context)
        self._code_check = CodeCheck(context)
        self._attempts: dict[str, Attempt] = {}
        self._hold: ev.Held | None = None
        self._is_takeover = False
        self._unjudged: set[str] = set()
        """Runs whose containers had exited before the takeover, and whose results are not in yet."""
        self._is_review_due = False
        self._is_leaving = False
        self._heartbeat = BackgroundTask(
            loop, "look after the job's folder", self._begin_heartbeat, self._on_heartbeat, every=_HEARTBEAT_S
        )
        self._heartbeat.request()

    def begin(self, admission: Admission) -> None:
        """Begin with a new job."""
        self._preparation.start(admission)

    def take_over(self, found: recovery.Findings) -> None:
        """Go on with a job whose supervisor is gone, and return once its records are true and it has its place back.

        A sweep's runs go on in their order, and a tied job is cancelled.
        """
        root, clock = self.recorder.root, self._loop.clock
        self._is_takeover, self._hold = True, found.hold
        adopted, leftovers = recovery.sort_containers(self.recorder.runs, found.containers)
        logged_until = {run_id: self._context.workspace.logged_until(run_id) for run_id in adopted}
        orders = self._read_orders()
        if root.stopping and root.stop_reason and self.recorder.is_sweep:
            orders.append(StopOrder(root.id, root.stop_reason, root.stop_requested_at))
        if root.recovery and root.recovery.tied and not found.tied:
            logger.info("cancelling the job: it was tied to a viewer, and that link ended with its supervisor")
            orders.append(StopOrder(root.id, StopReason.CANCELLED, clock.time()))

        for leftover in leftovers:
            self._remove_once_saved(leftover)
        for run_id, container in adopted.items():
            self._adopt(container, logged_until[run_id], found.last_heartbeat)
        self._stop(orders)
        can_start = root.recovery is not None
        for run_id, event in recovery.events_without_container(self.recorder.runs, adopted, can_start, found.hold):
            self._apply(run_id, event)
        if self.recorder.count(Phase.PREPARING):
            self._preparation.start()
        if self._has_rebooted(root):
            self._dispatcher.pause(_PAUSE_AFTER_REBOOT_S)
        self._request_review()
        self._run_until(lambda: not self._unjudged, timeout=10 * _TAKEOVER_TIMEOUT_S)
        self._run_until(self._has_its_place, timeout=_TAKEOVER_TIMEOUT_S)
        self.recorder.flush()
        self.check_for_cancels()  # One may have come before the record had our PID.

    def run(self) -> bool:
        """Run the loop until the job has finished, and clean up. Return False if a successor has more to do."""
        self._run_until(lambda: not self.recorder.root.active and not self._is_review_due)
        if self._is_leaving:
            self.recorder.flush()
            return False
        self._run_until(lambda: not self._dispatcher.is_creating and not self._preparation.must_unwind)
        if self.recorder.root.state != "cancelled":
            self._run_until(lambda: not self._code_check.is_busy, _CODE_CHECK_TIMEOUT_S)
        self._heartbeat.request()
        self._run_until(lambda: not self._heartbeat.is_busy)
        used_engine = self._is_takeover or self._dispatcher.has_used_engine or self._preparation.has_used_engine
        return clean_up(self._context, used_engine)

    def cancel(self, reason: StopReason, force: bool = False) -> None:
        """Stop the whole job."""
        self._stop([StopOrder(self.recorder.id, reason, self._loop.clock.time())], force)

    def check_for_cancels(self) -> None:
        """Read the requests to cancel, and obey those that are for this job."""
        self._cancel_check.request()

    def leave(self) -> None:
        """Have `run` return soon, and leave the job as it is for a successor."""
        self._is_leaving = self.recorder.root.active

    def _run_until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        expired: list[bool] = []
        timer = None if timeout is None else self._loop.call_later(timeout, lambda: expired.append(True))
        self._loop.run_until(lambda: bool(expired) or self._is_leaving or condition())
        if timer:
            timer.cancel()

    def _apply(self, run_id: str, event: ev.Event) -> None:
        before = self.recorder[run_id]
        run, actions = step(before, event, self._loop.clock.time())
        self.recorder.put(run)
        if change := describe_change(before, run, event):
            logger.debug("%s", change)
            self._tell_sweep(run)
        for action in actions:
            self._perform(run_id, action)
        if not isinstance(event, ev.RunsChanged):
            self._request_review()

    def _tell_sweep(self, run: Record) -> None:
        if run.sweep and not run.active and run.attempts and not self.recorder.root.stopping:
            code = f" with exit {run.exit_code}" if run.exit_code else ""
            self.recorder.say(run.sweep, f"run {run.id} {run.state}{code}")

    def _perform(self, run_id: str, action: ev.Action) -> None:
        match action:
            case ev.Enqueue(first, delay):
                self._enqueue(run_id, first, delay)
            case ev.StartContainer() | ev.FollowContainer():
                self._attempts[run_id].begin()
            case ev.StopContainer(grace) if run_id in self._attempts:
                self._attempts[run_id].stop(grace)
            case ev.RemoveContainer(container):
                self._remove_once_saved(container)
            case ev.Say(text):
                self.recorder.say(run_id, text)
            case ev.Warn(text):
                self.recorder.warn(run_id, [text])

    def _request_review(self) -> None:
        if not self._is_review_due:
            self._is_review_due = True
            self._loop.post(self._review)

    def _review(self) -> None:
        """Act on the job as a whole, once for all the events that came together."""
        self._is_review_due = False
        if self.recorder.is_sweep:
            self._apply(self.recorder.id, ev.RunsChanged(self.recorder.runs))
        self._dispatcher.review()
        if not self.recorder.root.active:
            self._preparation.cancel()

    def _on_prepared(self, admission: Admission, image_digest: str) -> None:
        root = self.recorder.root
        if not root.active:
            return
        assert root.recovery
        assert admission.image
        saved = replace(root.recovery, image_id=admission.image.id, demand=admission.demand)
        self.recorder.update(root.id, recovery=saved, image_digest=image_digest, waiting_for=None)
        self.recorder.warn(root.id, admission.warnings())
        self._dispatcher.open(admission, is_new=not self._is_takeover)
        for run in self.recorder.runs:
            if run.phase in WAITING_PHASES:
                self.recorder.update(run.id, image_digest=image_digest, driver=admission.host.driver)
                self._apply(run.id, ev.Prepared())

    def _enqueue(self, run_id: str, first: bool, delay: float) -> None:
        if self.recorder.root.recovery is None:
            self._apply(run_id, ev.Lost("its supervisor, of an earlier version, was killed before it started"))
        elif self._hold:
            self._apply(run_id, self._hold)
        else:
            self._preparation.start()
            self._dispatcher.pause(delay)
            self._dispatcher.add(run_id, first)

    def _fail_waiting_runs(self, error: Exception) -> None:
        diagnosis = error.diagnosis if isinstance(error, PrepareError) else None
        waiting = [run.id for run in self.recorder.runs if run.phase in WAITING_PHASES]
        if not waiting:
            log_failure("prepare or start a run that no longer waits", error)
            return
        event = ev.Failed(as_launch_error(error, self._context.workspace.folder.debug_log), diagnosis)
        for run_id in waiting:
            self._apply(run_id, event)

    def _on_allocated(self, run_id: str, allocation: Allocation, warnings: Iterable[str]) -> None:
        run, placement = self.recorder[run_id], allocation.placement
        idle_threshold = self.recorder.root.recovery.settings.idle_threshold if self.recorder.root.recovery else 0
        usage = GpuUsage(allocation.container, placement.gpus, allocation.host, idle_threshold)
        if run.phase is Phase.QUEUED:
            self._add_attempt(run_id, usage, self._session)
            self.recorder.warn(run_id, warnings)
            self.recorder.say(run_id, f"starting {run.name} ({run_id}): {as_devices(usage.gpus)}")
            self._code_check.check(run_id, self._dispatcher.has_waited)
        self._apply(
            run_id, ev.Allocated(allocation.container, names_of(usage.gpus), placement.share_mib, self._boot_id)
        )

    def _adopt(self, found: Reservation, logged_until: float, last_heartbeat: float) -> None:
        run = self.recorder[found.id]
        usage = GpuUsage(found.container, found.placement.gpus, Host(), idle_threshold=0)
        usage.resume(run.peak_gpu_memory_mib)
        absence = Absence(last_heartbeat, self._has_rebooted(run)) if found.has_exited else None
        if absence:
            self._unjudged.add(run.id)
        if found.state != "created":
            self.recorder.warn(run.id, [f"its supervisor ended and another took over; {LOG_GAP}"])
        self._add_attempt(run.id, usage, Adoption(found.state, logged_until, absence))
        self._apply(run.id, ev.Adopted(found.container, found.attempt, found.created, found.placement.share_mib))

    def _add_attempt(self, run_id: str, usage: GpuUsage, origin: Session | Adoption | None) -> None:
        on_end = partial(self._on_attempt_ended, run_id)
        self._attempts[run_id] = Attempt(self._context, self._monitor, run_id, usage, on_end, origin)

    def _on_attempt_ended(self, run_id: str, event: ev.Event) -> None:
        def finish(orders: list[StopOrder]) -> None:
            self._stop(orders)
            del self._attempts[run_id]
            self._unjudged.discard(run_id)
            self._apply(run_id, event)

        def on_error(error: Exception) -> None:
            log_failure("read the requests to cancel", error)
            finish([])

        if self.recorder[run_id].stopping or (isinstance(event, ev.Exited) and event.ended_by is ev.EndedBy.PROGRAM):
            finish([])
        else:  # Another user's cancel may have stopped the container while we were frozen.
            self._loop.run_in_thread(self._read_orders, finish, on_error)

    def _has_rebooted(self, record: Record) -> bool:
        return None not in (record.boot_id, self._boot_id) and record.boot_id != self._boot_id

    def _has_its_place(self) -> bool:
        """Tell whether every run that can be in the queue has been posted or started."""
        is_pending = self.recorder.count(Phase.PREPARING, Phase.QUEUED) and not self._dispatcher.has_tried
        return not self._is_review_due and (not is_pending or self._preparation.is_waiting)

    def _read_orders(self) -> list[StopOrder]:
        """In a thread: return the requests to cancel this job or one of its runs, from its owner and from others."""
        orders = self._context.workspace.stop_orders()
        for run_id, uid, at in self._context.allocator.queue_dir.cancel_requests():
            orders.append(StopOrder(run_id, StopReason.CANCELLED, at, None if uid == os.getuid() else user_name(uid)))
        return [order for order in orders if order.run_id in self.recorder]

    def _stop(self, orders: list[StopOrder], force: bool = False) -> None:
        recorder = self.recorder
        for order in sorted(orders, key=lambda order: order.at):
            target = recorder[order.run_id]
            if not target.active:
                continue
            if order.by and not target.stopping:
                recorder.warn(recorder.id, [f"cancelled by {order.by}"])
            is_whole_sweep = recorder.is_sweep and order.run_id == recorder.id
            for run in [target, *(recorder.runs if is_whole_sweep else ())]:
                if run.active and (force or not run.stopping):
                    self._apply(run.id, ev.StopRequested(order.reason, order.at, force))

    def _remove_once_saved(self, container: str) -> None:
        def try_again() -> None:
            self._loop.call_later(_RETRY_REMOVAL_AFTER_S, partial(self._remove_once_saved, container))

        def on_error(error: Exception) -> None:
            log_failure("remove a container", error)
            try_again()

        def remove(is_saved: bool) -> None:
            if not is_saved:
                try_again()
            elif self.recorder.root.active:  # Otherwise the final clean-up does it.
                work = partial(self._context.allocator.runtime.remove, container)
                self._loop.run_in_thread(work, lambda _: None, on_error)

        self.recorder.after_save(remove)

    def _begin_heartbeat(self) -> Callable[[], Heartbeat]:
        logs = self.recorder.open_logs()

        def look() -> Heartbeat:
            for log in logs:
                log.restore()
            return self._context.workspace.heartbeat()

        return look

    def _on_heartbeat(self, found: Heartbeat) -> None:
        if found.folder_was_deleted:
            warning = "the job's folder was deleted as it ran; its log is restored, but not what else was in there"
            self.recorder.warn(self.recorder.id, [warning])
        if found.history_is_behind:
            self.recorder.save_again()
        self.check_for_cancels()  # A command in another PID namespace can send no signal.
