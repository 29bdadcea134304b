"""Suspends and resumes one container. Each step blocks, and can be repeated from wherever another was cut short.

suspend   save the CUDA state, pause, see that the cards are free, publish that
resume    unpause, which reserves the cards again; see that there is real room; restore
"""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from launcher.errors import Exit, LaunchError, TransientError, logger
from launcher.placement import Placement
from launcher.placement.capacity import Occupancy
from launcher.runs.record import CudaProcess, Record, Suspension
from launcher.runtime.docker import Runtime
from launcher.runtime.errors import ContainerGoneError
from launcher.scheduling.allocator import Allocation, Allocator
from launcher.scheduling.decision import Decision
from launcher.scheduling.postings import SuspensionNotice
from launcher.scheduling.tickets import Ticket
from launcher.suspension import checks
from launcher.suspension.checks import RefusedError

RESTORE_MARGIN_MIB = 256

_FOR_NEIGHBOURS_S = 1.0
"""Time for the other jobs on a card to get their lower limits."""


_PROGRAM = Path(__file__).with_name("program.py").read_text()
_ISOLATED = ("-I", "-S", "-c", _PROGRAM)
_KILLED = 128
_LIMIT_S, _LIMIT_S_PER_GIB = 60, 10
"""Generous, since giving up destroys the job: on an H100, a GiB took 0.5 s to save and 0.2 s to restore."""


class BrokenError(LaunchError):
    """The driver has left the job's process in a state from which it cannot go on."""

    def __init__(self, why: str) -> None:
        super().__init__(Exit.UNAVAILABLE, "checkpoint_failed", why)


class SuspensionSteps:
    """The steps for one attempt's container. After a TransientError, call the same step again."""

    def __init__(self, allocator: Allocator, run_id: str, container_id: str, sleep: Callable[[float], None]) -> None:
        self._allocator = allocator
        self._run_id = run_id
        self._id = container_id
        self._container = allocator.runtime.container(container_id)
        self._sleep = sleep

    def check(self, run: Record) -> CudaProcess | None:
        """Return the process to save, if there is one. Raises RefusedError, and changes nothing."""
        if problem := self._allocator.queue_dir.problem:
            raise RefusedError(f"other launchers would not learn of it: {problem}")
        if self._container.is_paused():
            raise RefusedError("somebody has paused its container", "`docker unpause` it first.")
        return checks.process_to_save(run, self._allocator.snapshot(), self._container.ram_mib())

    def suspend(self, suspension: Suspension) -> None:
        """Bring the container to hold no GPU. After a RefusedError it runs on; after a BrokenError it cannot."""
        if suspension.process and not self._container.is_paused():
            _checkpoint(self._allocator.runtime, self._id, "save", suspension.process)
        try:
            self._container.set_paused(True)
            if checks.holds_gpu_memory(self._id, self._allocator.snapshot().host):
                raise RefusedError("another of its processes has begun to use CUDA")
            if not self._allocator.queue_dir.suspended.post(
                self._run_id, SuspensionNotice(self._id, suspension.since, suspension.reason)
            ):
                raise RefusedError("the shared folder cannot be written, so other launchers would not learn of it")
        except (TransientError, ContainerGoneError):
            raise
        except LaunchError as error:
            if suspension.is_complete:  # Its cards may be another job's by now.
                raise TransientError(*error.args) from error
            self._allocator.queue_dir.suspended.withdraw(self._run_id)
            self._container.set_paused(False)
            self._restore(suspension)
            raise RefusedError(error.message, error.hint) from error

    def resume(self, suspension: Suspension, ticket: Ticket) -> Decision | None:
        """Reserve the run's own cards and let it go on. If it must wait, it stays suspended, and this returns why."""
        self.suspend(suspension)
        result = self._allocator.reserve(ticket, self._unpause, undo=lambda _: self._container.set_paused(True))
        if not isinstance(result, Allocation):
            return result[0]
        self._allocator.queue_dir.suspended.withdraw(self._run_id)
        if suspension.process and not self._has_room(suspension.process.mib, result):
            self.suspend(suspension)
            return Decision(ticket, reason="its GPU has less free memory than was promised")
        self._restore(suspension)
        return None

    def _unpause(self, placement: Placement, occupancy: Occupancy) -> str:
        self._container.set_paused(False)
        return self._id

    def _has_room(self, mib: int, allocation: Allocation) -> bool:
        """Look at the cards' real free memory, since a restore that lacks it destroys the job."""
        uuids = allocation.placement.gpus
        if any(gpu.processes for gpu in allocation.host.cards(uuids)):
            self._sleep(_FOR_NEIGHBOURS_S)
        cards = self._allocator.snapshot().host.cards(uuids)
        spare = [(gpu.free_mib or 0) - mib - RESTORE_MARGIN_MIB * bool(gpu.processes) for gpu in cards if not gpu.fault]
        logger.debug("%s needs %d MiB to be restored, which leaves %s", self._run_id, mib, spare)
        return len(spare) == len(uuids) and min(spare) >= 0

    def _restore(self, suspension: Suspension) -> None:
        try:
            if suspension.process:
                _checkpoint(self._allocator.runtime, self._id, "restore", suspension.process)
        except RefusedError as error:
            raise BrokenError(error.message) from error


def _checkpoint(runtime: Runtime, container: str, action: Literal["save", "restore"], process: CudaProcess) -> None:
    """Run `program` for a job's CUDA process: in its container, or on the host where the image cannot.

    The process may be in any state before, and after a TransientError.
    """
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
