"""Runs a job in the foreground: its output goes to ours, and our signals go to it."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import FrameType
from typing import Any

import click

from launcher.api.handle import Handle
from launcher.api.submit import Options, under_ci
from launcher.backends.local import spawn
from launcher.chosen_host import is_elsewhere
from launcher.cli import report
from launcher.cli.output import is_terminal, print_json, under_actions, warn
from launcher.cli.screen import Screen, show_log
from launcher.errors import Exit, LaunchError, suppress_and_log

_STUCK_READER_TIMEOUT_S = 2.0
_SILENT_HOST_TIMEOUT_S = 3.0


def submit_options(flags: Mapping[str, Any]) -> Options:
    """Turn a command's flags into the options of `submit`."""
    if flags["no_wait"] and flags["wait"] is not None:
        raise click.UsageError("give --wait or --no-wait, not both")
    if flags.get("detach") and flags.get("junit"):
        raise click.UsageError("a detached job has no result yet; use `launch wait ID --junit FILE`")
    return {
        "wait": 0 if flags["no_wait"] else flags["wait"],
        "after": flags.get("after", ()),
        "output": flags["output"],
        "require_gpu": flags["require_gpu"],
        "skip_compat": flags["skip_compat"],
        "on": flags.get("on"),
        "tied": under_ci() and not flags.get("detach") and not is_elsewhere(),
        "terminal": _terminal_for_job(flags) if flags.get("interactive") else None,
    }


def _terminal_for_job(flags: Mapping[str, Any]) -> int:
    if flags["detach"]:
        raise click.UsageError("a detached job has no terminal; drop --detach, and use tmux to leave it running")
    if flags.get("dry_run"):
        raise click.UsageError("a dry run starts nothing that could use the terminal; drop -i or --dry-run")
    if not os.isatty(0) or not (os.isatty(1) or flags["as_json"]):
        raise click.UsageError("-i needs a terminal as stdin and stdout; drop the pipe or redirection, or use ssh -t")
    return os.dup(0)


def restoring_terminal() -> ExitStack:
    """Note the terminal's mode now, and return a block that puts it back. A supervisor that is killed cannot."""
    import termios  # Most launches leave the terminal alone.

    def restore() -> None:
        with suppress_and_log("restore the terminal", termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, before)

    before, stack = termios.tcgetattr(0), ExitStack()
    stack.callback(restore)
    return stack


def submit_and_follow(
    begin: Callable[[], Handle], name: str, flags: Mapping[str, Any], extras: Mapping[str, str] = {}
) -> int:
    """Start a job and, unless it is detached, stay with it. Return the exit code."""
    as_json, junit = flags["as_json"], flags.get("junit")
    shares_terminal = flags.get("interactive", False)
    screen = Screen(as_json, owner=True, shares_terminal=shares_terminal)
    signals = _Signals(screen)
    report.load_reporters(junit)
    terminal_mode = restoring_terminal() if shares_terminal else ExitStack()
    with report.refusal_to_ci(name, junit, as_json):
        handle = signals.begin(begin)
    spawn.discard_unused()
    if under_actions():
        from launcher.cli import github_actions

        if flags.get("detach"):
            github_actions.set_outputs(handle.record())
        else:
            github_actions.when_orphaned(lambda: handle.interrupt(signal.SIGQUIT))
    if flags.get("detach"):
        record = handle.record()
        for warning in record.warnings:
            warn(warning)
        print_json(record.to_json() | dict(extras)) if as_json else print(record.id)
        return 0
    with terminal_mode:
        show_log(handle, screen, follow=True)
    return report.ended([handle.record()], junit, as_json, said=screen.said)


class _Terminated(BaseException):
    """To SIGTERM what KeyboardInterrupt is to SIGINT: no handler of errors catches it on its way out."""


class _Signals:
    """Before there is a job, a signal ends this process. After that it is the job's."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._handle: Handle | None = None
        self._interrupted = False
        self._unsent: list[tuple[signal.Signals, float]] = []

    def begin(self, submit: Callable[[], Handle]) -> Handle:
        try:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._on_signal)
            self._handle = submit()
        except (KeyboardInterrupt, _Terminated) as cause:
            code = Exit.TERMINATED if isinstance(cause, _Terminated) else Exit.INTERRUPTED
            raise LaunchError(code, "cancelled", "cancelled while the job was being submitted") from None
        return self._handle

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._handle is None:
            raise KeyboardInterrupt if number == signal.SIGINT else _Terminated
        is_first, self._interrupted = not self._interrupted, True
        if is_first and number == signal.SIGINT and is_terminal():
            with suppress_and_log("write to stderr", OSError):
                os.write(2, b"\nlaunch: stopping the job; Ctrl-C again kills it at once\n")
        # GitHub's runner follows its SIGINT with a SIGTERM, and kills the step soon after.
        self._pass_on(self._handle, signal.Signals(number) if is_first else signal.SIGQUIT)
        # A reader that has stopped reading must not keep us here once we are told to end.
        signal.signal(signal.SIGALRM, lambda *_: self._screen.give_up_if_stuck(_STUCK_READER_TIMEOUT_S))
        signal.setitimer(signal.ITIMER_REAL, 1, 1)

    def _pass_on(self, handle: Handle, number: signal.Signals) -> None:
        """Signal the job. Give up if its host has long left an earlier signal unanswered.

        A second signal may interrupt this, and then sends both, in their order.
        """
        self._unsent.append((number, time.monotonic()))
        if handle.host and time.monotonic() > self._unsent[0][1] + _SILENT_HOST_TIMEOUT_S:
            hint = f"The job may go on. `launch cancel {handle.id}` stops it."
            raise LaunchError(Exit.UNAVAILABLE, "unreachable", f"{handle.host} does not answer", hint)
        try:
            while self._unsent:
                handle.interrupt(self._unsent[0][0])
                del self._unsent[:1]
        except LaunchError:
            if self._unsent:
                raise
