"""Starts a supervisor's process, which then waits for its task. This module imports little, to be quick."""

import os
import signal
import sys

import launcher
from launcher.backends.detached import DetachedProcess

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""They stay blocked in a supervisor, where one thread takes them together with their sender."""

_PARENT = os.path.dirname(os.path.dirname(os.path.abspath(launcher.__file__)))
"""The supervisor must load this copy of the package, also where that is not installed."""

_PROGRAM = (
    "import gc, signal, sys; "
    "gc.disable(); "  # Collecting among freshly imported modules would take a tenth of the start-up, and find nothing.
    f"signal.pthread_sigmask(signal.SIG_BLOCK, {[int(each) for each in SIGNALS]}); "
    f"sys.path[:0] = [] if {_PARENT!a} in sys.path else [{_PARENT!a}]; "
    "from launcher.supervisor.main import main; main()"
)

_started_early: list[DetachedProcess] = []


def start_early(slot: int) -> None:
    """Start the next supervisor now, so that it loads while the command does. It holds `slot` until it has loaded."""
    try:
        _started_early.append(DetachedProcess([sys.executable, "-c", _PROGRAM, str(slot)], keep=[slot]))
    except OSError:  # `start` meets the same error, and reports it.
        return


def discard_unused() -> None:
    """End a supervisor that was started early and got no task."""
    while _started_early:
        child = _started_early.pop()
        child.process.kill()
        child.link.close()
        child.reap_when_it_ends()


def start(terminal: int | None = None) -> DetachedProcess:
    """Return a supervisor that waits for its task, and has the descriptor `terminal` if one is given."""
    if _started_early and terminal is None:
        return _started_early.pop()
    return DetachedProcess([sys.executable, "-c", _PROGRAM], keep=[] if terminal is None else [terminal])
