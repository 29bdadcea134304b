"""Hands a job's command through the image's entrypoint, and notices one that ends without having run it.

The entrypoint gets two plain words, `/bin/sh FILE`, so the command stays whole where it says `exec $@` or `eval $*`.
A report says that the command has not started, until that file empties it. Emptying needs no room on the disk, and
works for any user that the entrypoint has changed to. Under Docker, `entrypoint.sh` reads the report.
"""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.guard.container.reporting import REPORTS_FOLDER
from launcher.job import GUARD_DIR
from launcher.job.command import restoring
from launcher.plan import Plan

_COMMAND = "command.sh"
_REPORT = f"{REPORTS_FOLDER}/not-started"
_PROBLEM = "the image's entrypoint has ended without running the command"
_HINT = "Set `entrypoint: []` to drop it, or name it as `entrypoint` if the command is meant as its arguments."


def reporting_its_start(plan: Plan, guard_folder: Path) -> Plan:
    """Write the command's file and the report, and return the plan that runs that file."""
    first = plan.command[0]
    # These are no programs, so they are meant for the entrypoint, as `train.py` is for `python`.
    is_argument = first.startswith("-") or (first.endswith(".py") and not first.startswith(("/", "./")))
    if plan.job.entrypoint is not None or plan.job.session == "shell" or is_argument:
        return plan
    script = f'true >{GUARD_DIR}/{_REPORT}\nexec {shlex.join([*restoring(plan.env), *plan.command])} "$@"\n'
    for name, text, mode in ((_COMMAND, script, 0o644), (_REPORT, f"{_PROBLEM}. {_HINT}\n", 0o666)):
        (guard_folder / name).write_bytes(os.fsencode(text))
        (guard_folder / name).chmod(mode)
    return replace(plan, command=("/bin/sh", f"{GUARD_DIR}/{_COMMAND}"))


def check_started(plan: Plan) -> None:
    """Raise if the command of a plan whose container has ended never started."""
    folder = next(mount.source for mount in plan.mounts if mount.target == GUARD_DIR)
    with suppress_and_log("see whether the command has started", OSError):
        if Path(folder, _REPORT).stat().st_size:
            raise LaunchError(Exit.JOB_FILE, "job_file", _PROBLEM, _HINT)
