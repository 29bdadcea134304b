"""The owner's requests to a supervisor, and their answers, as files in the job's folder. They outlive a supervisor."""

import json
import os
import time

import msgspec

from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.runs.paths import RunFolder, write_private
from launcher.runs.record import StopReason
from launcher.runs.requests import Request

_CANCEL, _CHANGE, _ANSWER = "cancel.", "change.", "answer."
_FORCE = "force"


def write(folder: RunFolder, request: Request) -> str:
    """Leave a request, and return its name. A cancel is all in its name, so that it fits on a full disk."""
    if stop := request.stop:
        name = f"{_CANCEL}{request.run_id}.{stop.reason}" + (f".{_FORCE}" if stop.force else "")
        os.close(os.open(folder.path / name, os.O_CREAT | os.O_WRONLY, 0o600))  # The first keeps its time.
    else:
        name = f"{_CHANGE}{time.time_ns():020}-{os.getpid()}"
        write_private(folder.path / name, json.dumps(msgspec.to_builtins(request)))
    return name


def read(folder: RunFolder) -> dict[str, Request]:
    """Return the requests that have no answer, by name and oldest first. One that we do not understand is refused."""
    found = {}
    with suppress_and_log("read the job's requests", OSError):
        for file in folder.path.glob(f"{_CANCEL}*"):
            _, run_id, *words = file.name.split(".")
            reason = StopReason.INTERRUPTED if StopReason.INTERRUPTED in words else StopReason.CANCELLED
            found[file.name] = Request.to_cancel(run_id, reason, file.stat().st_mtime, force=_FORCE in words)
        for file in sorted(folder.path.glob(f"{_CHANGE}*")):
            try:
                with suppress_and_log("read a request that has just been answered", FileNotFoundError):
                    found[file.name] = msgspec.convert(json.loads(file.read_bytes()), Request)
            except (ValueError, msgspec.ValidationError) as error:
                message = f"the job's supervisor does not understand the request: {error}"
                answer(folder, file.name, LaunchError(Exit.UNAVAILABLE, "older_version", message))
    return found


def answer(folder: RunFolder, name: str, error: LaunchError | None) -> None:
    """Say how a request has ended, and remove it."""
    with suppress_and_log("answer a request", OSError):
        write_private(folder.path / name.replace(_CHANGE, _ANSWER), json.dumps(error and error.args))
    withdraw(folder, name)


def withdraw(folder: RunFolder, name: str) -> None:
    """Remove a request."""
    (folder.path / name).unlink(missing_ok=True)


def take_answer(folder: RunFolder, name: str) -> bool:
    """Tell whether a request has been carried out. Raise its refusal, if it was refused."""
    file = folder.path / name.replace(_CHANGE, _ANSWER)
    if not file.exists():
        return False
    error = json.loads(file.read_bytes())
    file.unlink()
    if error:
        raise LaunchError(*error)
    return True
