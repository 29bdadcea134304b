"""The steps of one attempt at a run: start its container, follow that to its exit, and judge the exit."""

from __future__ import annotations

import asyncio
from asyncio import to_thread
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct

from launcher.errors import Exit, LaunchError, TransientError, as_launch_error, logger, suppress_and_log
from launcher.guard import Ending
from launcher.host import Host, as_devices
from launcher.placement import Reservation
from launcher.plan import Plan
from launcher.plan.ports import describe_ports
from launcher.results.reader import reading_interval
from launcher.runs import events as ev
from launcher.runs.files.job_files import CODE_EDITED, where_files_are
from launcher.runs.lifecycle import grace_for
from launcher.runs.log import Excerpt, Stream
from launcher.runs.record import Phase, Record, StopReason, names_of
from launcher.runs.secrets import MaskedOutput, secret_values
from launcher.runtime.errors import UNRECOGNISED, ContainerGoneError, EngineTimeoutError
from launcher.runtime.interface import ContainerExit
from launcher.scheduling.allocator import Allocator
from launcher.shares.usage import GpuUsage
from launcher.supervisor.judging import judge_exit, what_ended
from launcher.supervisor.monitor import Monitor
from launcher.supervisor.records import Records
from launcher.supervisor.reserving import Reserved
from launcher.supervisor.sampler import Sampler
from launcher.supervisor.tasks import beside, log_errors, log_failure, start_task
from launcher.supervisor.terminal import Session, join_terminal
from launcher.supervisor.workspace import Workspace
from launcher.units import format_duration
from launcher.values import replace

T = TypeVar("T")

_LOG_GAP = "the log may miss or repeat a few lines"
_RETRY_AFTER_S = 0.5
_STOPPED_ENGINE_TIMEOUT_S = 5.0
"""A run that is told to stop does not wait longer for an engine that is down: that has stopped it already."""
_NEVER_STARTED = LaunchError(Exit.UNAVAILABLE, UNRECOGNISED, "its start was cut short")
_MAY_PASS = (UNRECOGNISED, "gpu_unknown")
"""After these, another container may start, perhaps on another card."""
_GONE = "its container was removed, or the engine lost track of it"


class AttemptLostError(Exception):
    """Nothing more can be learnt about the container."""


class Adoption(Struct, frozen=True):
    """What is known about a container that another supervisor created."""

    found: Reservation
    host_rebooted: bool
    logged_until: float


