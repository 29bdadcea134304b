"""Starts supervisors, sends them signals, and gives new ones to the caller's jobs that need one.

SIGINT and SIGTERM cancel a supervisor's job, and SIGQUIT does so without grace. SIGUSR1 has it read the requests to
cancel or change it. SIGUSR2 has it exit and leave the job to a successor.
"""

import os
import signal
import socket
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from launcher.backends.local import spawn
from launcher.backends.local.link import Takeover, Task, send_task
from launcher.backends.local.lock import is_supervised, is_supervisor
from launcher.errors import Exit, LaunchError, TransientError, logger, suppress_and_log
from launcher.host.files import try_lock
from launcher.runs.paths import RunFolder, host_state
from launcher.runs.record import HoldReason, Record
from launcher.runs.store import History
from launcher.settings import Settings
from launcher.timing import notice_if_slow

_SIGNAL_TIMEOUT_S = 10.0
"""How long a supervisor gets to act on a signal."""

MAX_CRASHES = 3
"""After so many, a job gets another supervisor only from `launch recover` or `launch cancel`."""

_RETRY_AFTER_S = 5.0
_LOCK_TIMEOUT_S = 40.0


def start_supervisor(task: Task) -> socket.socket:
    """Return the link to a new supervisor once it has accepted its task, or raise its refusal."""
    try:
        child = spawn.start(task.submission.terminal if task.submission else None)
    except OSError as error:
        message = f"cannot start a supervisor: {error.strerror}"
        raise TransientError(Exit.UNAVAILABLE, "system", message, "See `ulimit -a` and the free memory.") from error
    try:
        send_task(child.link, task)
    except BaseException as error:
        if task.submission:  # The caller gets no handle, so no new job may be left. One that is taken over goes on.
            child.process.send_signal(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
        child.link.close()
        raise
    finally:
        child.reap_when_it_ends()
    return child.link


def signal_supervisor(pid: int | None, folder: RunFolder, number: signal.Signals) -> bool:
    """Send a signal to the PID from a record, if that is still the job's supervisor, and tell whether it was."""
    with suppress_and_log(f"signal the supervisor of {folder.id}", OSError):
        if pid and is_supervisor(pid, folder):
            os.kill(pid, number)
            os.kill(pid, signal.SIGCONT)
            return True
    return False


class Takeovers:
    """Starts successors, and remembers failures for a while, so that a follower does not start one at every look."""

    def __init__(self) -> None:
        self._failures: dict[str, tuple[float, LaunchError]] = {}

    def ensure_supervisor(self, root: Record, settings: Settings, release_held: bool) -> None:
        """Give the job a new supervisor if it needs one, or raise why none can take over.

        The caller's other jobs then get theirs too, in the order of the queue, so that none loses its place.
        """
        if _needs_supervisor(root, settings, release_held):
            if not self._recent_failure(root.id):
                self._recover_all(root, settings, release_held)
            if failure := self._recent_failure(root.id):
                raise failure

    def _recent_failure(self, job_id: str) -> LaunchError | None:
        until, failure = self._failures.get(job_id, (0.0, None))
        return failure if time.monotonic() < until else None

    def _recover_all(self, asked_for: Record, settings: Settings, release_held: bool) -> None:
        with notice_if_slow("new supervisors to take over the jobs that have none"), _recovery_lock(settings):
            history = History(settings.state_dir)
            jobs = {job.id: job for job in (asked_for, *history.unfinished()) if job.backend == "docker"}
            in_order = in_queue_order(jobs.values())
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


def in_queue_order(jobs: Iterable[Record]) -> list[Record]:
    """Return the jobs in the order in which they must get successors, so that none loses its place."""
    return sorted(jobs, key=lambda job: (-job.job.priority, job.submitted_at))


def needs_successor(root: Record, has_supervisor: bool, variables: Container[str], release_held: bool) -> bool:
    """Tell whether a job has no supervisor, or has one that holds runs which one with these variables could start."""
    if root.supervisor_pid is None:
        return False
    if not has_supervisor:
        return True
    if _hold_reason(root) is HoldReason.SECRETS_UNSET:
        return all(name in variables for name in root.job.secrets)
    return release_held and _hold_reason(root) in (HoldReason.UNATTENDED, HoldReason.ENV_FILE_CHANGED)


def _needs_supervisor(root: Record, settings: Settings, release_held: bool) -> bool:
    pid = root.supervisor_pid
    has_supervisor = pid is not None and is_supervised(RunFolder(settings.state_dir, root.id), pid)
    return needs_successor(root, has_supervisor, os.environ, release_held)


def _hold_reason(root: Record) -> HoldReason | None:
    return root.recovery.hold_reason if root.recovery and root.active else None


def _recover(root: Record, settings: Settings, release_held: bool) -> None:
    folder = RunFolder(settings.state_dir, root.id)
    if not release_held and folder.crashes.exists() and len(folder.crashes.read_bytes().splitlines()) >= MAX_CRASHES:
        hint = f"Please report this with {folder.debug_log}. `launch recover` tries again."
        raise LaunchError(Exit.INTERNAL, "internal", f"{MAX_CRASHES} supervisors of {root.id} have crashed", hint)
    if _hold_reason(root) and signal_supervisor(root.supervisor_pid, folder, signal.SIGUSR2):
        give_up = time.monotonic() + _SIGNAL_TIMEOUT_S
        while is_supervised(folder) and time.monotonic() < give_up:
            time.sleep(0.02)
    logger.info("starting a new supervisor for %s", root.id)
    start_supervisor(Task(takeover=Takeover(root.id, settings, release_held))).close()


@contextmanager
def _recovery_lock(settings: Settings) -> Iterator[None]:
    """Keep a user's commands from recovering side by side, which would mix up the order. A frozen one is passed by."""
    with ExitStack() as stack:
        with suppress_and_log("lock out other commands that recover", OSError):
            lock = stack.enter_context((host_state(settings.state_dir) / "recovery.lock").open("ab"))
            if not try_lock(lock.fileno(), timeout=_LOCK_TIMEOUT_S):
                logger.warning("another command keeps the recovery lock; going on without it")
        yield
