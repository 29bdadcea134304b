"""The entry point of a supervisor's process: its link to the command, its signals, its log file and its exit."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from launcher.backends.local import spawn
from launcher.backends.local.link import CommandLink, Task
from launcher.backends.local.lock import SupervisorLock
from launcher.debug_log import FORMATTER, BackgroundFile, CallbackHandler, append_line
from launcher.errors import Exit, as_launch_error, logger, suppress_and_log
from launcher.runs.notify import notify
from launcher.runs.paths import RunFolder, command_log, make_host_state
from launcher.runs.record import StopReason
from launcher.runs.requests import Request
from launcher.supervisor import startup, tasks
from launcher.supervisor.job import Supervisor
from launcher.timing import notices

PROCESS_NAME = "pyg-supervisor"
"""For `top`, and so that `killall launch` ends no detached job."""

_INIT_SYSTEMS = ("systemd", "systemd-shutdow", "init", "killall5")
"""Their SIGTERM means a shutdown or a logout, after which the job is to go on. Linux cuts names to 15 characters."""


def main() -> NoReturn:
    """Run as a supervisor. The arguments are descriptors to close, now that the imports are done."""
    for descriptor in sys.argv[1:]:
        os.close(int(descriptor))
    gc.freeze()
    gc.enable()
    with suppress_and_log("name the process", OSError):
        Path("/proc/self/comm").write_text(PROCESS_NAME)
    link = CommandLink(socket.socket(fileno=0))
    if task := link.read_task():
        os.environ.update(task.secrets)
        _SupervisorProcess(link, task).run()
    os._exit(0)  # An orderly end would wait for a thread that hangs.


class _SupervisorProcess:
    def __init__(self, link: CommandLink, task: Task) -> None:
        job = task.submission or task.takeover
        assert job
        self._link = link
        self._task = task
        self._folder = RunFolder(job.settings.state_dir, job.id)
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(tasks.Threads())
        self._lock = SupervisorLock(self._folder)
        self._log = BackgroundFile()
        self._supervisor: Supervisor | None = None
        self._is_cancelled = False

        logger.setLevel(logging.DEBUG)
        logger.addHandler(CallbackHandler(self._log.write, logging.DEBUG, FORMATTER))
        notices.addHandler(CallbackHandler(self._on_notice, logging.WARNING))
        threading.Thread(target=self._take_signals, daemon=True).start()
        if job.tied:
            link.on_close(partial(self._cancel, StopReason.CANCELLED))

    def run(self) -> None:
        try:
            if supervisor := self._set_up():
                self._supervisor = supervisor
                self._open_log()
                tasks.run(self._loop, self._supervise(supervisor))
            self._link.accept()
        except Exception as error:
            self._on_failure(error)
        self._log.flush()
        self._link.release_viewer()

    def _set_up(self) -> Supervisor | None:
        """Take on the task, if there is anything to do."""
        process = startup.ProcessParts(self._lock, self._link.announce_output, lambda: self._is_cancelled)
        if self._task.submission:
            return startup.for_new_job(self._task.submission, process)
        assert self._task.takeover
        return startup.for_takeover(self._task.takeover, process)

    async def _supervise(self, supervisor: Supervisor) -> None:
        """The command of a job that has ended at once waits for the clean-up, and then finds nothing left."""
        records = supervisor.records
        is_done = await supervisor.run(on_settled=self._link.accept)
        self._log.flush()
        self._lock.release()
        self._link.accept()
        if records.root.state == "cancelled":
            self._link.release_viewer()
        if is_done and records.root.job.notify:
            _unblock_signals()
            if problem := notify(records.whole):
                records.warn(records.id, [problem])
                await records.flush()

    def _open_log(self) -> None:
        """Log into the job's folder from now on. Python's own last words go there too, since nobody reads stderr."""
        self._log.open(self._folder.debug_log)
        with suppress_and_log("redirect stderr", OSError):
            file = os.open(self._folder.debug_log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            os.dup2(file, 2)
            os.close(file)

    def _on_failure(self, error: Exception) -> None:
        """Refuse the task, or after a crash leave the job as it is for a successor."""
        log_file = self._log.file or command_log(self._folder.state_dir)
        refusal = as_launch_error(error, log_file)
        lines = self._log.take()
        if self._supervisor:
            logger.error("the supervisor ends: %s", refusal)
            append_line(self._folder.crashes, str(os.getpid()))
            self._supervisor.records.log(self._folder.id).say(f"{refusal.message}\n  {refusal.hint}")
        elif refusal.exit_code == Exit.INTERNAL:
            with suppress_and_log("write the traceback", OSError):
                make_host_state(self._folder.state_dir)
                append_line(log_file, "\n".join(lines))
        self._link.refuse(refusal, lines)

    def _on_notice(self, text: str) -> None:
        if self._link.has_answered:
            self._tell(lambda supervisor: supervisor.records.say(self._folder.id, text))
        else:
            self._link.notice(text)

    def _tell(self, call: Callable[[Supervisor], None]) -> None:
        """From any thread: have the loop make a call. It runs only once there is a supervisor."""
        self._loop.call_soon_threadsafe(lambda: call(self._supervisor) if self._supervisor else None)

    def _take_signals(self) -> None:
        """In a thread: turn each signal into an event."""
        while True:
            info = signal.sigwaitinfo(spawn.SIGNALS)
            number, sender = signal.Signals(info.si_signo), _name_of(info.si_pid)
            logger.debug("got %s from %s (pid %d, uid %d)", number.name, sender, info.si_pid, info.si_uid)
            if number is signal.SIGUSR2 or (number is signal.SIGTERM and sender in _INIT_SYSTEMS):
                self._tell(Supervisor.leave)
            elif number is signal.SIGUSR1:
                self._tell(lambda supervisor: supervisor.requests.wake())
            elif number is not signal.SIGHUP:
                reason = StopReason.INTERRUPTED if number is signal.SIGINT else StopReason.CANCELLED
                self._cancel(reason, force=number is signal.SIGQUIT)

    def _cancel(self, reason: StopReason, force: bool = False) -> None:
        self._is_cancelled = True
        request = Request.to_cancel(self._folder.id, reason, time.time(), force)
        self._tell(lambda supervisor: supervisor.requests.add(request))


def _name_of(pid: int) -> str:
    with suppress_and_log("name the sender of a signal", OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return "a process that has ended"


def _unblock_signals() -> None:
    """Let the next child of this thread get signals as usual: it inherits the mask, but not the handlers."""
    for number in spawn.SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, spawn.SIGNALS)
