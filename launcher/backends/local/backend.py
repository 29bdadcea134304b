"""The local back end as commands see it: it starts supervisors and sends them signals.

SIGINT and SIGTERM cancel a supervisor's job, and SIGQUIT does so without grace. SIGUSR1 has it read the requests to
cancel. SIGUSR2 has it exit and leave the job to a successor.
"""

import os
import signal
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from launcher.backends.interface import Watch
from launcher.backends.local import cancel_files, spawn
from launcher.backends.local.link import Takeover, Task, send_task
from launcher.backends.local.lock import is_supervised, is_supervisor
from launcher.backends.watch import LinkWatch
from launcher.errors import Exit, LaunchError, TransientError, logger, suppress_and_log
from launcher.host.locks import try_lock
from launcher.runs.paths import RunFolder, host_state
from launcher.runs.record import HoldReason, Record, StopReason
from launcher.runs.store import History
from launcher.runs.submission import Preview, Submission
from launcher.scheduling.access import EngineAccess
from launcher.scheduling.queue_dir import QueueDir
from launcher.settings import Settings
from launcher.timing import notice_if_slow

MAX_CRASHES = 3
"""After so many, a job gets another supervisor only from `launch recover` or `launch cancel`."""

_GIVE_UP_AFTER_S = 60.0
_RETRY_AFTER_S = 5.0
_SIGNAL_TIMEOUT_S = 10.0
_RECOVERY_LOCK_TIMEOUT_S = 40.0
_IMPORT_TIMEOUT_S = 0.2


class LocalBackend:
    """Implements `Backend` for this host's engine."""

    def __init__(self) -> None:
        self._failures: dict[str, tuple[float, LaunchError]] = {}
        """By job: until when no takeover is tried again, so that a follower does not start a process at every look."""

    def prepare(self, submission: Submission) -> Preview:
        """Return the request as a `docker run` line. It makes the empty folders that the line mounts."""
        from launcher.backends.local.dry_run import dry_run  # It loads the Docker SDK and NVML.

        return dry_run(submission)

    def submit(self, submission: Submission, secrets: Mapping[str, str]) -> Watch:
        """Start a supervisor for the job, and return once it has accepted."""
        link = _start_supervisor(Task(submission, secrets=dict(secrets)))
        can_relink = submission.tied and submission.terminal is None
        relink = partial(_tie_again, submission.id, submission.settings) if can_relink else None
        return LinkWatch(link, relink, partial(is_supervised, submission.folder), _GIVE_UP_AFTER_S)

    def watch(self, record: Record, settings: Settings) -> Watch:
        """Return a watch that polls. A sweep's run may end long before its supervisor does."""
        folder = RunFolder(settings.state_dir, record.id)
        return LinkWatch(is_busy=lambda: not record.sweep and is_supervised(folder), gives_up_after=_GIVE_UP_AFTER_S)

    def reconcile(self, record: Record, settings: Settings, release_held: bool = False) -> None:
        """Give the job a new supervisor if it needs one.

        The caller's other jobs then get theirs too, in the order of the queue, so that none loses its place.
        """
        history = History(settings.state_dir)
        root = history.get(record.sweep, with_runs=False) if record.sweep else record
        if root.supervisor_pid is None:
            with suppress_and_log("move a record into the history", LaunchError, OSError):
                History(settings.state_dir, _IMPORT_TIMEOUT_S).import_unsaved(root.id)
        elif _needs_supervisor(root, settings, release_held):
            if not self._recent_failure(root.id):
                self._recover_all(root, settings, release_held)
            if failure := self._recent_failure(root.id):
                raise failure

    def cancel(self, record: Record, settings: Settings, reason: StopReason, force: bool = False) -> None:
        """Leave a request that outlives any supervisor, and send the present one a signal."""
        if not record.active:
            return
        folder = RunFolder(settings.state_dir, record.root)
        cancel_files.write(folder, record.id, reason)
        if record.sweep and record.engine is None:
            _cancel_through_queue_dir(record, settings)
        elif record.sweep:
            _signal_or_take_over(record, settings, signal.SIGUSR1)
        else:
            number = signal.SIGINT if reason is StopReason.INTERRUPTED else signal.SIGTERM
            _signal_or_take_over(record, settings, signal.SIGQUIT if force else number)

    def _recent_failure(self, job_id: str) -> LaunchError | None:
        until, failure = self._failures.get(job_id, (0.0, None))
        return failure if time.monotonic() < until else None

    def _recover_all(self, asked_for: Record, settings: Settings, release_held: bool) -> None:
        with notice_if_slow("new supervisors to take over the jobs that have none"), _recovery_lock(settings):
            history = History(settings.state_dir)
            jobs = {job.id: job for job in (asked_for, *history.unfinished()) if job.backend == "docker"}
            in_order = sorted(jobs.values(), key=lambda job: (-job.job.priority, job.submitted_at))
            for at, job in enumerate(in_order):
                if self._recent_failure(job.id) or not _needs_supervisor(job, settings, release_held):
                    continue
                try:
                    _recover(job, settings, release_held)
                except LaunchError as error:
                    logger.warning("no supervisor could take over %s: %s", job.id, error)
                    # An engine that does not answer would keep each of the others waiting just as long.
                    for failed in in_order[at:] if error.kind == "engine_down" else [job]:
                        self._failures[failed.id] = time.monotonic() + _RETRY_AFTER_S, error


