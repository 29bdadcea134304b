"""One process for each job or sweep, which waits, starts, samples, logs and records it.

This module is how others reach a supervisor. It stays light, because every command imports it.

A supervisor gets its order on a socket, as a line of JSON, and answers with one line. After that it sends a byte
whenever its log grows, and each side learns from the socket's end that the other is gone. Signals do the rest:
SIGINT and SIGTERM cancel, SIGQUIT kills at once, and SIGUSR1 says to look at the board.
"""

import json
import os
import signal
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from launcher.errors import Exit, LaunchError
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record
from launcher.runs.store import History
from launcher.runs.submission import Preview, Submission
from launcher.settings import Settings
from launcher.supervisor import spawn

ANSWER = b"answer: "
"""Sets the answer apart from whatever Python or a library writes to stderr before it."""

_PATIENCE = 10.0
_failed_adoptions: dict[str, tuple[float, str]] = {}
"""When to try again and why it failed, so that a follower does not start a process at every look."""


@dataclass(frozen=True)
class Order:
    submission: Submission
    adopt: bool = False
    """Take over from a supervisor that has died."""


def submit(submission: Submission, secrets: Mapping[str, str]) -> socket.socket | None:
    return _spawn(Order(submission), secrets)


def preview(submission: Submission) -> Preview:
    from launcher.supervisor.dry_run import dry_run

    return dry_run(submission)


def current(run_id: str, settings: Settings, with_runs: bool = True) -> Record:
    """The record as it truly stands: if its supervisor has died, a new one takes over first."""
    history = History(settings.state_dir)
    record = history.get(run_id, with_runs)
    root = history.get(record.sweep, with_runs=False) if record.sweep else record
    if root.supervisor_pid is None or RunFolder(settings.state_dir, root.id).is_supervised():
        return record
    retry_at, cause = _failed_adoptions.get(root.id, (0.0, ""))
    if time.monotonic() >= retry_at:
        try:
            if history.get(root.id, with_runs=False).supervisor_pid is not None:
                _spawn(Order(Submission(root.id, root.job, settings), adopt=True)).close()
            return history.get(run_id, with_runs)
        except LaunchError as error:
            cause = error.message
            _failed_adoptions[root.id] = time.monotonic() + _PATIENCE, cause
    doubt = f"this record may be out of date: its supervisor is gone, and {cause}"
    return replace(record, warnings=(*record.warnings, doubt))


def relink(record: Record, settings: Settings) -> socket.socket | None:
    """For the viewer of a tied job whose supervisor has died: a new one, tied to it in turn."""
    with suppress(LaunchError):
        return _spawn(Order(Submission(record.id, record.job, settings, tied=True), adopt=True))
    return None


def cancel(record: Record, settings: Settings, number: signal.Signals) -> None:
    """SIGINT or SIGTERM, which the exit code will tell, or SIGQUIT to allow no grace."""
    if record.sweep is None:
        _signal(record.id, settings, number)
        return
    from launcher.scheduling.queue_dir import QueueDir

    board, give_up = QueueDir(settings.host_dir), time.monotonic() + _PATIENCE
    board.ask_to_cancel(record.id)
    try:
        while (run := current(record.id, settings)).active and not run.stopping:
            if time.monotonic() > give_up:
                message = f"cannot cancel {record.id} alone: its sweep is not in the queue"
                hint = f"Try again once it is, or cancel all of it: launch cancel {record.sweep}"
                raise LaunchError(Exit.BUSY, "not_cancelled", message, hint)
            _signal(record.sweep, settings, signal.SIGUSR1)
            time.sleep(0.1)
    finally:
        board.stop_asking(record.id)


def _signal(run_id: str, settings: Settings, number: signal.Signals) -> None:
    folder = RunFolder(settings.state_dir, run_id)
    record = current(run_id, settings, with_runs=False)
    # The lock shows that the PID is still the supervisor's.
    if record.supervisor_pid and folder.is_supervised():
        with suppress(ProcessLookupError):
            os.kill(record.supervisor_pid, number)
            os.kill(record.supervisor_pid, signal.SIGCONT)
    elif record.active and current(run_id, settings, with_runs=False).active:
        message = f"cannot stop {run_id}: its supervisor is gone, and no other could take over"
        raise LaunchError(Exit.UNAVAILABLE, "engine_down", message, "`launch doctor` checks the engine.")


def _spawn(order: Order, secrets: Mapping[str, str] = {}) -> socket.socket:
    """Returns the link to a new supervisor once it has accepted the job, or raises its refusal."""
    child = spawn.start(secrets, order.submission.terminal)
    try:
        if refusal := _ask(child.link, order):
            raise refusal
    except BaseException as error:
        child.abandon(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
        raise
    finally:
        child.reap_when_it_ends()
    return child.link


def _ask(link: socket.socket, order: Order) -> LaunchError | None:
    said: list[bytes] = []
    with suppress(OSError):
        link.sendall(json.dumps(msgspec.to_builtins(order)).encode() + b"\n")
    with suppress(OSError), link.makefile("rb", buffering=0) as file:
        for line in file:
            if line.startswith(ANSWER):
                refusal = json.loads(line.removeprefix(ANSWER))
                return LaunchError(*refusal) if refusal else None
            said.append(line)
    message = "the job's supervisor ended before it answered"
    hint = b"".join(said).decode(errors="replace").strip() or "It was killed; try again."
    return LaunchError(Exit.NO_RESULT, "lost", message, hint)
