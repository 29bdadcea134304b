"""Short helper containers: one gives a root job's files to the caller, one shows that a GPU arrives."""

import math
import os
import stat
import time
from dataclasses import replace

from launcher.errors import Exit, LaunchError, TransientError, suppress_and_log
from launcher.host import Gpu
from launcher.job import Mount
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record
from launcher.runtime.interface import Runtime
from launcher.runtime.request import OneShotRequest, root_job_gid

_THEN_CARDS = "--cards--"
_LIST_DEVICES = f"ls /dev; echo {_THEN_CARDS}; ! command -v nvidia-smi >/dev/null || nvidia-smi -L"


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
        request = OneShotRequest(whole.image, command, as_root=True, mounts=(Mount(folder, "/mnt"),))
        if runtime.run_once(request)[0] or (search is by_the_job and _overrides_group(folder)):
            unchanged.append(folder)
    if unchanged:
        return f"files that the job wrote as root in {' and '.join(unchanged)} may still be root's"
    return None


def prove_gpu(runtime: Runtime, image: str, gpu: Gpu) -> None:
    """Raise unless that card arrives in a container. An engine may accept a request for it, and do nothing."""
    plain = OneShotRequest(image, ("sh", "-c", _LIST_DEVICES), as_root=True)
    while True:
        access = runtime.gpu_access()
        try:
            code, listed = runtime.run_once(replace(plain, gpus=access.request([gpu.uuid], {gpu.uuid: gpu.number})))
            break
        except TransientError:
            if runtime.gpu_access() == access:
                raise
    devices, _, cards = listed.partition(_THEN_CARDS)
    if set(devices.split()) <= set(runtime.run_once(plain)[1].split()):
        problem = "no device was added to it"
    elif cards.strip() and (code or gpu.uuid not in cards):
        problem = f"nvidia-smi says there: {cards.strip()[:200]}"
    else:
        return
    message = (
        f"the engine accepts {access.method.value}, but GPU {gpu.number} does not arrive in a container: {problem}"
    )
    hint = (
        "Check the NVIDIA Container Toolkit. Under CDI, `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`."
    )
    raise LaunchError(Exit.UNAVAILABLE, "toolkit_missing", message, hint)


def _overrides_group(folder: str) -> bool:
    """Tell whether new files get the folder's group, which hides who wrote them."""
    with suppress_and_log(f"look at {folder}", OSError):
        status = os.stat(folder)
        return bool(status.st_mode & stat.S_ISGID) and status.st_gid != root_job_gid()
    return False