def _needs_supervisor(root: Record, settings: Settings, release_held: bool) -> bool:
    """Tell whether a job has no supervisor, or has one that holds runs which ours could start."""
    if root.supervisor_pid is None:
        return False
    if not is_supervised(RunFolder(settings.state_dir, root.id), root.supervisor_pid):
        return True
    if root.hold_reason is HoldReason.SECRETS_UNSET:
        return all(name in os.environ for name in root.job.secrets)
    return release_held and root.hold_reason is HoldReason.UNATTENDED


def _recover(root: Record, settings: Settings, release_held: bool) -> None:
    folder = RunFolder(settings.state_dir, root.id)
    if not release_held and folder.crashes.exists() and len(folder.crashes.read_bytes().splitlines()) >= MAX_CRASHES:
        hint = f"Please report this with {folder.debug_log}. `launch recover` tries again."
        raise LaunchError(Exit.INTERNAL, "internal", f"{MAX_CRASHES} supervisors of {root.id} have crashed", hint)
    if root.hold_reason and _signal(root.supervisor_pid, folder, signal.SIGUSR2):
        give_up = time.monotonic() + _SIGNAL_TIMEOUT_S
        while is_supervised(folder) and time.monotonic() < give_up:
            time.sleep(0.02)
    logger.info("starting a new supervisor for %s", root.id)
    _start_supervisor(Task(takeover=Takeover(root.id, settings, release_held))).close()


@contextmanager
def _recovery_lock(settings: Settings) -> Iterator[None]:
    """Keep a user's commands from recovering side by side, which would mix up the order. A frozen one is passed by."""
    with ExitStack() as stack:
        with suppress_and_log("lock out other commands that recover", OSError):
            lock = stack.enter_context((host_state(settings.state_dir) / "recovery.lock").open("ab"))
            try_lock(lock.fileno(), timeout=_RECOVERY_LOCK_TIMEOUT_S)
        yield


def _tie_again(job_id: str, settings: Settings) -> socket.socket | None:
    """Give a tied job whose supervisor has died a new one, tied to this process in turn."""
    if not History(settings.state_dir).get(job_id, with_runs=False).active:
        return None
    return _start_supervisor(Task(takeover=Takeover(job_id, settings, tied=True)))


def _signal_or_take_over(record: Record, settings: Settings, number: signal.Signals) -> None:
    """Signal a job's supervisor. The history, which may be locked, is read only if the record's PID is out of date."""
    folder, history = RunFolder(settings.state_dir, record.root), History(settings.state_dir)
    if _signal(record.supervisor_pid, folder, number):
        return
    root = history.get(record.root, with_runs=False)
    if root.active and not is_supervised(folder, root.supervisor_pid):
        try:
            _start_supervisor(Task(takeover=Takeover(root.id, settings))).close()
        except LaunchError as error:
            message = f"cannot stop {record.id} now: it has no supervisor, and {error.message}"
            raise LaunchError(error.exit_code, error.kind, message, f"The request stands. {error.hint}") from error
        root = history.get(record.root, with_runs=False)
    _signal(root.supervisor_pid, folder, number)


def _signal(pid: int | None, folder: RunFolder, number: signal.Signals) -> bool:
    with suppress_and_log(f"signal the supervisor of {folder.id}", OSError):
        if pid and is_supervisor(pid, folder):
            os.kill(pid, number)
            os.kill(pid, signal.SIGCONT)
            return True
    return False


def _cancel_through_queue_dir(run: Record, settings: Settings) -> None:
    """Cancel one run of a sweep of version 0.1, whose supervisor looks for that only in the shared folder."""
    queue_dir, history = QueueDir(settings.host_dir, EngineAccess(None)), History(settings.state_dir)
    give_up = time.monotonic() + _SIGNAL_TIMEOUT_S
    queue_dir.request_cancel(run.id)
    try:
        while (run := history.get(run.id)).active and not run.stopping:
            if time.monotonic() > give_up:
                message = f"cannot cancel {run.id} alone: its sweep is not in the queue"
                hint = f"Try again once it is, or cancel all of it: launch cancel {run.sweep}"
                raise LaunchError(Exit.BUSY, "not_cancelled", message, hint)
            _signal_or_take_over(run, settings, signal.SIGUSR1)
            time.sleep(0.1)
    finally:
        queue_dir.withdraw_cancel(run.id)


def _start_supervisor(task: Task) -> socket.socket:
    """Return the link to a new supervisor once it has accepted its task, or raise its refusal."""
    try:
        child = spawn.start(task.job.terminal if task.job else None)
    except OSError as error:
        message = f"cannot start a supervisor: {error.strerror}"
        raise TransientError(Exit.UNAVAILABLE, "system", message, "See `ulimit -a` and the free memory.") from error
    try:
        send_task(child.link, task)
    except BaseException as error:
        if task.job:  # The caller gets no handle, so no new job may be left. One that is taken over goes on.
            child.process.send_signal(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
        child.link.close()
        raise
    finally:
        child.reap_when_it_ends()
    return child.link
