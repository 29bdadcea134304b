"""The one error type, and the exit codes that scripts are written against."""

import errno
from enum import IntEnum


class Exit(IntEnum):
    """Exit codes of the launcher's own. A job that ran gives its own instead."""

    USAGE = 2
    JOB_FILE = 65
    UNAVAILABLE = 69
    BUSY = 75
    UNFIT = 78
    TIME_LIMIT = 124
    NO_RESULT = 125
    INTERRUPTED = 130
    TERMINATED = 143


class LaunchError(Exception):
    """A failure that the user can act on: `message` says what is wrong, `hint` what to do next."""

    def __init__(self, exit_code: int, kind: str, message: str, hint: str = "") -> None:
        super().__init__(exit_code, kind, message, hint)
        self.exit_code = int(exit_code)
        self.kind = kind
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return self.message

    def to_json(self) -> dict[str, str]:
        return {"kind": self.kind, "message": self.message, "hint": self.hint}


def folder_error(error: OSError | LaunchError) -> LaunchError:
    """For a failure while a run's folders are made. One that is ours already stays as it is."""
    if isinstance(error, LaunchError):
        return error
    first = "Free some disk space, or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose"
    hint = f"{first} another folder: --output, LAUNCH_STATE_DIR or LAUNCH_DATA_DIR."
    return LaunchError(Exit.UNAVAILABLE, "folder", f"cannot use {error.filename}: {error.strerror}", hint)
