"""A handle on a job that has been submitted."""

import math
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.api.changes import change_job
from launcher.api.records import reconcile
from launcher.backends.interface import Watch
from launcher.backends.registry import get_backend
from launcher.errors import Exit, LaunchError, TransientError, suppress_and_log
from launcher.runs.log import LogReader, Stream
from launcher.runs.paths import RunFolder
from launcher.runs.record import Phase, Record, State, StopReason
from launcher.runs.requests import Action
from launcher.runs.store import LOCK_TIMEOUT_S, History
from launcher.settings import Settings
from launcher.settings.load import settings_to_follow_jobs
from launcher.timing import NOTICE_AFTER_S, notices

_LOOK_EVERY_S = 1.0
_LONGEST_WAIT_S = 10.0
"""A signal handler may set a deadline, and cannot cut a wait short."""


class Handle:
    """Follows, changes and cancels a job, a sweep or one run of a sweep."""

    def __init__(self, record: Record, settings: Settings, watch: Watch | None = None) -> None:
        self.id = record.id
        self.name = record.name
        self.host: str | None = None
        """The other machine that has the job."""
        self._record = record
        """As it was when the handle was made."""
        self._settings = settings
        self._backend = get_backend(record.backend)
        self._watch = watch or self._backend.watch(record, settings)
        self._next_look = 0.0
        self._failing_since = math.inf
        self._should_stop_by = math.inf

    def __repr__(self) -> str:
        return f"<Handle {self.id} of {self.name!r}>"

    def __del__(self) -> None:
        self._watch.close()

    def record(self) -> Record:
        """Return the record as it stands now. A job whose supervisor has died gets a new one first."""
        return reconcile(self.id, self._settings, with_runs=True)[0]

    @property
    def state(self) -> State:
        """The state as it stands now. Like `record`, reading it may start a supervisor."""
        return reconcile(self.id, self._settings)[0].state

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics as they stand now, also while the job runs. A sweep's are in its runs' records."""
        return reconcile(self.id, self._settings)[0].metrics

    @property
    def debug_log(self) -> Path:
        """The file in which the back end logs why the job waits, is tried again or is lost."""
        return RunFolder(self._settings.state_dir, self._record.root).debug_log

    def wait(self, timeout: float | None = None) -> Record:
        """Return the final record, once the job has ended and its container is gone. Raises TimeoutError."""
        for _ in self._until_over(math.inf if timeout is None else timeout):
            pass
        return self.record()

    def cancel(self) -> Record:
        """Stop the job, and return its final record. For one that has ended already, it changes nothing."""
        self.interrupt(signal.SIGTERM)
        return self.wait()

    def hold(self) -> Record:
        """Keep a waiting job from starting. It keeps its place, and lets others go first."""
        return self._change("hold")

    def release(self) -> Record:
        """Let a held job wait on, in its old place."""
        return self._change("release")

    def update(self, *overrides: str) -> Record:
        """Change keys of a waiting job, each given as `KEY=VALUE`. It keeps its id and its place."""
        return self._change("update", overrides)

    def suspend(self) -> Record:
        """Move a running job's GPU memory to RAM, and pause it. If this raises, the job runs on."""
        return self._change("suspend")

    def resume(self) -> Record:
        """Let a suspended job go on. Return once it runs, or waits for its own GPUs."""
        return self._change("resume")

    def interrupt(self, number: signal.Signals) -> None:
        """Cancel without waiting: SIGINT gives exit 130, SIGTERM 143, and SIGQUIT allows no grace."""
        if number not in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
            raise ValueError("a job is interrupted by SIGINT, SIGTERM or SIGQUIT")
        force = number == signal.SIGQUIT
        grace = 0 if force else self._record.job.stop_grace
        self._should_stop_by = min(self._should_stop_by, time.time() + grace)
        reason = StopReason.INTERRUPTED if number == signal.SIGINT else StopReason.CANCELLED
        self._backend.cancel(self._record, self._settings, reason, force)

    def logs(self, follow: bool = False, tail: int | None = None) -> Iterator[tuple[Stream, bytes]]:
        """Yield the job's output and the launcher's messages, in order; with `follow`, until the job ends.

        With `tail`, it begins with the last so many lines that the job has printed.
        """
        return self._frames(self._reader(), math.inf if follow else None, tail)

    def _reader(self, position: int = 0) -> LogReader:
        return LogReader(RunFolder(self._settings.state_dir, self.id).log, position)

    def _frames(self, reader: LogReader, follow_for: float | None, tail: int | None) -> Iterator[tuple[Stream, bytes]]:
        yield from () if tail is None else reader.tail(tail)
        for _ in () if follow_for is None else self._until_over(follow_for):
            yield from reader.frames()
        yield from reader.frames()

    def _change(self, action: Action, overrides: tuple[str, ...] = ()) -> Record:
        return change_job(self.id, self._settings, action, overrides)

    def _until_over(self, timeout: float) -> Iterator[None]:
        """Yield whenever the log or the record may have changed."""
        give_up = time.monotonic() + timeout
        while self._watch.is_attached() or not self._is_over():
            yield
            if (now := time.monotonic()) >= give_up:
                raise TimeoutError(f"job {self.id} has not ended")
            if time.time() > self._should_stop_by + self._watch.gives_up_after:
                self._raise_if_active()
                return
            self._watch.wait(min(give_up - now, _LONGEST_WAIT_S))

    def _is_over(self) -> bool:
        """Tell whether the job has ended. While the back end is at work on it, the record is read only now and then."""
        if not self._watch.is_busy():
            return not self._look().active and not self._watch.is_busy()
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_EVERY_S
            with suppress_and_log("read the job's record", LaunchError):
                self._look()
        return False

    def _look(self) -> Record:
        """Reconcile the job, and tell the user what it waits for if that is unusual. Raise if nobody can follow it."""
        record, problem = reconcile(self.id, self._settings)
        if record.hold_reason:
            notices.warning("%s (%s) waits for %s", record.name, record.id, record.waiting_for)
        if record.phase is Phase.STOPPING and record.stop_requested_at:
            self._should_stop_by = min(self._should_stop_by, record.stop_requested_at + record.job.stop_grace)
            if time.time() > self._should_stop_by + NOTICE_AFTER_S:
                notices.warning("waiting for the engine to stop %s (%s), whose grace is up", record.name, record.id)
        self._failing_since = min(self._failing_since, time.monotonic()) if problem else math.inf
        if problem and record.active:
            has_waited = time.monotonic() > self._failing_since + self._watch.gives_up_after
            if has_waited or not (isinstance(problem, TransientError) or self._watch.gives_up_after == math.inf):
                message = f"{self.name} ({self.id}) has no supervisor, and none can take over: {problem.message}"
                raise LaunchError(problem.exit_code, problem.kind, message, problem.hint)
            notices.warning("waiting to try again: %s", problem.message)
        return record

    def _raise_if_active(self) -> None:
        if History(self._settings.state_dir).get(self.id, with_runs=False).active:
            message = f"{self.name} ({self.id}) has not stopped; the engine may be frozen"
            hint = "The request stands, and the job stops once the engine answers. `launch doctor` checks the engine."
            raise LaunchError(Exit.UNAVAILABLE, "not_cancelled", message, hint)


def active_here(lock_timeout: float = LOCK_TIMEOUT_S) -> list[Handle]:
    """Return handles on the caller's jobs that wait or run on this machine, oldest first."""
    settings = settings_to_follow_jobs()
    return [Handle(job, settings) for job in History(settings.state_dir, lock_timeout).unfinished() if job.active]


def find_within(name_or_id: str, lock_timeout: float = LOCK_TIMEOUT_S) -> Handle:
    """Find a job on this machine, and wait only so many seconds for a history that is locked."""
    settings = settings_to_follow_jobs()
    return Handle(History(settings.state_dir, lock_timeout).find(name_or_id), settings)