class Attempt:
    """One container of a run. A new one comes with its plan."""

    def __init__(
        self,
        run_id: str,
        origin: Plan | Adoption,
        usage: GpuUsage,
        records: Records,
        workspace: Workspace,
        allocator: Allocator,
    ) -> None:
        self.run_id = run_id
        self.container_id = usage.container
        self._origin = origin
        self._adoption = origin if isinstance(origin, Adoption) else None
        self.had_exited = self._adoption is not None and self._adoption.found.has_exited
        """It had exited before a takeover, so only its output is read."""
        self._records = records
        self._workspace = workspace
        self._allocator = allocator
        logged_until = self._adoption.logged_until if self._adoption else 0.0
        self._container = allocator.runtime.container(usage.container, logged_until)
        self.monitor = Monitor(run_id, usage, self._container, records, workspace, allocator)
        self._log = records.log(run_id)
        self._excerpt = Excerpt()
        self._metrics = workspace.metrics_reader(records[run_id])
        self._ending: Ending | None = None
        self._made_at = self._last_traffic = records.now()

    @classmethod
    def new(
        cls, reserved: Reserved, records: Records, workspace: Workspace, allocator: Allocator, boot_id: str | None
    ) -> Attempt:
        """Record that a queued run has been given a container, and return the attempt with that."""
        run, allocation, plan = reserved.run, reserved.allocation, reserved.plan
        usage = GpuUsage(
            allocation.container, allocation.placement, allocation.host, allocation.settings.idle_threshold
        )
        folder, message = where_files_are(run, plan)
        if message and folder != run.code_dir:
            records.say(run.id, message)
        records.update(
            run.id, job=plan.job, name=run.name, parameters=run.parameters, ports=plan.ports, code_dir=folder
        )
        records.warn(run.id, reserved.warnings)
        records.say(run.id, f"starting {run.name} ({run.id}): {as_devices(usage.gpus)}")
        attempt = cls(run.id, plan, usage, records, workspace, allocator)
        records.apply(run.id, ev.Allocated(usage.container, names_of(usage.gpus), usage.share_mib, boot_id))
        return attempt

    @classmethod
    def adopted(
        cls,
        found: Reservation,
        logged_until: float,
        records: Records,
        workspace: Workspace,
        allocator: Allocator,
        boot_id: str | None,
    ) -> Attempt:
        """Record that a run has a container of an earlier supervisor, and return the attempt with that."""
        run, usage = records[found.id], GpuUsage(found.container, found.placement, Host(), idle_threshold=0)
        usage.resume(run)
        if found.state != "created":
            records.warn(run.id, [f"its supervisor ended and another took over; {_LOG_GAP}"])
        adoption = Adoption(found, run.is_from_earlier_boot(boot_id), logged_until)
        attempt = cls(run.id, adoption, usage, records, workspace, allocator)
        records.apply(run.id, ev.Adopted(found.container, found.attempt, found.created, usage.share_mib))
        return attempt

    @property
    def _run(self) -> Record:
        return self._records[self.run_id]

    async def start(self, session: Session | None) -> ev.NotStarted | None:
        """See that the container has started. If it has not, return why."""
        doubt: LaunchError | None = None
        if isinstance(self._origin, Adoption):
            with log_errors("read the run's log"):
                await to_thread(self._workspace.read_output, self.run_id, self._note_output)
            doubt = _NEVER_STARTED if self._origin.found.state == "created" else None
        else:
            try:
                await to_thread(self._workspace.files.fill, self._run, self._origin)
            except Exception as error:
                failure = as_launch_error(error, self._workspace.folder.debug_log)
                return ev.NotStarted(failure, is_final=not self._origin.overlay)
            try:
                await to_thread(self._container.start, interactive=session is not None)
            except Exception as error:
                log_failure("start the container", error)
                doubt = (
                    error if isinstance(error, LaunchError) else LaunchError(Exit.INTERNAL, UNRECOGNISED, repr(error))
                )
        # A start may go through although it has failed, timed out, or lost its launcher.
        remove_unstarted = partial(self._allocator.runtime.remove_unstarted, self.container_id)
        is_removed = doubt is not None and await self._keep_trying("see whether it has started", remove_unstarted)
        if doubt and is_removed:
            await self._close()
            return ev.NotStarted(doubt, is_final=doubt.kind not in _MAY_PASS and not isinstance(doubt, TransientError))
        now = self._records.now()
        self._records.apply(self.run_id, ev.Started((self._run.started_at or now) if self._adoption else now))
        if self._run.ports and not self._adoption:
            self._records.say(self.run_id, "\n  ".join(describe_ports(self._run.ports)))
        return None

    async def follow(self, sampler: Sampler, session: Session | None) -> ContainerExit:
        """Pass on the container's output until it exits. Meanwhile watch it, and stop it when that is due."""
        with ExitStack() as running:
            if not self.had_exited:
                self._last_traffic = self._records.now()
                running.enter_context(
                    beside(self._stop_when_asked(), self._keep_time_limit(), self._watch(sampler), self._read_metrics())
                )
            if session:
                running.enter_context(beside(self._stop_when_idle(session)))
            ended = await self._until_exit(session)
        sampler.note_exit(self.monitor)
        start_task(self._close())
        return ended

    async def judge(self, ended: ContainerExit) -> ev.Event:
        """Record what the attempt has used and measured, and return the event that says how it ended."""
        if ended.started_at is None:
            await self.monitor.finish(None)
            return ev.NotStarted(_NEVER_STARTED)
        run, root = self._run, self._records.root
        logger.debug("%s: %s, %s", run.id, ended, self._ending)
        if ended.output_has_gap and not self._adoption:
            self._records.warn(run.id, [f"the connection to the engine broke; {_LOG_GAP}"])
        ended_by, finished_at = what_ended(ended, self._ending), ended.finished_at
        if ended_by is ev.EndedBy.SIGNAL:
            if run.job.preemptible and self._adoption and finished_at <= self._made_at + run.job.stop_grace + 1:
                ended_by = ev.EndedBy.WAITER
            elif run.stop_reason and not self.had_exited:
                # A busy engine notices an exit late, and meanwhile reports our stop as a signal. That is no outsider's.
                finished_at = max(finished_at, run.stop_requested_at)
        event = ev.Exited(ended.code, ended.started_at, finished_at, ended_by)
        event = replace(event, can_retry=root.recovery is not None, is_in_search=root.job.is_search)
        await self.monitor.finish(finished_at)
        with log_errors("work out the attempt's result"):
            parts = self.monitor, self._workspace, self._allocator
            verdict = await to_thread(judge_exit, run, root, event, ended.oom_killed, str(self._excerpt), *parts)
            event = verdict.event
            self._records.update(run.id, **verdict.changes)
            self._records.warn(run.id, verdict.warnings)
        await self._conclude(has_succeeded=event.code == 0)
        return event

    async def give_up(self, why: str) -> ev.Lost:
        """Record what is known of a container that cannot be followed."""
        logger.warning("giving up on the container of %s: %s", self.run_id, why)
        start_task(self._close())
        await self.monitor.finish(None)
        await self._conclude(has_succeeded=False)
        return ev.Lost(why)

    async def _until_exit(self, session: Session | None) -> ContainerExit:
        """Log the output without its secrets. The container's own record of its end outlasts its removal."""
        job, ended = self._run.job, None
        try:
            if job.secrets or job.env_file:  # After a takeover, only the container may still have them.
                variables = await self._keep_trying("read the container's variables", self._container.variables)
                self._metrics.secrets = secret_values(job, variables)
            if session:
                with log_errors("join the terminal to the container"):
                    await to_thread(self._join_terminal, session.terminal)
            ended = await self._keep_trying("follow the container", self._pass_on_output())
        except AttemptLostError as error:
            if not isinstance(error.__cause__, ContainerGoneError):
                raise
        self._ending = ending = await to_thread(self._workspace.guard_folder(self.run_id).ending)
        if ended is None:
            if ending is None:
                raise AttemptLostError(_GONE)
            ended = ContainerExit(ending.code, self._run.started_at or self._made_at, ending.at)
        if self.had_exited and self._adoption and self._adoption.host_rebooted:
            ended = replace(ended, engine_restarted=True)
        if ending and ended.engine_restarted:  # After a power cut, the engine gives the time of its own start.
            ended = replace(ended, finished_at=min(ended.finished_at, ending.at))
        return replace(ended, code=ending.code) if ending else ended

    def _join_terminal(self, terminal: int) -> None:
        """Log what a job shows there. A shell has no log, since people type secrets into shells."""
        output = MaskedOutput(self._take_output, self._metrics.secrets)
        log = (lambda _: None) if self._run.job.session else partial(output.write, Stream.STDOUT)
        join_terminal(terminal, self._container, self._note_traffic, log)
        output.flush()

    def _pass_on_output(self) -> Callable[[], ContainerExit]:
        output = MaskedOutput(self._take_output, self._metrics.secrets)

        def follow() -> ContainerExit:
            ended = self._container.follow(output.write)
            output.flush()
            return ended

        return follow

    async def _keep_trying(self, doing: str, call: Callable[[], T]) -> T:
        """Call in a thread until that works. No error of ours or of the engine may harm a container that runs."""
        loop, failing_since = asyncio.get_running_loop(), None
        while True:
            try:
                return await to_thread(call)
            except ContainerGoneError as error:
                raise AttemptLostError(_GONE) from error
            except Exception as error:
                log_failure(doing, error)
                # A frozen engine's containers run on, so they are not given up.
                is_hopeless = self._run.stop_reason and not isinstance(error, EngineTimeoutError)
                failing_since = (failing_since or loop.time()) if is_hopeless else None
                if failing_since and loop.time() >= failing_since + _STOPPED_ENGINE_TIMEOUT_S:
                    raise AttemptLostError(str(error)) from error
            await asyncio.sleep(_RETRY_AFTER_S)

    async def _stop_when_asked(self) -> None:
        await self._records.until(lambda: self._run.stop_reason)
        if grace := grace_for(self._run):
            with beside(self._stop(grace)):
                await self._records.until(lambda: not grace_for(self._run))
        await self._stop(0)

    async def _stop(self, grace: float) -> None:
        while True:
            with log_errors("stop the container"):
                return await to_thread(self._container.stop, grace)
            await asyncio.sleep(_RETRY_AFTER_S)

    async def _keep_time_limit(self) -> None:
        """A suspension can move the limit."""
        while (ends_by := self._run.ends_by) is None or ends_by > self._records.now():
            left = None if ends_by is None else ends_by - self._records.now()
            await self._records.until(lambda: self._run.ends_by != ends_by, left)
        self._stop_at_limit(f"the time limit of {format_duration(self._run.job.timeout or 0)} is up")

    async def _stop_when_idle(self, session: Session) -> None:
        if session.idle:
            while (left := self._last_traffic + session.idle - self._records.now()) > 0:
                await asyncio.sleep(left)
            self._stop_at_limit(f"idle for {format_duration(session.idle)}")

    def _stop_at_limit(self, why: str) -> None:
        if self._run.phase in (Phase.RUNNING, Phase.SUSPENDED):
            self._records.stop(self.run_id, StopReason.TIME_LIMIT, f"stopping: {why}")

    async def _watch(self, sampler: Sampler) -> None:
        """Watch the container whenever it is not suspended."""
        while True:
            await self._records.until(lambda: not self._run.suspension)
            with self.monitor.watching(), sampler.including(self.monitor):
                await self._records.until(lambda: self._run.suspension)

    async def _read_metrics(self) -> None:
        began = self._records.now()
        while True:
            await asyncio.sleep(reading_interval(self._records.now() - began, bool(self._run.metrics)))
            with log_errors("read the job's metrics"):
                self._records.update(self.run_id, metrics=await to_thread(self._metrics.read))

    async def _conclude(self, has_succeeded: bool) -> None:
        """Take the last reading of the metrics, and tidy the run's files."""
        run = self._run

        def conclude() -> tuple[dict[str, Any], list[str]]:
            changes = self._metrics.conclude(run, self._workspace.folder.state_dir)
            warnings = self._metrics.warnings(has_succeeded)
            with suppress_and_log("tidy the run's files", OSError, LaunchError):
                if (code_hash := self._workspace.files.end_attempt(run)) != run.code_hash:
                    return changes | {"code_hash": code_hash}, [*warnings, CODE_EDITED]
            return changes, warnings

        with log_errors("read the attempt's metrics"):
            changes, warnings = await to_thread(conclude)
            self._records.update(run.id, **changes)
            self._records.warn(run.id, warnings)
        self._records.warn(run.id, self._log.losses())

    async def _close(self) -> None:
        with log_errors("close the connections to the container"):
            await to_thread(self._container.close)

    def _take_output(self, stream: int, data: bytes) -> None:
        self._log.write(stream, data)
        self._note_output(stream, data)
        self.monitor.idle.note_output(self._records.now(), is_stopping=self._run.stop_reason is not None)

    def _note_output(self, stream: int, data: bytes) -> None:
        self._excerpt.add(stream, data)
        self._metrics.add_output(stream, data)

    def _note_traffic(self) -> None:
        self._last_traffic = self._records.now()
        self.monitor.idle.note_activity(self._last_traffic)
