"""Runs `program` for a job's CUDA process: in its container, or on the host where the image cannot."""

import subprocess
import sys
from pathlib import Path
from typing import Literal

from launcher.errors import Exit, LaunchError, TransientError, logger
from launcher.runs.record import CudaProcess
from launcher.runtime.interface import Runtime

_PROGRAM = Path(__file__).with_name("program.py").read_text()
_ISOLATED = ("-I", "-S", "-c", _PROGRAM)
_KILLED = 128
_LIMIT_S, _LIMIT_S_PER_GIB = 60, 10
"""Generous, since giving up destroys the job: on an H100, a GiB took 0.5 s to save and 0.2 s to restore."""


class RefusedError(LaunchError):
    """The job cannot be suspended, and is unharmed."""

    def __init__(self, why: str, hint: str = "") -> None:
        super().__init__(Exit.UNAVAILABLE, "not_suspended", why, hint)


class BrokenError(LaunchError):
    """The driver has left the job's process in a state from which it cannot go on."""

    def __init__(self, why: str) -> None:
        super().__init__(Exit.UNAVAILABLE, "checkpoint_failed", why)


def call(runtime: Runtime, container: str, action: Literal["save", "restore"], process: CudaProcess) -> None:
    """Save or restore a process, from whatever state. After a TransientError, it may be in any."""
    for python in ("python3", "python", None):
        code, output = _run(runtime, container, python, action, process)
        logger.debug("%s of %s with %s: exit %d, %s", action, process, python or "the host's Python", code, output)
        word, _, why = output.rpartition("\n")[2].partition(" ")
        if word == "done":
            return
        if word in ("refused", "broken"):
            raise (RefusedError if word == "refused" else BrokenError)(why)
        if not 0 <= code < _KILLED or code == Exit.NO_RESULT:
            raise TransientError(Exit.UNAVAILABLE, "checkpoint_failed", f"the {action} was cut short")
    raise RefusedError(f"the driver's checkpoint calls cannot be reached: {why or output[-200:]}")


def _run(runtime: Runtime, container: str, python: str | None, action: str, process: CudaProcess) -> tuple[int, str]:
    arguments = (*_ISOLATED, str(_LIMIT_S + _LIMIT_S_PER_GIB * process.mib // 1024), action)
    if python is None:
        command = [sys.executable, *arguments, str(process.pid)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return done.returncode, done.stdout.decode(errors="replace").strip()
    output = bytearray()
    started = runtime.start_process(container, ("env", python, *arguments, str(process.inner_pid)), False)
    code = started.follow(lambda _, data: output.extend(data))
    return code, output.decode(errors="replace").strip()
