"""Reports which of the project's files a process writes or appends to, and which it reads after they were edited.

Nothing else tells appended lines from a new file, or the job's own writes from its author's edits.
"""

import os
import sys

from . import reporting

_MAX_LINES = 10_000
_NOT_OF_INTEREST = (".pt", ".pth", ".npy", ".npz", ".pkl", ".png", ".jpg", ".pyc")


def attach() -> None:
    """Start reporting."""
    name = f"{os.urandom(6).hex()}{reporting.FILE_USE_SUFFIX}"
    attempt_began_ns = os.stat(__file__).st_mtime_ns
    reported: set[tuple[str, str]] = set()

    def report(kind: str, path: str, size: int = 0) -> None:
        if (kind, path) not in reported and len(reported) < _MAX_LINES:
            reported.add((kind, path))
            reporting.add_line(name, f"{kind} {size} {path[len(reporting.PROJECT_DIR) + 1 :]}")

    def note(file: object, flags: int) -> None:
        path = os.path.abspath(os.fsdecode(file)) if isinstance(file, (str, bytes, os.PathLike)) else ""
        if not path.startswith(f"{reporting.PROJECT_DIR}/") or path.endswith(_NOT_OF_INTEREST) or "\n" in path:
            return
        status = os.stat(path) if os.path.exists(path) else None
        if flags & os.O_APPEND:
            report("appended", path, status.st_size if status else 0)
        elif flags & (os.O_WRONLY | os.O_RDWR):
            report("written", path)
        elif status and status.st_ctime_ns >= attempt_began_ns:
            report("read", path)

    def on_event(event: str, arguments: "tuple[object, ...]") -> None:
        if event == "open" or event == "os.rename":
            try:
                if event == "open":
                    note(arguments[0], arguments[2] if isinstance(arguments[2], int) else 0)
                else:
                    note(arguments[1], os.O_WRONLY)
            except Exception as error:  # It would be raised from the job's own call.
                reporting.log_error(f"cannot report the use of a file: {error!r}")

    sys.addaudithook(on_event)
    reporting.add_line(name, "started 0 ")
