"""Short helper containers: one gives a root job's files to the caller, one tries a GPU."""

import math
import os
import stat
import time

from launcher.errors import suppress_and_log
from launcher.job import Mount
from launcher.runs.record import Record
from launcher.runtime.interface import Runtime
from launcher.runtime.request import OneShotRequest, root_job_gid


def chown_outputs(runtime: Runtime, record: Record, own_folder: os.PathLike[str]) -> str | None:
    """Give the caller what a `user: root` job wrote, or they could not even delete it. Return a warning, if any.

    In the run's `own_folder`, that is whatever root owns. Elsewhere others may write too, so it is only what is new
    and has the job's group.
    """
    if os.getuid() == 0 or runtime.traits().rootless:
        return None
    minutes = math.ceil((time.time() - record.submitted_at) / 60) + 1
    by_the_job = ("-mindepth", "1", "-group", str(root_job_gid()), "-mmin", f"-{minutes}")
    chown = ("-exec", "chown", "-h", f"{os.getuid()}:{os.getgid()}", "{}", "+")
    unchanged = []
    for folder in dict.fromkeys([record.output_dir, record.code_dir]):
        is_own = folder.startswith(f"{os.fspath(own_folder)}/")
        command = ("find", "/mnt", "-xdev", *(() if is_own else by_the_job), "-user", "0", *chown)
        request = OneShotRequest(record.image, command, as_root=True, mounts=(Mount(folder, "/mnt"),))
        if runtime.run_once(request) or (not is_own and _overrides_group(folder)):
            unchanged.append(folder)
    if unchanged:
        return f"files that the job wrote as root in {' and '.join(unchanged)} may still be root's"
    return None


def try_gpu(runtime: Runtime, image: str, uuid: str) -> None:
    """Raise if the engine cannot give a container that card, which only a start can tell."""
    runtime.run_once(OneShotRequest(image, ("true",), gpus=(uuid,)))


def _overrides_group(folder: str) -> bool:
    """Tell whether new files get the folder's group, which hides who wrote them."""
    with suppress_and_log(f"look at {folder}", OSError):
        status = os.stat(folder)
        return bool(status.st_mode & stat.S_ISGID) and status.st_gid != root_job_gid()
    return False
