"""The `starting`, `running` and `stopping` phases: one container, and the thread that follows it to its end."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from msgspec import Struct, structs

from launcher.backends.local.supervisor.attempt_report import AttemptReport, report_attempt, what_ended
from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.live_metrics import LiveMetrics
from launcher.backends.local.supervisor.loop import Timer, log_failure
from launcher.backends.local.supervisor.monitor import RunMonitor
from launcher.backends.local.supervisor.terminal import join_terminal
from launcher.errors import Exit, LaunchError, TransientError, as_launch_error, logger, suppress_and_log
from launcher.guard import Ending
from launcher.plan import Plan
from launcher.plan.ports import describe_ports
from launcher.runs.events import EndedBy, Event, Exited, Lost, NotStarted, Started, StopRequested
from launcher.runs.files.job_files import CODE_EDITED
from launcher.runs.log import Excerpt
from launcher.runs.record import Phase, StopReason
from launcher.runs.secrets import MaskedOutput, secret_values
from launcher.runtime.errors import UNRECOGNISED, ContainerGoneError, EngineTimeoutError
from launcher.runtime.interface import Container, ContainerExit
from launcher.units import format_duration

T = TypeVar("T")

LOG_GAP = "the log may miss or repeat a few lines"

_RETRY_AFTER_S = 0.5
_STOPPED_ENGINE_TIMEOUT_S = 5.0
"""A run that is told to stop does not wait longer for an engine that is down: that has stopped it already."""
_NEVER_STARTED = LaunchError(Exit.UNAVAILABLE, UNRECOGNISED, "its start was cut short")


class Session(Struct, frozen=True):
    """The terminal that a `launch shell` takes over."""

    terminal: int
    idle: float | None
    """Seconds of silence after which it is stopped."""


class NewContainer(Struct, frozen=True):
    """A container that this supervisor has created."""

    plan: Plan
    session: Session | None


class Adoption(Struct, frozen=True):
    """What is known about a container that another supervisor created."""

    state: str
    """The container's, as the engine lists it."""
    has_exited: bool
    host_rebooted: bool


class _GaveUpError(Exception):
    """The run is to stop, and its container cannot be followed."""


