"""Which part of a failed job's output tells how it ended.

An error that the job printed and outlived is not to blame, and neither are the tracebacks with which
torchrun, mp.spawn and the other ranks report that some process has died.
"""

import re
import signal
from collections.abc import Iterable
from posixpath import normpath

from launcher.diagnosis.cuda_errors import first_cuda_error
from launcher.diagnosis.evidence import Failure
from launcher.diagnosis.reports import Kind, Report, frame_in, is_noise, is_progress_bar, lines_of, reports_in
from launcher.job import PROJECT_DIR

STOPPED = (130, 137, 143)
"""The exit codes of SIGINT, SIGKILL and SIGTERM: whatever the job last printed is not why it ended."""

_PROGRESS = r"(?i)\b(?:epoch|step|iter|iteration)\b[ :=]{0,3}[0-9]"
# A job that printed more than this after an error has outlived it. Progress counts for more than other
# lines, yet one line of it proves nothing: stdout and stderr can overtake each other.
_LINES_AFTER_ERROR = 20
_LINES_AFTER_ONLY_ERROR = 200
_PROGRESS_WEIGHT = 7
_CHAIN = "The above exception was the direct cause"
_LIBRARY = (
    r"(?:site|dist)-packages/|/lib(?:64)?/python[0-9]|/bin/[^/.]+$|^<|\.px[di]$|\.pyx$|/\.cache/|^/tmp/|^/\.pyg-launch/"
)
_SHELL_PLACE = r"(\S*[./]\S+): (?:line )?([0-9]+): "
_MAX_LENGTH = 500
_AFTERMATH = (Kind.CRASH, Kind.ECHO)
_SIGNALS = {128 + each: each.name for each in signal.Signals}


def error_text(output: str) -> str:
    """Return the error that ended the job, with its frames and direct causes, or else the last lines.

    If that is a CUDA error which follows from an earlier one, return the earlier one.
    """
    lines = lines_of(output)
    reports = reports_in(lines)
    earliest = _start_of_final_lines(lines, reports, len(lines))
    final = _most_telling(reports, earliest)
    if final is None or final.kind is not Kind.ERROR:
        return first_cuda_error(text := _errors_only(lines[earliest:]), text)
    start = _start_of_chain(lines, reports, final)
    end = next((each.start for each in reports if each.start > final.error and each.kind in _AFTERMATH), len(lines))
    lead_up = lines[_start_of_final_lines(lines, reports, start) :]
    return first_cuda_error(_errors_only(lines[start:end]), _errors_only(lead_up))


def find_failure(output: str, exit_code: int) -> Failure:
    """Return the line that a person would pick from a failed job's output, and the last place in the user's code."""
    lines = lines_of(output)
    reports = reports_in(lines)
    if exit_code in STOPPED:
        reports = [each for each in reports if each.kind is Kind.CRASH]
    earliest = _start_of_final_lines(lines, reports, len(lines))
    final = _most_telling(reports, earliest)
    if final is None and exit_code in _SIGNALS:
        return Failure(f"killed by {_SIGNALS[exit_code]}")
    if final is None:  # A long farewell may follow the error.
        errors = [each for each in reports if each.kind is Kind.ERROR]
        final = _most_telling(errors, _start_of_final_lines(lines, reports, len(lines), _LINES_AFTER_ONLY_ERROR))
    if final is None or final.kind is Kind.ECHO:
        if said := _last_words(lines[earliest : final.start if final else None]):
            return Failure(_tidy(said))
        if final is None:
            return Failure(f"exit {exit_code}, with no error in its output")
    lead_up = _errors_only(lines[_start_of_final_lines(lines, reports, final.start) :])
    line = _whole_message(lines, final)
    if (cause := first_cuda_error(line, lead_up)) != line:
        line = next((each for each in lead_up.split("\n") if cause in each), line)
    return Failure(_tidy(line), _own_place(lines, reports, final))


def _most_telling(reports: list[Report], earliest: int) -> Report | None:
    """Of the reports from that line on, return the last one of the best kind."""
    return min((each for each in reversed(reports) if each.error >= earliest), key=lambda each: each.kind, default=None)


def _start_of_chain(lines: list[str], reports: list[Report], final: Report) -> int:
    """Return the first line of the tracebacks that are an error's direct causes, or of its own."""
    start = final.start
    for each in reversed(reports):
        if each.start < each.error < start and any(
            line.startswith(_CHAIN) for line in lines[max(start - 2, 0) : start]
        ):
            start = each.start
    return start


def _start_of_final_lines(lines: list[str], reports: list[Report], end: int, limit: int = _LINES_AFTER_ERROR) -> int:
    """Return the first line after which the job, up to `end`, showed no sign of going on."""
    echoes, weight = {each.error for each in reports if each.kind in _AFTERMATH}, 0
    for number in reversed(range(end)):
        if number not in echoes and not is_noise(lines[number]):
            weight += _PROGRESS_WEIGHT if re.search(_PROGRESS, lines[number]) else 1
            if weight > limit:
                return number + 1
    return 0


def _last_words(lines: list[str]) -> str | None:
    """Return the last line that is no noise, as of `sys.exit("no data")`. A bar is drawn once more as it closes."""
    said = [line for line in lines if not is_noise(line)]
    return next((line for line in reversed(said[-2:]) if not is_progress_bar(line)), None)


def _whole_message(lines: list[str], report: Report) -> str:
    """Return an error's line, and the next too if it only announces that one."""
    line = lines[report.error].strip()
    following = (each.strip() for each in lines[report.error + 1 : report.error + 4] if each.strip())
    return f"{line} {next(following, '')}" if line.endswith(":") else line


def _own_place(lines: list[str], reports: list[Report], final: Report) -> str | None:
    """Return the last frame outside the libraries."""
    earliest = _start_of_final_lines(lines, reports, final.start)
    if in_shell := re.match(_SHELL_PLACE, lines[final.error]):
        frames = [(in_shell[1], in_shell[2])]
    elif final.kind is Kind.CRASH:  # faulthandler prints the innermost frame first, and without a comma.
        frames = _frames(line for line in reversed(lines[earliest:]) if ", in " not in line)
    elif frames := _frames(lines[final.start : final.error]):
        # Where a library has raised the error again, the first one is nearer to the fault. A worker's has no caller.
        causes = _frames(lines[_start_of_chain(lines, reports, final) : final.start])
        is_raised_again = re.search(_LIBRARY, frames[-1][0])
        frames = [*_frames(lines[earliest : final.start]), *frames, *(causes if is_raised_again else ())]
    own = [f"{file}:{number}" for file, number in frames if not re.search(_LIBRARY, file)]
    return _tidy(normpath(own[-1]).removeprefix(f"{PROJECT_DIR}/")) if own else None


def _frames(lines: Iterable[str]) -> list[tuple[str, str]]:
    return [frame for line in lines if (frame := frame_in(line))]


def _tidy(line: str) -> str:
    line = " ".join(line.split())
    return line if len(line) <= _MAX_LENGTH else f"{line[: _MAX_LENGTH - 1]}…"


def _errors_only(lines: list[str]) -> str:
    """Drop quoted source lines and warnings, which may name errors that did not happen."""
    kept, in_frame = [], False
    for line in lines:
        in_frame = in_frame and line.startswith("    ")
        if not in_frame and "Warning: " not in line:
            kept.append(line)
            in_frame = line.startswith('  File "')
    return "\n".join(kept)
