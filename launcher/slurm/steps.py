"""The commands that the batch process runs, and how they are stopped."""

import math
import os
import re
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from launcher.errors import Exit, LaunchError
from launcher.runs.log import Excerpt, Stream
from launcher.slurm import cluster
from launcher.slurm.mailbox import Order

_TICK = 0.2
_RESEND_AFTER = 2.0
_FIRST_FAILURE = re.compile(r"(?m)^srun: error: \S+: tasks? [0-9,-]+: (?:Exited with exit code ([0-9]+)|(.+))$")


@dataclass(frozen=True)
class Ending:
    code: int
    output: str
    timed_out: bool = False


class Stopped(Exception):  # noqa: N818
    """The job was told to stop, by `launch cancel` or by Slurm."""


class Steps:
    def __init__(self, order: Order, run_id: str) -> None:
        number, array = os.environ["SLURM_JOB_ID"], os.environ.get("SLURM_ARRAY_JOB_ID")
        self.slurm_id = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else number
        self._address = cluster.address(self.slurm_id, number)
        self._order = order
        self._signalled = order.mailbox.stop_code(run_id) is not None
        self._grace = order.record.job.stop_grace
        self._busy = False

    def listen(self) -> None:
        """From here on, `Stopped` may be raised anywhere: a wait for a lock ends no other way."""
        for number in (signal.SIGTERM, signal.SIGQUIT):
            signal.signal(number, self._on_signal)
        if self._signalled:
            raise Stopped

    def ignore_signals(self) -> None:
        self._busy = True

    def _on_signal(self, number: int, _: object) -> None:
        first, self._signalled = not self._signalled, True
        if number == signal.SIGQUIT:
            self._grace = 0
        if first and not self._busy:
            raise Stopped

    def run(
        self,
        command: Sequence[str],
        sink: Callable[[Stream, bytes], None] = lambda stream, data: None,
        env: Mapping[str, str] | None = None,
        deadline: float = math.inf,
    ) -> Ending:
        """Raises `Stopped`, once the command is gone, if the job was told to stop."""
        self._busy = True
        try:
            ending = self._follow(_start(command, env), sink, deadline)
        finally:
            self._busy = False
        if self._signalled or self._slurm_ends_the_job():
            raise Stopped
        return ending

    def _follow(
        self, process: subprocess.Popen[bytes], sink: Callable[[Stream, bytes], None], deadline: float
    ) -> Ending:
        excerpt, told_at, sent_at, first_failure = Excerpt(), math.inf, -math.inf, None
        with process, selectors.DefaultSelector() as selector:
            for pipe, stream in ((process.stdout, Stream.STDOUT), (process.stderr, Stream.STDERR)):
                assert pipe
                selector.register(pipe, selectors.EVENT_READ, stream)
            while selector.get_map():
                for key, _ in selector.select(_TICK):
                    if not (data := os.read(key.fd, 65536)):
                        selector.unregister(key.fileobj)
                        continue
                    sink(key.data, data)
                    excerpt.add(data)
                    if key.data is Stream.STDERR and not first_failure:
                        first_failure = _FIRST_FAILURE.search(data.decode(errors="replace"))
                now = time.monotonic()
                if told_at > now and (self._signalled or now >= deadline):
                    told_at = now
                    self._terminate(process)
                if now >= max(told_at + self._grace, sent_at + _RESEND_AFTER):
                    # On SIGTERM, srun kills its tasks and waits for them; the second one ends srun.
                    os.killpg(process.pid, signal.SIGTERM if sent_at < 0 or _is_step(process) else signal.SIGKILL)
                    sent_at = now
        return Ending(_exit_code(process.returncode, first_failure), str(excerpt), told_at < math.inf)

    def _terminate(self, process: subprocess.Popen[bytes]) -> None:
        if not _is_step(process):
            os.killpg(process.pid, signal.SIGTERM)
            return
        # task.py explains SIGWINCH, which scancel knows only by number.
        number = signal.SIGWINCH if self._order.runtime == "apptainer" else signal.SIGTERM

        def send() -> None:
            with suppress(LaunchError):
                cluster.scancel(f"--signal={number.value}", self._address)

        # A controller that does not answer must hold up neither the output nor the kill.
        threading.Thread(target=send, daemon=True).start()

    def _slurm_ends_the_job(self) -> bool:
        """Its signal may reach the tasks before it reaches us, and they may answer it with exit 0."""
        entry = self.entry()
        return entry is not None and (entry.ended or entry.state == "COMPLETING")

    def entry(self) -> cluster.Entry | None:
        with suppress(LaunchError):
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


def _exit_code(code: int, first_failure: re.Match[str] | None) -> int:
    """srun's own is the highest of all tasks, and so that of one which it stopped because another had failed."""
    if code and first_failure:
        by_signal = (128 + each for each in signal.Signals if first_failure[2] == signal.strsignal(each))
        return int(first_failure[1] or next(by_signal, code))
    return code if code >= 0 else 128 - code
