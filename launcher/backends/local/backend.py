"""The local back end as commands see it."""

import signal
import socket
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from launcher.backends.interface import Watch
from launcher.backends.local import request_files
from launcher.backends.local.link import Takeover, Task
from launcher.backends.local.lock import is_supervised
from launcher.backends.local.supervisors import Takeovers, signal_supervisor, start_supervisor
from launcher.errors import Exit, LaunchError, folder_error, logger, suppress_and_log
from launcher.job import Job
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record, StopReason
from launcher.runs.requests import Request
from launcher.runs.store import History
from launcher.runs.submission import Preview, Submission
from launcher.scheduling.queue_dir import QueueDir
from launcher.scheduling.shared_folder import EngineAccess
from launcher.settings import Settings
from launcher.timing import notice_if_slow

if TYPE_CHECKING:
    from launcher.runtime.docker.process import Process

_GIVE_UP_AFTER_S = 60.0
_IMPORT_TIMEOUT_S = 0.2
_CHANGE_NOTICE_AFTER_S, _CHANGE_TIMEOUT_S = 3.0, 300.0


class LocalBackend:
    """Runs jobs on this host's engine, each under a supervisor of its own. It implements `Backend`."""

    def __init__(self) -> None:
        self._takeovers = Takeovers()

    def with_time_limit(self, job: Job, settings: Settings) -> Job:
        """Apply the site's `max_timeout`."""
        from launcher.placement.pool import with_time_limit  # Following a job needs no tables of releases.

        return with_time_limit(job, settings)

    def prepare(self, submission: Submission) -> Preview:
        """Return the request as a `docker run` line. It makes the empty folders that the line mounts."""
        from launcher.backends.local.dry_run import dry_run  # It loads the engine's client and pynvml.

        return dry_run(submission)

    def submit(self, submission: Submission, secrets: Mapping[str, str]) -> Watch:
        """Start a supervisor for the job, and return once it has accepted."""
        link = start_supervisor(Task(submission, secrets=dict(secrets)))
        can_relink = submission.tied and submission.terminal is None
        relink = partial(_tie_again, submission.id, submission.settings) if can_relink else None
        return Watch(link, relink, partial(is_supervised, submission.folder), _GIVE_UP_AFTER_S)

    def watch(self, record: Record, settings: Settings) -> Watch:
        """Return a watch that polls. A sweep's run may end long before its supervisor does."""
        folder = RunFolder(settings.state_dir, record.id)
        return Watch(is_busy=lambda: not record.sweep and is_supervised(folder), gives_up_after=_GIVE_UP_AFTER_S)

    def reconcile(self, record: Record, settings: Settings, release_held: bool = False) -> None:
        """Give the job a new supervisor if it needs one. A finished job's record may still have to be imported."""
        root = History(settings.state_dir).get(record.sweep, with_runs=False) if record.sweep else record
        if root.supervisor_pid is None:
            with suppress_and_log("move a record into the history", LaunchError, OSError):
                History(settings.state_dir, _IMPORT_TIMEOUT_S).import_unsaved(root.id)
        else:
            self._takeovers.ensure_supervisor(root, settings, release_held)

    def cancel(self, record: Record, settings: Settings, reason: StopReason, force: bool = False) -> None:
        """Leave a request that outlives any supervisor, and send the present one a signal."""
        if not record.active:
            return
        try:
            request_files.write(
                RunFolder(settings.state_dir, record.root), Request.to_cancel(record.id, reason, 0, force)
            )
        except OSError as error:
            logger.warning("cannot leave a request to cancel %s in its folder: %s", record.id, error)
            QueueDir(settings.host_dir, EngineAccess(None)).request_cancel(record.id)
        number = signal.SIGQUIT if force else signal.SIGINT if reason is StopReason.INTERRUPTED else signal.SIGTERM
        _signal_or_take_over(record, settings, signal.SIGUSR1 if record.sweep else number)

    def change(self, record: Record, settings: Settings, change: Request) -> None:
        """Leave a request for the job's supervisor, or for its successor, and wait for the answer."""
        folder, history = RunFolder(settings.state_dir, record.root), History(settings.state_dir)
        try:
            name = request_files.write(folder, change)
        except OSError as error:
            raise folder_error(error) from None
        give_up, signal_at = time.monotonic() + _CHANGE_TIMEOUT_S, 0.0
        with notice_if_slow(f"the supervisor of {record.id} to {change.action} it", _CHANGE_NOTICE_AFTER_S):
            while not request_files.take_answer(folder, name):
                if time.monotonic() >= signal_at:
                    signal_at = time.monotonic() + 1
                    root = history.get(record.root, with_runs=False)
                    if root.supervisor_pid is None:
                        request_files.withdraw(folder, name)
                        raise LaunchError(Exit.USAGE, "ended", f"{record.name} ({record.id}) has ended meanwhile")
                    self.reconcile(root, settings)
                    signal_supervisor(root.supervisor_pid, folder, signal.SIGUSR1)
                if time.monotonic() > give_up:
                    message = f"the supervisor of {record.id} has not answered"
                    raise LaunchError(
                        Exit.UNAVAILABLE, "no_answer", message, "The request stands. See `launch doctor`."
                    )
                time.sleep(0.02)

    def start_process(self, record: Record, command: Sequence[str], terminal: bool) -> "Process":
        """Start a command through the engine. It ends with the job at the latest."""
        from launcher.backends.local.machine import start_process  # It loads the engine's client.

        return start_process(record, command, terminal)


def _tie_again(job_id: str, settings: Settings) -> socket.socket | None:
    """Give a tied job whose supervisor has died a new one, tied to this process in turn."""
    if not History(settings.state_dir).get(job_id, with_runs=False).active:
        return None
    return start_supervisor(Task(takeover=Takeover(job_id, settings, tied=True)))


def _signal_or_take_over(record: Record, settings: Settings, number: signal.Signals) -> None:
    """Signal a job's supervisor. The history, which may be locked, is read only if the record's PID is out of date."""
    folder, history = RunFolder(settings.state_dir, record.root), History(settings.state_dir)
    if signal_supervisor(record.supervisor_pid, folder, number):
        return
    root = history.get(record.root, with_runs=False)
    if root.active and not is_supervised(folder, root.supervisor_pid):
        try:
            start_supervisor(Task(takeover=Takeover(root.id, settings))).close()
        except LaunchError as error:
            message = f"cannot stop {record.id} now: it has no supervisor, and {error.message}"
            raise LaunchError(error.exit_code, error.kind, message, f"The request stands. {error.hint}") from error
        root = history.get(record.root, with_runs=False)
    signal_supervisor(root.supervisor_pid, folder, number)
