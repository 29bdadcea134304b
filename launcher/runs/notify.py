"""The user's hook for the end of a job."""

import json
import os
import signal
import subprocess
from contextlib import suppress

from launcher.runs.record import Record

PATIENCE = 30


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
            hook.communicate(json.dumps(record.to_json()).encode() + b"\n", timeout=PATIENCE)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(hook.pid, signal.SIGKILL)
            return f"notify was stopped after {PATIENCE}s"
    return f"notify failed with exit {hook.returncode}" if hook.returncode else None
