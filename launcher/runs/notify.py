"""Runs the user's `notify` command when a job has ended."""

import json
import os
import signal
import subprocess

from launcher.errors import suppress_and_log
from launcher.runs.record import Record

TIMEOUT_S = 30


def notify(record: Record) -> str | None:
    """Run the job's `notify` command with the record on stdin. Returns what went wrong, if anything."""
    command = record.job.notify
    if command is None:
        return None
    folder = os.path.dirname(record.job.file)  # After a week's run it may be gone.
    try:
        # Its output is dropped: a failing curl prints its address, which is often the secret.
        hook = subprocess.Popen(
            command,
            shell=isinstance(command, str),
            cwd=folder if os.path.isdir(folder) else "/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        return f"notify cannot start: {error.filename}: {error.strerror}"
    with hook:
        try:
            hook.communicate(json.dumps(record.to_json()).encode() + b"\n", timeout=TIMEOUT_S)
        except subprocess.TimeoutExpired:
            with suppress_and_log("stop the notify command", ProcessLookupError):
                os.killpg(hook.pid, signal.SIGKILL)
            return f"notify was stopped after {TIMEOUT_S}s"
    return f"notify failed with exit {hook.returncode}" if hook.returncode else None
