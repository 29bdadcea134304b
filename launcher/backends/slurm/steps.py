"""Runs the batch process's commands, and stops them when the job is told to stop."""

import math
import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec import Struct

from launcher.backends.slurm import cluster, step_output
from launcher.backends.slurm.spool import BatchJob
from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.runs.log import Excerpt, Stream
from launcher.runs.record import Record
from launcher.runs.secrets import MaskedOutput

_TICK_S = 0.2
_RESEND_AFTER_S = 2.0
_LONGEST_MESSAGE_BYTES = 4096


class StepResult(Struct, frozen=True):
    """How a command ended, with the start and the end of its output."""

    code: int
    output: str
    timed_out: bool = False


class StoppedError(Exception):
    """The job was told to stop, by `launch cancel` or by Slurm."""


class StepRunner:
    """Runs commands on an allocation, one at a time."""

    def __init__(self, batch_job: BatchJob, record: Record) -> None:
        number, array = os.environ["SLURM_JOB_ID"], os.environ.get("SLURM_ARRAY_JOB_ID")
        self.slurm_id = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else number
        self.run_id = record.id
        self._address = cluster.address(self.slurm_id, number)
        self._batch_job = batch_job
        self._signalled = bool(batch_job.spool.stop_requests(record.id))
        self._grace = record.job.stop_grace
        self._defers_signals = False

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """Have a signal raise `StoppedError` anywhere in the block: a wait for a lock ends no other way."""
        try:
            for number in (signal.SIGTERM, signal.SIGQUIT):
                signal.signal(number, self._on_signal)
            if self._signalled:
                raise StoppedError
            yield
        finally:
            self._defers_signals = True

    def _on_signal(self, number: int, _: object) -> None:
        first, self._signalled = not self._signalled, True
        if number == signal.SIGQUIT:
            self._grace = 0
        if first and not self._defers_signals:
            raise StoppedError

    def run(
        self,
        command: Sequence[str],
        sink: Callable[[Stream, bytes], None] = lambda stream, data: None,
        env: Mapping[str, str] | None = None,
        deadline: float = math.inf,
        on_tick: Callable[[], None] = lambda: None,
        secrets: Collection[bytes] = (),
    ) -> StepResult:
        """Run a command to its end. Raise `StoppedError`, once it is gone, if the job was told to stop.

        `on_tick` is called several times a second meanwhile. The `secrets` are masked in the output.
        """
        excerpt = Excerpt()

        def take(stream: Stream, data: bytes) -> None:
            sink(stream, data)
            excerpt.add(stream, data)

        output, self._defers_signals = MaskedOutput(take, secrets), True
        try:
            code, timed_out = self._follow(_start(command, env), output.write, deadline, on_tick)
            output.flush()
        finally:
            self._defers_signals = False
        if self._signalled or self._slurm_ends_the_job():
            raise StoppedError
        return StepResult(code, str(excerpt), timed_out)

    def _follow(
        self,
        process: subprocess.Popen[bytes],
        sink: Callable[[Stream, bytes], None],
        deadline: float,
        on_tick: Callable[[], None],
    ) -> tuple[int, bool]:
        """Return the command's exit code, and whether it was told to stop."""
        told_at, sent_at, first_failure = math.inf, -math.inf, None
        stderr = b""
        with process, selectors.DefaultSelector() as selector:
            for pipe, stream in ((process.stdout, Stream.STDOUT), (process.stderr, Stream.STDERR)):
                assert pipe
                selector.register(pipe, selectors.EVENT_READ, stream)
            while selector.get_map():
                for key, _ in selector.select(_TICK_S):
                    if not (data := os.read(key.fd, 65536)):
                        selector.unregister(key.fileobj)
                        continue
                    sink(key.data, data)
                    if key.data is Stream.STDERR and not first_failure:
                        # A read may end in the middle of srun's line.
                        stderr = stderr.rpartition(b"\n")[2][-_LONGEST_MESSAGE_BYTES:] + data
                        first_failure = step_output.first_failure(stderr.decode(errors="replace"))
                on_tick()
                now = time.monotonic()
                if told_at > now and (self._signalled or now >= deadline):
                    told_at = now
                    self._terminate(process)
                if now >= max(told_at + self._grace, sent_at + _RESEND_AFTER_S):
                    # On SIGTERM, srun kills its tasks and waits for them; the second one ends srun.
                    os.killpg(process.pid, signal.SIGTERM if sent_at < 0 or _is_step(process) else signal.SIGKILL)
                    sent_at = now
        code = process.returncode if process.returncode >= 0 else 128 - process.returncode
        # srun's own code is the highest of its tasks, and so that of a task which it stopped.
        return first_failure if code and first_failure else code, told_at < math.inf

    def _terminate(self, process: subprocess.Popen[bytes]) -> None:
        if not _is_step(process):
            os.killpg(process.pid, signal.SIGTERM)
            return
        # task.py explains SIGWINCH, which scancel knows only by number.
        number = signal.SIGWINCH if self._batch_job.runtime == "apptainer" else signal.SIGTERM

        def send() -> None:
            with suppress_and_log("signal the step", LaunchError):
                cluster.scancel(f"--signal={number.value}", self._address)

        # A controller that does not answer must hold up neither the output nor the kill.
        threading.Thread(target=send, daemon=True).start()

    def _slurm_ends_the_job(self) -> bool:
        """Tell whether Slurm is ending the job. Its signal may reach the tasks first, and they may exit with 0."""
        entry = self.entry()
        return entry is not None and (entry.ended or entry.state == "COMPLETING")

    def entry(self) -> cluster.QueueEntry | None:
        """Return the job as the controller has it, if that answers."""
        with suppress_and_log("ask Slurm about the job", LaunchError):
            return cluster.job(self.slurm_id)
        return None


def _start(command: Sequence[str], env: Mapping[str, str] | None) -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
        )
    except OSError as error:
        message = f"cannot run {command[0]} on {os.environ['SLURMD_NODENAME']}: {error.strerror}"
        hint = "Load its module before you call `launch`, or choose another slurm.runtime."
        raise LaunchError(Exit.UNAVAILABLE, "cluster", message, hint) from None


def _is_step(process: subprocess.Popen[bytes]) -> bool:
    return isinstance(process.args, list) and process.args[0] == "srun"
