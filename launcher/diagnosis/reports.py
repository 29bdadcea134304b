"""Splits a job's output into lines, and finds the reports of errors among them: tracebacks, crashes and messages."""

import re
from enum import IntEnum

from msgspec import Struct

_MAX_LENGTH, _MAX_LINES, _MAX_LINE_LENGTH = 128 * 1024, 1000, 2000

# Colours, and what torchrun, `srun --label` and Ray put before each line of a process.
_DECORATION = (
    r"(?m)\x1b\[[0-9;?]{0,20}[A-Za-z]"
    r"|^(?:\[(?:rank|default)[0-9]{1,6}\]: ?| {0,3}[0-9]{1,4}: |\([\w. ]{0,60}pid=[0-9]{1,9}[^)\n]{0,40}\) )+"
)
_BAR_END = r"(?:it/s|s/it)[^\]\n]{0,200}\]"
_TRACEBACK = r"Traceback \(most recent call last\)"
_FRAME = r'\s*File "([^"]+)", line ([0-9]+)|│ (/\S+):([0-9]+) in '
_EXCEPTION = r" {0,2}(?:\w{1,60}\.){0,10}\w{0,80}(?:Error|Exception|Interrupt|Exit)(?::|\s*$)"
_ANY_CLASS = r"(?!Epoch|Step|Warning|Note)(?:(?:\w{1,60}\.){1,10}\w+|[A-Z][a-z]\w+)(?:: |\s*$)"
"""Below a traceback's frames, an exception can have any name."""
_FATAL = (
    r"\s*what\(\): |\S{1,200}\.py: error: |.{0,200}(?:: command not found|: can't open file |: No module named )"
    r"|.{0,200} CANCELLED AT .{1,40} DUE TO "
)
_CRASH = (
    r"Segmentation fault|Fatal Python error|core dumped|\bKilled(?:\s*$|  )|oom[-_]kill event|Bus error"
    r"|terminated with signal SIG|Signal (?!15|2 )[0-9]+ \(SIG|terminate called (?:without|recursively)"
    r"|collective operation timeout|\]:? Assertion .{1,600}failed"
)
_MESSAGE = (
    r"(?i:\b(?:error|fatal|failed|cannot|can't|could not|couldn't|unable to|not found|no such|invalid|denied"
    r"|unbound variable|mismatched input|no viable alternative|extraneous input)\b)"
)
_ECHO = (
    r"ChildFailedError|ProcessExitedException|ProcessRaisedException|SignalException|CalledProcessError"
    r"|BrokenPipeError|BrokenProcessPool|SystemExit: [0-9]|exited unexpectedly|(?:closed|reset) by (?:remote )?peer"
    r"|communicator was aborted|ncclRemoteError|collective operation timeout|queue\.Empty|DUE TO TASK FAILURE"
)
# What libraries, launchers and loggers print while a process goes down.
_NOISE = (
    r"\s|[^A-Za-z]*$|frame #|[│╭╰]|wandb:|COMET |\[neptune\]|srun:|\[?[WEI][0-9]{3,4} "
    r"|.{0,80}(?:torch.distributed|NCCL)"
    r"|Failures:|Root Cause|.{0,400}thread: \[[0-9, ]{1,30}\]:? Assertion |\S{1,200} FAILED$|.{0,200}Warning: "
    r"|Traceback |During handling|The above exception|CUDA kernel errors|For debugging|Compile with|Search for `cuda"
    r"|See http|Set the environment variable|Error executing job|Config search path|Available options|To append to"
    r"|make(?:\[[0-9]+\])?: \*\*\*|terminate called after|Exception (?:ignored|in thread|raised from)"
    # From Slurm 25.05, slurmstepd gives the time in place of its name (src/common/log.c).
    r"|slurmstepd[\w.-]{0,64}: |\[[^]]{0,40}[0-9]:[0-9]{2}:[0-9]{2}[^]]{0,60}\] error: "
)


class Kind(IntEnum):
    """What a report is, from the one that says the most about a failure to the one that says the least."""

    ERROR = 1
    THREAD_ERROR = 2
    """A thread's, which the process may outlive."""
    CRASH = 3
    """The death or the silence of a process, as its shell, its parent or another rank saw it."""
    MESSAGE = 4
    """A line that only sounds like an error."""
    ECHO = 5
    """An error that follows from another process's, or one that Python has ignored."""


class Report(Struct, frozen=True):
    """A traceback, or an error without one, by the numbers of its first line and of the line that names the error."""

    kind: Kind
    start: int
    error: int


def lines_of(output: str) -> list[str]:
    """Return the last lines, without colours and ranks. Each update of a progress bar is a line of its own."""
    text = re.sub(f"({_BAR_END})(?=.)", "\\1\n", re.sub("\r\n?", "\n", output[-_MAX_LENGTH:]))
    last = text.rsplit("\n", _MAX_LINES)[-_MAX_LINES:]
    return re.sub(_DECORATION, "", "\n".join(line[:_MAX_LINE_LENGTH] for line in last)).split("\n")


def is_noise(line: str) -> bool:
    """Tell whether a line is one that says nothing about the failure, and shows no sign of the job going on."""
    return re.match(_NOISE, line) is not None


def is_progress_bar(line: str) -> bool:
    """Tell whether a line is an update of a bar, as tqdm draws it."""
    return re.search(_BAR_END, line) is not None


def frame_in(line: str) -> tuple[str, str] | None:
    """Return the file and the line's number, if this is a frame of a traceback as Python or rich prints it."""
    found = re.match(_FRAME, line)
    return found and (found[1] or found[3], found[2] or found[4])


def reports_in(lines: list[str]) -> list[Report]:
    """Return the reports in the order of their errors."""
    reports, start = list[Report](), None
    for number, line in enumerate(lines):
        if re.search(_TRACEBACK, line) or (start is None and frame_in(line)):  # A SyntaxError has only its frame.
            start = number
        elif re.match(_EXCEPTION, line) or (start is not None and re.match(_ANY_CLASS, line)):
            if reports and reports[-1].kind is Kind.ERROR and reports[-1].start < reports[-1].error == number - 1:
                continue  # The second line of an exception's message.
            first = number if start is None else start
            reports.append(Report(_kind_of_exception(line, lines[max(first - 2, 0) : first]), first, number))
            start = None
        elif kind := _kind_of_line(line):
            reports.append(Report(kind, number, number))
    return reports


def _kind_of_exception(line: str, lines_before: list[str]) -> Kind:
    before = "\n".join(lines_before)
    if re.search(_ECHO, line) or "Exception ignored" in before:
        return Kind.CRASH if re.search(_CRASH, line) else Kind.ECHO
    return Kind.THREAD_ERROR if "Exception in thread" in before else Kind.ERROR


def _kind_of_line(line: str) -> Kind | None:
    if re.match(_FATAL, line):
        return _kind_of_exception(line, [])
    if re.search(_CRASH, line):
        return Kind.CRASH
    return Kind.MESSAGE if not is_noise(line) and re.search(_MESSAGE, line) else None