class Attempt:
    """One attempt at a run. It reports its end to `on_end`, as the event for the life cycle."""

    def __init__(
        self,
        context: Context,
        run_id: str,
        container: Container,
        monitor: RunMonitor,
        on_end: Callable[[Event], None],
        on_running: Callable[[], None],
        origin: NewContainer | Adoption,
    ) -> None:
        self._context = context
        self._monitor = monitor
        self._run_id = run_id
        self._container = container
        self._on_end = on_end
        self._on_running = on_running
        self._plan = origin.plan if isinstance(origin, NewContainer) else None
        self._session = origin.session if isinstance(origin, NewContainer) else None
        self._run = context.recorder[run_id]
        self._ending: Ending | None = None
        self._adoption = origin if isinstance(origin, Adoption) else None
        self._log = context.recorder.log(run_id)
        self._excerpt = Excerpt()
        self._metrics = LiveMetrics(context, run_id)
        self._made_at = context.loop.clock.time()
        self._last_traffic = 0.0
        self._is_running = False
        self._grace: float | None = None
        """The shortest that has been asked for, once the run is to stop."""
        self._timers: dict[str, Timer] = {}

    def begin(self) -> None:
        """Start the container, unless it is adopted, and follow it."""
        self._context.loop.run_in_thread(self._start_and_follow, self._on_followed, self._on_thread_failed)

    def stop(self, grace: float) -> None:
        """Stop the container as soon as it runs. A second call counts only if it allows less time."""
        if self._grace is None or grace < self._grace:
            self._grace = grace
            self._send_stop(grace)

    def set_watched(self, is_watched: bool) -> None:
        """Stop watching a container that is to be suspended, or go on. The record's suspension must be up to date."""
        if self._is_running:
            self._monitor.stop()
            self._monitor.meter.set_suspended(not is_watched)
            if is_watched:
                self._monitor.start(self._context.recorder[self._run_id].started_at or 0)
            self._set_limit_timer()

    def _start_and_follow(self) -> ContainerExit | NotStarted:
        """In a thread: see that the container has started, and pass on its output until it exits."""
        runtime, container_id = self._context.allocator.runtime, self._monitor.usage.container
        try:
            if self._plan and (error := self._fill_view(self._plan)):
                return NotStarted(error, is_final=not self._plan.overlay)
            doubt = self._adopt() if self._adoption else self._start()
            # A start may go through although it has failed, timed out, or lost its launcher.
            remove_unstarted = partial(runtime.remove_unstarted, container_id)
            if doubt and self._keep_trying("see whether the container has started", remove_unstarted):
                return NotStarted(doubt, is_final=doubt.kind != UNRECOGNISED and not isinstance(doubt, TransientError))
            self._context.loop.post(self._on_started)
            if self._session:
                join = partial(join_terminal, self._session.terminal, self._container, self._note_traffic)
                _log_any_error("join the terminal to the container", join)
            return self._follow()
        finally:
            _log_any_error("close the connections to the container", self._container.close)

    def _fill_view(self, plan: Plan) -> LaunchError | None:
        try:
            self._context.workspace.files.fill(self._run, plan)
        except Exception as error:
            return as_launch_error(error, self._context.workspace.folder.debug_log)
        return None

    def _follow(self) -> ContainerExit:
        """Pass on the output without its secrets. The container's own record of its end outlasts its removal."""
        job, guard = self._run.job, self._context.workspace.guard_folder(self._run_id)
        try:
            if job.secrets or job.env_file:  # After a takeover, only the container may still have them.
                variables = self._keep_trying("read the container's variables", self._container.variables)
                self._metrics.reader.secrets = secret_values(job, variables)
            output = MaskedOutput(self._take_output, self._metrics.reader.secrets)
            ended = self._keep_trying("follow the container", partial(self._container.follow, output.write))
            output.flush()
        except ContainerGoneError:
            if (ending := guard.ending()) is None:
                raise
            ended = ContainerExit(ending.code, self._run.started_at or self._made_at, ending.at)
        self._ending = guard.ending()
        if self._adoption and self._adoption.has_exited and self._adoption.host_rebooted:
            ended = structs.replace(ended, engine_restarted=True)
        if self._ending and ended.engine_restarted:  # After a power cut, the engine gives the time of its own start.
            ended = structs.replace(ended, finished_at=min(ended.finished_at, self._ending.at))
        return structs.replace(ended, code=self._ending.code) if self._ending else ended

    def _start(self) -> LaunchError | None:
        """Start the container. Return the error to report if it turns out not to have started."""
        try:
            self._container.start(interactive=self._session is not None)
        except Exception as error:
            log_failure("start the container", error)
            return error if isinstance(error, LaunchError) else LaunchError(Exit.INTERNAL, UNRECOGNISED, repr(error))
        return None

    def _adopt(self) -> LaunchError | None:
        """Read the output that was logged before. Return the error to report if the container has not started."""
        _log_any_error(
            "read the run's log", partial(self._context.workspace.read_output, self._run_id, self._note_output)
        )
        return _NEVER_STARTED if self._adoption and self._adoption.state == "created" else None

    def _keep_trying(self, doing: str, call: Callable[[], T]) -> T:
        """In a thread: call until it works. No error of ours or of the engine may harm a container that runs."""
        clock, failing_since = self._context.loop.clock, None
        while True:
            try:
                return call()
            except ContainerGoneError:
                raise
            except Exception as error:
                log_failure(doing, error)
                # A frozen engine's containers run on, so they are not given up.
                is_hopeless = self._grace is not None and not isinstance(error, EngineTimeoutError)
                failing_since = (failing_since or clock.monotonic()) if is_hopeless else None
                if failing_since and clock.monotonic() >= failing_since + _STOPPED_ENGINE_TIMEOUT_S:
                    raise _GaveUpError(error) from error
                clock.sleep(_RETRY_AFTER_S)

    def _take_output(self, stream: int, data: bytes) -> None:
        self._log.write(stream, data)
        self._note_output(stream, data)
        self._monitor.idle.note_output(is_stopping=self._grace is not None)

    def _note_output(self, stream: int, data: bytes) -> None:
        self._excerpt.add(data)
        self._metrics.reader.add_output(stream, data)

    def _note_traffic(self) -> None:
        self._last_traffic = self._context.loop.clock.time()
        self._monitor.idle.note_activity()

    def _on_started(self) -> None:
        run, now = self._context.recorder[self._run_id], self._context.loop.clock.time()
        started_at = (run.started_at or now) if self._adoption else now
        self._context.apply(self._run_id, Started(started_at))
        if self._adoption and self._adoption.has_exited:  # It has exited, and only its output is read.
            return
        self._is_running, self._last_traffic = True, now
        self._monitor.start(started_at)
        self._metrics.start()
        if run.ports and not self._adoption:
            self._context.recorder.say(run.id, "\n  ".join(describe_ports(run.ports)))
        if self._grace is not None:
            self._send_stop(self._grace)
        self._set_limit_timer()
        self._check_idle()
        self._on_running()

    def _set_limit_timer(self) -> None:
        run = self._context.recorder[self._run_id]
        self._timers.get("limit", Timer()).cancel()
        if run.ends_by is not None:
            why = f"the time limit of {format_duration(run.job.timeout or 0)} is up"
            self._set_timer("limit", run.ends_by - self._context.loop.clock.time(), partial(self._stop_at_limit, why))

    def _check_idle(self) -> None:
        if self._session and (idle := self._session.idle):
            left = self._last_traffic + idle - self._context.loop.clock.time()
            if left > 0:
                self._set_timer("idle", left, self._check_idle)
            else:
                self._stop_at_limit(f"idle for {format_duration(idle)}")

    def _stop_at_limit(self, why: str) -> None:
        if self._context.recorder[self._run_id].phase in (Phase.RUNNING, Phase.SUSPENDED):
            self._context.recorder.say(self._run_id, f"stopping: {why}")
            self._context.apply(self._run_id, StopRequested(StopReason.TIME_LIMIT, self._context.loop.clock.time()))

    def _send_stop(self, grace: float) -> None:
        def on_error(error: Exception) -> None:
            log_failure("stop the container", error)
            if self._is_running and grace == self._grace:
                self._set_timer("stop", _RETRY_AFTER_S, partial(self._send_stop, grace))

        if self._is_running:
            self._context.loop.run_in_thread(partial(self._container.stop, grace), lambda _: None, on_error)

    def _set_timer(self, name: str, seconds: float, callback: Callable[[], None]) -> None:
        self._timers[name] = self._context.loop.call_later(seconds, callback)

    def _stop_timers_and_sampling(self) -> None:
        self._is_running = False
        self._monitor.stop()
        self._metrics.stop()
        for timer in self._timers.values():
            timer.cancel()

    def _on_thread_failed(self, error: Exception) -> None:
        if not isinstance(error, ContainerGoneError | _GaveUpError):
            raise error  # The container may be healthy. A crash leaves it to a successor.
        self._stop_timers_and_sampling()
        logger.warning("giving up on the container of %s: %s", self._run_id, error)
        is_gone = isinstance(error, ContainerGoneError)
        lost = Lost("its container was removed, or the engine lost track of it" if is_gone else str(error))
        self._report(lost, lambda: AttemptReport(lost, {}, []))

    def _on_followed(self, ended: ContainerExit | NotStarted) -> None:
        self._stop_timers_and_sampling()
        if isinstance(ended, NotStarted) or ended.started_at is None:
            self._on_end(ended if isinstance(ended, NotStarted) else NotStarted(_NEVER_STARTED))
            return
        recorder = self._context.recorder
        run, recovery = recorder[self._run_id], recorder.root.recovery
        logger.debug("%s: %s, %s", run.id, ended, self._ending)
        if ended.output_has_gap and not self._adoption:
            recorder.warn(run.id, [f"the connection to the engine broke; {LOG_GAP}"])
        ended_by = what_ended(ended, self._ending)
        if ended_by is EndedBy.SIGNAL and run.job.preemptible and self._adoption and self._was_stopped_alone(ended):
            ended_by = EndedBy.WAITER
        finished_at = ended.finished_at
        if (
            ended_by is EndedBy.SIGNAL
            and self._grace is not None
            and not (self._adoption and self._adoption.has_exited)
        ):
            # A busy engine notices an exit late, and meanwhile reports our stop as a signal. That is no outsider's.
            finished_at = max(finished_at, run.stop_requested_at)
        event = Exited(ended.code, ended.started_at, finished_at, ended_by, can_retry=recovery is not None)
        output = str(self._excerpt)
        self._report(
            event, partial(report_attempt, self._context, run, recovery, event, ended.oom_killed, self._monitor, output)
        )

    def _was_stopped_alone(self, ended: ContainerExit) -> bool:
        """Tell whether an adopted container was told to stop before this supervisor came."""
        return ended.finished_at <= self._made_at + self._context.recorder[self._run_id].job.stop_grace + 1

    def _report(self, event: Event, work: Callable[[], AttemptReport]) -> None:
        """End the attempt with the report that a thread makes, or with the bare event if that fails."""

        run = self._context.recorder[self._run_id]

        def with_metrics() -> AttemptReport:
            report, reader = work(), self._metrics.reader
            changes = report.changes | reader.conclude(run, self._context.workspace.folder.state_dir)
            has_succeeded = isinstance(event, Exited) and event.code == 0
            warnings = [*report.warnings, *reader.warnings(has_succeeded)]
            with suppress_and_log("tidy the run's files", OSError, LaunchError):
                if (code_hash := self._context.workspace.files.end_attempt(run)) != run.code_hash:
                    changes["code_hash"] = code_hash
                    warnings.append(CODE_EDITED)
            return AttemptReport(report.event, changes, warnings)

        def on_error(error: Exception) -> None:
            log_failure("work out the attempt's result", error)
            self._on_reported(AttemptReport(event, {}, []))

        self._context.loop.run_in_thread(with_metrics, self._on_reported, on_error)

    def _on_reported(self, report: AttemptReport) -> None:
        self._context.recorder.update(self._run_id, **report.changes)
        self._context.recorder.warn(self._run_id, [*report.warnings, *self._log.losses()])
        self._on_end(report.event)


def _log_any_error(doing: str, call: Callable[[], None]) -> None:
    try:
        call()
    except Exception as error:
        log_failure(doing, error)
