"""The centre of a supervisor: it passes events to the life cycle, and has the resulting actions carried out."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from launcher.backends.local.admission import Admission
from launcher.backends.local.cancel_files import StopRequest
from launcher.backends.local.supervisor import recovery
from launcher.backends.local.supervisor.attempt import Session
from launcher.backends.local.supervisor.attempts import Attempts
from launcher.backends.local.supervisor.cleanup import clean_up, return_files
from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.dispatcher import Dispatcher
from launcher.backends.local.supervisor.folder_check import start_folder_check
from launcher.backends.local.supervisor.giving_way import GivingWay
from launcher.backends.local.supervisor.loop import EventLoop, log_failure
from launcher.backends.local.supervisor.preparation import Preparation, Stage
from launcher.backends.local.supervisor.queue_presence import QueuePresence
from launcher.backends.local.supervisor.recorder import RunRecorder
from launcher.backends.local.supervisor.steering import Steering
from launcher.backends.local.supervisor.stop_requests import StopRequests
from launcher.backends.local.supervisor.workspace import Workspace
from launcher.errors import as_launch_error
from launcher.plan import Plan
from launcher.runs import events as ev
from launcher.runs.files.job_files import where_files_are
from launcher.runs.record import WAITING_PHASES, Phase, Record, StopReason
from launcher.runs.transitions import step_and_log
from launcher.scheduling.allocator import Allocation, Allocator
from launcher.scheduling.watcher import Watcher

_RESULTS_TIMEOUT_S = 45.0
_QUEUE_PLACE_TIMEOUT_S = 5.0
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
        self._stops = StopRequests(context)
        self._preparation = Preparation(context, self._on_prepared, self._fail_waiting_runs)
        presence = QueuePresence(context, watcher, self._on_woken, self._try_again)
        self._attempts = Attempts(context, self._stops, presence, boot_id, session)
        self._dispatcher = Dispatcher(
            context, presence, bool(session), self._attempts.live_compute, self._on_allocated, self._fail_waiting_runs
        )
        self._giving_way = GivingWay(context, self._attempts)
        self._steering = Steering(context, self._dispatcher, self._attempts, self._release)
        # A command in another PID namespace can send no signal, so the requests are read regularly too.
        self._folder_check = start_folder_check(context, after_each=self.check_for_requests)
        self._takeover: recovery.TakeoverState | None = None
        self._is_review_due = False
        self._is_leaving = False

    def begin(self, admission: Admission) -> None:
        """Begin with a new job."""
        self._preparation.start(admission)

    def take_over(self, found: recovery.TakeoverState) -> None:
        """Go on with a job whose supervisor is gone. Return once its records are true and it has its place back."""
        recorder, workspace, self._takeover = self.recorder, self._context.workspace, found
        if saved := recorder.root.recovery:
            hold_reason = found.hold.reason if found.hold else None
            recorder.update(recorder.id, recovery=replace(saved, hold_reason=hold_reason))
        adopted, leftovers = recovery.sort_containers(recorder.runs, found.containers)
        for run in (run for run in recorder.runs if run.id not in adopted):
            if (removed := recovery.removed_container(run)) and workspace.guard_folder(run.id).ending():
                adopted[run.id] = removed
        logged_until = {run_id: workspace.logged_until(run_id) for run_id in adopted}
        requests = [*self._stops.read(), *recovery.implied_stops(recorder.root, found, self._loop.clock.time())]
        for run in recorder.runs:
            if run.started_at and run.active and run.id not in adopted:
                recorder.update(run.id, metrics=workspace.metrics_reader(run).read())

        for leftover in leftovers:
            self._attempts.remove_once_saved(leftover)
        for run_id, container in adopted.items():
            self._attempts.adopt(container, logged_until[run_id])
        self._stops.obey(requests)
        for run_id, event in recovery.events_without_container(recorder.whole, adopted, found.hold):
            self._apply(run_id, event)
        if recorder.count(Phase.PREPARING):
            self._preparation.start()
        if recorder.root.is_from_earlier_boot(self._boot_id):
            self._dispatcher.pause(_PAUSE_AFTER_REBOOT_S)
        self._request_review()
        self._run_until(lambda: not self._attempts.unjudged, _RESULTS_TIMEOUT_S)
        self._run_until(self._has_its_place, _QUEUE_PLACE_TIMEOUT_S)
        recorder.flush()

    def run(self) -> bool:
        """Run the loop until the job has finished, and clean up. Return False if a successor has more to do."""
        self._run_until(lambda: not self.recorder.root.active and not self._is_review_due)
        if self._is_leaving:
            self.recorder.flush()
            return False
        return_files(self._context)
        self._run_until(
            lambda: not self._dispatcher.is_creating and self._preparation.stage is not Stage.RUNNING_PREPARE
        )
        self._folder_check.request()
        self._run_until(lambda: not self._folder_check.is_busy)
        may_have_containers = self._takeover or self._dispatcher.has_created or self.recorder.root.job.prepare
        return clean_up(self._context, bool(may_have_containers))

    def cancel(self, reason: StopReason, force: bool = False) -> None:
        """Stop the whole job."""
        self._stops.obey([StopRequest(self.recorder.id, reason, self._loop.clock.time())], force)

    def check_for_requests(self) -> None:
        """Read the requests to cancel or change a job, and obey those that are for this one."""
        self._stops.check()
        self._steering.check()

    def leave(self) -> None:
        """Have `run` return soon, and leave the job as it is for a successor."""
        self._is_leaving = self.recorder.root.active

    def _run_until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        expired: list[bool] = []
        timer = None if timeout is None else self._loop.call_later(timeout, lambda: expired.append(True))
        self._loop.run_until(lambda: bool(expired) or self._is_leaving or condition())
        if timer:
            timer.cancel()

    def _on_woken(self) -> None:
        self._stops.check()
        self._giving_way.check()
        self._try_again()

    def _try_again(self) -> None:
        self._dispatcher.try_again()
        self._attempts.try_to_resume()

    def _apply(self, run_id: str, event: ev.Event) -> None:
        before = self.recorder[run_id]
        run, actions = step_and_log(before, event, self._loop.clock.time())
        self.recorder.put(run)
        if run.sweep and run.attempts and before.active and not run.active and not self.recorder.root.stopping:
            self.recorder.say(
                run.sweep, f"run {run.id} {run.state}" + f" with exit {run.exit_code}" * bool(run.exit_code)
            )
        if before.active and run.state == "succeeded" and run.sweep:
            self._dispatcher.note_success(run)
        for action in actions:
            self._perform(run_id, action)
        if not isinstance(event, ev.RunsChanged):
            self._request_review()

    def _perform(self, run_id: str, action: ev.Action) -> None:
        match action:
            case ev.Enqueue(delay):
                self._enqueue(run_id, delay)
            case ev.StartContainer() | ev.FollowContainer():
                self._attempts.follow(run_id)
                self._giving_way.note_start(run_id)
            case ev.StopContainer(grace):
                self._attempts.stop(run_id, grace)
            case ev.RemoveContainer(container):
                self._attempts.remove_once_saved(container)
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
        waiting_for = root.waiting_for if root.hold_reason else None
        self.recorder.update(root.id, recovery=saved, image_digest=image_digest, waiting_for=waiting_for)
        self.recorder.warn(root.id, admission.warnings())
        self._dispatcher.open(admission, is_new=self._takeover is None)
        for run in self.recorder.runs:
            if run.phase in WAITING_PHASES:
                self.recorder.update(run.id, image_digest=image_digest, driver=admission.host.driver)
                self._apply(run.id, ev.Prepared())

    def _enqueue(self, run_id: str, delay: float) -> None:
        if event := self._instead_of_queueing(run_id):
            self._apply(run_id, event)
        else:
            self._preparation.start()
            self._dispatcher.pause(delay)
            self._dispatcher.add(run_id)

    def _release(self, run_id: str) -> None:
        self._apply(run_id, self._instead_of_queueing(run_id) or ev.Released())
        if self.recorder[run_id].phase is Phase.PREPARING:
            self._preparation.start()
            self.recorder.update(run_id, waiting_for=self._preparation.waiting_for)

    def _instead_of_queueing(self, run_id: str) -> ev.Event | None:
        if self.recorder[run_id].is_held_by_user:
            return recovery.HELD_BY_USER
        return recovery.instead_of_queueing(self.recorder.root, self._takeover.hold) if self._takeover else None

    def _fail_waiting_runs(self, error: Exception) -> None:
        waiting = [run.id for run in self.recorder.runs if run.phase in WAITING_PHASES]
        if not waiting:
            log_failure("prepare or start a run that no longer waits", error)
            return
        event = ev.Failed(as_launch_error(error, self._context.workspace.folder.debug_log))
        for run_id in waiting:
            self._apply(run_id, event)

    def _on_allocated(self, run_id: str, allocation: Allocation, plan: Plan, warnings: Iterable[str]) -> None:
        if self.recorder[run_id].phase is Phase.QUEUED:
            folder, message = where_files_are(self.recorder[run_id], plan)
            if message and folder != self.recorder[run_id].code_dir:
                self.recorder.say(run_id, message)
            self.recorder.update(run_id, code_dir=folder)
            self.recorder.warn(run_id, warnings)
        self._attempts.add_new(run_id, allocation, plan)

    def _has_its_place(self) -> bool:
        """Tell whether every run that can be in the queue has been posted or started."""
        is_pending = self.recorder.count(Phase.PREPARING, Phase.QUEUED) and not self._dispatcher.has_tried
        is_slow = self._preparation.stage in (Stage.WAITING, Stage.RUNNING_PREPARE)
        return not self._is_review_due and (not is_pending or is_slow)
