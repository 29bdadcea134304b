"""GitHub Actions: annotations, the step summary, step outputs, and a fence around the job's output.

What the runner does is as in ProcessInvoker.cs and ActionCommandManager.cs of https://github.com/actions/runner.
"""

import fcntl
import os
import re
import stat
import struct
import termios
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from launcher.cli import describe
from launcher.errors import suppress_and_log
from launcher.runs.record import Record

_SUMMARY_BYTES = 1_000_000
"""The runner drops a step's whole summary if it is over 1 MiB."""
_MAX_ANNOTATIONS = 10


@contextmanager
def fenced(as_json: bool) -> Iterator[None]:
    """Keep the runner from obeying any command that is printed in the block.

    It has one switch for both streams, and of the lines that have piled up it takes stderr's first. So each stream
    turns commands off for itself, and only stdout turns them on again.
    """
    token = os.urandom(16).hex()
    stream = _command_stream(as_json)
    two_streams = stream == 1 and not _same_file(1, 2)
    for each in (1, 2) if two_streams else (stream,):
        _write(each, f"\n::stop-commands::{token}\n")
    try:
        yield
    finally:
        if two_streams:
            _let_runner_read(2)
        _write(stream, f"\n::{token}::\n")


def when_orphaned(stop: Callable[[], None]) -> None:
    """Call `stop` when our parent ends. The runner cancels a step through its top process, often a shell."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        stop()

    threading.Thread(target=watch, daemon=True).start()


def annotate(level: str, message: str, where: str, as_json: bool) -> None:
    """Write an annotation. `where` is `file:line`; anything else, or a file outside the workspace, points nowhere."""
    properties = "title=launch"
    name, _, line = where.rpartition(":")
    if line.isdigit() and os.path.isfile(name):
        workspace = Path(os.environ.get("GITHUB_WORKSPACE", "")).resolve()
        if Path(name).resolve().is_relative_to(workspace):
            file = Path(name).resolve().relative_to(workspace)
            properties += f",file={_escape(str(file)).replace(':', '%3A').replace(',', '%2C')},line={line}"
    _write(_command_stream(as_json), f"::{level} {properties}::{_escape(message.strip())}\n")


def report(records: Sequence[Record], as_json: bool, with_annotations: bool) -> None:
    """Write the annotations, the step summary and the step's outputs for finished jobs."""
    runs = [run for record in records for run in record.runs_or_self]
    if with_annotations:
        for run in [run for run in runs if not run.has_ended_well][:_MAX_ANNOTATIONS]:
            annotate("error", f"{describe.closing_line(run).splitlines()[0]}\n{describe.why(run)}", "", as_json)
        warnings = dict.fromkeys(warning for each in (*records, *runs) for warning in each.warnings)
        for warning in list(warnings)[:_MAX_ANNOTATIONS]:
            annotate("warning", warning, "", as_json)
    room = _SUMMARY_BYTES
    with suppress_and_log("measure the step summary", OSError):
        room -= os.path.getsize(os.environ.get("GITHUB_STEP_SUMMARY", ""))
    _append("GITHUB_STEP_SUMMARY", _summary(runs, room))
    set_outputs(min(records, key=_went_well))


def set_outputs(record: Record) -> None:
    """Write the step's outputs."""
    outputs = {
        "id": record.id,
        "state": record.state,
        "exit-code": record.exit_code,
        "output-dir": record.output_dir,
        "peak-gpu-memory-mib": record.peak_gpu_memory_mib,
        "diagnosis": record.diagnosis and record.diagnosis.cause,
    }
    end = os.urandom(16).hex()
    entries = (f"{name}<<{end}\n{'' if value is None else value}\n{end}\n" for name, value in outputs.items())
    _append("GITHUB_OUTPUT", "".join(entries))


def _went_well(record: Record) -> bool:
    return record.state == "succeeded"


def _summary(runs: Sequence[Record], room: int) -> str:
    lines = ["", "| job | state | GPUs | wait | run time | peak memory | diagnosis |", "|---" * 7 + "|"]
    for shown, run in enumerate(sorted(runs, key=lambda run: run.has_ended_well)):
        cells = (
            describe.label(run),
            run.state + (f" (exit {run.exit_code})" if run.exit_code else ""),
            describe.cards(run),
            describe.wait_time(run),
            describe.run_time(run),
            describe.peak(run),
            describe.why(run),
        )
        row = "| " + " | ".join(_markdown(cell or "") for cell in cells) + " |"
        room -= len(row.encode(errors="replace")) + 1
        if room < 0:
            lines += ["", f"And {len(runs) - shown} more runs."]
            break
        lines.append(row)
    return "\n".join([*lines, ""])


def _markdown(text: str) -> str:
    """An underscore within a word, as in cuda_oom, means nothing to Markdown."""
    markup = r"[\\`*\[\]<>|&~$@#!]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", " ".join(text.split())[:400])


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _append(variable: str, text: str) -> None:
    if path := os.environ.get(variable):
        with (
            suppress_and_log(f"write to {variable}", OSError),
            open(path, "a", encoding="utf-8", errors="replace") as file,
        ):
            file.write(text)


def _command_stream(as_json: bool) -> int:
    """stdout, unless that holds a document or goes to a file where the runner never sees it."""
    return 2 if as_json or (_is_pipe(2) and not _is_pipe(1)) else 1


def _is_pipe(stream: int) -> bool:
    with suppress_and_log("look at an output stream", OSError):
        return stat.S_ISFIFO(os.fstat(stream).st_mode)
    return False


def _same_file(one: int, other: int) -> bool:
    with suppress_and_log("compare stdout with stderr", OSError):
        return os.path.sameopenfile(one, other)
    return False


def _let_runner_read(stream: int) -> None:
    give_up = time.monotonic() + 1
    while _is_pipe(stream) and time.monotonic() < give_up:
        unread = struct.unpack("i", fcntl.ioctl(stream, termios.FIONREAD, bytes(4)))[0]
        time.sleep(0.05)  # The last lines that it read have yet to reach its queue.
        if not unread:
            return


def _write(stream: int, text: str) -> None:
    with suppress_and_log("write a command to the runner", OSError):
        os.write(stream, text.encode(errors="replace"))
