"""A supervisor's process: in a session of its own, with the link as its stdin and at first as its stderr."""

import os
import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress

from launcher.host.children import RUNNERS_MARK, Child, execute

# Collecting garbage among freshly imported modules would take a tenth of the start-up, and find none.
_PROGRAM = "import gc; gc.disable(); from launcher.supervisor.life import main; main()"

_ahead: list[Child] = []


def fork_ahead() -> bool:
    """Split off the next supervisor, so that it shares what is imported so far and loads the rest alongside us.

    True in the new process, which is to run `life.main`. Call it before any thread starts.
    """
    if RUNNERS_MARK in os.environ or None in (sys.stdin, sys.stdout, sys.stderr):
        return False
    try:
        link, far_end = socket.socketpair()
        pid = os.fork()
    except OSError:  # `start` will meet it again, where it is reported.
        return False
    if pid:
        far_end.close()
        _ahead.append(Child(pid, link, lambda: os.waitpid(pid, 0)))
        return False
    link.close()
    _leave_caller(far_end)
    return True


def _leave_caller(link: socket.socket) -> None:
    """As `execute` would."""
    os.setsid()
    os.chdir("/")
    for each in (signal.SIGINT, signal.SIGTERM):  # A shell starts `launch … &` deaf to the first.
        signal.signal(each, signal.SIG_DFL)
    with link, open(os.devnull, "wb") as nowhere:
        for number, source in enumerate((link.fileno(), nowhere.fileno(), link.fileno())):
            os.dup2(source, number)
    # A pipe or a lock of the caller's must not stay open for as long as the job runs.
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)


def drop_unused() -> None:
    while _ahead:
        child = _ahead.pop()
        child.abandon()
        child.reap_when_it_ends()


def start(secrets: Mapping[str, str], terminal: int | None) -> Child:
    """A supervisor that waits for its order."""
    if _ahead and not secrets and terminal is None:
        return _ahead.pop()
    return execute([sys.executable, "-c", _PROGRAM], env=secrets, keep=() if terminal is None else (terminal,))
