"""The names and files through which a job's processes tell the launcher something. It loads with every Python."""

import os

REPORTS_FOLDER = "reports"
ERROR_SUFFIX = ".error"
FILE_USE_SUFFIX = ".files"
ENDING_FILE = "ending"
NO_GPU_FILE = "no-gpu"
PACKAGES_FILE = "packages"

PROJECT_DIR = "/workspace/project"
HOME_DIR = "/workspace/home"
LIVE_PROJECT_DIR = "/.pyg-project"
"""In a run with a view, the project itself."""
READ_ONLY_PROJECT_DIR = "/.pyg-project-read-only"
"""Where a view's links lead."""

GPU_VARIABLE = "LAUNCH_GPU"
"""Set in a job that has a GPU, and `required` under --require-gpu."""
DATASETS_VARIABLE = "LAUNCH_DATASETS"
"""The folder for the project's datasets whose roots would end with the run, as those in /tmp do."""
BYTECODE_VARIABLE = "LAUNCH_BYTECODE"
"""The folder for the bytecode of read-only modules."""

REPORTS = os.path.join(os.path.dirname(os.path.abspath(__file__)), REPORTS_FOLDER)


def add_line(name: str, text: str) -> None:
    """Append a line to one of the reports."""
    try:
        file = os.open(os.path.join(REPORTS, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        try:
            os.write(file, f"{text}\n".encode(errors="surrogateescape"))
            os.fchmod(file, 0o644)
        finally:
            os.close(file)
    except OSError:
        pass  # There is nowhere else to log it.


def log_error(text: str) -> None:
    """Leave an error for the supervisor's log. The job's own output is no place for it."""
    try:
        with open(os.path.join(REPORTS, f"{os.getpid()}{ERROR_SUFFIX}"), "w") as file:
            file.write(text)
    except OSError:
        pass  # There is nowhere else to log it.
