"""Where a command's log goes: notices to the user, errors to a file, and with `--verbose` everything to stderr."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.cli.output import say
from launcher.debug_log import FORMATTER, CallbackHandler, append_line
from launcher.errors import logger
from launcher.timing import notices

_MAX_FILE_BYTES = 1024 * 1024
_POLL_S = 0.2


def set_up_logging() -> None:
    """Show notices, and keep what is logged at INFO and above."""
    logger.setLevel(logging.INFO)
    logger.addHandler(CallbackHandler(_append_to_file, logging.INFO, FORMATTER))
    notices.addHandler(CallbackHandler(say, logging.WARNING))


def be_verbose() -> None:
    """Show everything that is logged."""
    if not _is_verbose():
        logger.setLevel(logging.DEBUG)
        logger.addHandler(CallbackHandler(_show, logging.DEBUG, FORMATTER))


def _is_verbose() -> bool:
    return logger.level == logging.DEBUG


def log_file() -> Path:
    """Return the file for what commands log."""
    # Imported here: most commands log nothing, and `--help` must not load YAML.
    from launcher.runs.paths import command_log
    from launcher.settings.load import load_settings

    return command_log(load_settings(files=False).state_dir)


@contextmanager
def showing(*files: Path) -> Iterator[None]:
    """With `--verbose`, show the lines of these jobs' debug logs, and those that are added until the block ends."""
    positions, is_over = dict.fromkeys(files if _is_verbose() else (), 0), threading.Event()

    def follow() -> None:
        while True:
            is_last = is_over.wait(_POLL_S)
            for file in filter(os.path.exists, positions):
                with file.open("rb") as lines:
                    lines.seek(positions[file])
                    for line in (line for line in lines if line.endswith(b"\n")):
                        positions[file] += len(line)
                        _show(line.decode(errors="replace").rstrip())
            if is_last:
                return

    thread = threading.Thread(target=follow, daemon=True)
    if positions:
        thread.start()
    try:
        yield
    finally:
        is_over.set()
        if positions:
            thread.join()


def _show(line: str) -> None:
    say(line, "debug")


def _append_to_file(line: str) -> None:
    from launcher.runs.paths import make_host_state
    from launcher.settings.load import load_settings

    file = log_file()
    try:
        make_host_state(load_settings(files=False).state_dir)
        if file.exists() and file.stat().st_size > _MAX_FILE_BYTES:
            file.replace(file.with_suffix(".log.old"))
    except OSError:  # There is no other log to say so in.
        return
    append_line(file, line)
