"""A short helper container that gives a root job's files to the caller."""

import math
import os
import stat
import time

from launcher.errors import suppress_and_log
from launcher.job import Mount
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record
from launcher.runtime.docker import Runtime
from launcher.runtime.request import OneShotRequest, root_job_gid


def chown_outputs(runtime: Runtime, whole: Record, state_dir: str) -> str | None:
    """Give the caller what a `user: root` job wrote, or they could not even delete it. Return a warning, if any.

    In the job's own folders, that is whatever root owns. Elsewhere others may write too, so it is only what is new
    and has the job's group.
    """
    if os.getuid() == 0 or runtime.traits().rootless:
        return None
    minutes = math.ceil((time.time() - whole.submitted_at) / 60) + 1
    by_the_job = ("/mnt", "-xdev", "-mindepth", "1", "-group", str(root_job_gid()), "-mmin", f"-{minutes}")
    chown = ("-exec", "chown", "-h", f"{os.getuid()}:{os.getgid()}", "{}", "+")
    own = RunFolder(state_dir, whole.id).path
    searches = {str(own.parent): (*(f"/mnt/{run.id}" for run in whole.self_and_runs if run.attempts), "-xdev")}
    searches |= {each: by_the_job for each in (whole.output_dir, whole.job.code) if not each.startswith(f"{own}/")}
    unchanged = []
    for folder, search in searches.items():
        command = ("find", *search, "-user", "0", *chown)
        request = OneShotRequest(whole.image, command, mounts=(Mount(folder, "/mnt"),))
        if runtime.run_once(request)[0] or (search is by_the_job and _overrides_group(folder)):
            unchanged.append(folder)
    if unchanged:
        return f"files that the job wrote as root in {' and '.join(unchanged)} may still be root's"
    return None


def _overrides_group(folder: str) -> bool:
    """Tell whether new files get the folder's group, which hides who wrote them."""
    with suppress_and_log(f"look at {folder}", OSError):
        status = os.stat(folder)
        return bool(status.st_mode & stat.S_ISGID) and status.st_gid != root_job_gid()
    return False
