"""The checks of a job that look at several keys, or at the files that it names."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.chosen_host import is_elsewhere
from launcher.job.command import check_command, check_placeholders, command_of
from launcher.job.container import check_device, check_mount
from launcher.job.definition import CACHE_DIR, DATA_DIR, GUARD_DIR, OUTPUT_DIR, PROJECT_DIR, Job
from launcher.job.scripts import check_format
from launcher.values import replace

_OWN_MOUNTS = {
    PROJECT_DIR: "the code; set `code` instead",
    OUTPUT_DIR: "the output; use --output instead",
    CACHE_DIR: "the launcher's caches",
    GUARD_DIR: "the launcher's guard",
}


class InvalidKeyError(Exception):
    """A fault in a job, with the key at whose line it is reported."""

    def __init__(self, key: str, cause: str, hint: str = "") -> None:
        super().__init__(cause)
        self.key = key
        self.hint = hint


@contextmanager
def checking(key: str, hint: str = "") -> Iterator[None]:
    """Blame a key for a ValueError in the block."""
    try:
        yield
    except ValueError as error:
        raise InvalidKeyError(key, str(error), hint) from None


def check(job: Job) -> None:
    """Raise InvalidKeyError for the first fault of a job that has just been read."""
    check_files(job)
    texts = [("name", job.name), *(("env", value) for value in job.env.values()), ("metrics", job.metrics)]
    for key, text in texts:
        with checking(key):
            check_placeholders(text if isinstance(text, str) else "", job.sweep)
    if faults := [*_folder_faults(job), *_sweep_faults(job), *_conflicts(job)]:
        raise InvalidKeyError(*faults[0])
    if job.prepare:
        with checking("prepare"):
            check_format(job.prepare.command, job)


def check_files(job: Job) -> None:
    """Check what can change after a job was read: the files that it names, and the mounts, to which settings add."""
    if not os.path.isdir(job.code):
        raise InvalidKeyError("code", f"{job.code} is not a folder")
    taken = dict(_OWN_MOUNTS)
    for mount in () if is_elsewhere() else job.mounts:  # The host checks its own.
        with checking("mounts"):
            check_mount(mount)
        if mount.target in taken:
            raise InvalidKeyError("mounts", f"{mount.target} is already taken by {taken[mount.target]}")
        taken[mount.target] = mount.source
    taken = dict.fromkeys((DATA_DIR, *job.data_at), "the dataset cache") | taken
    if path := next((path for path in job.tmpfs if path in taken), None):
        raise InvalidKeyError("tmpfs", f"{path} is already taken by {taken[path]}")
    with checking("devices"):
        for device in () if is_elsewhere() else job.devices:
            check_device(device)
    if job.env_file:
        from launcher.job import env_file

        env_file.read_for_run(job)
    with checking("command"):
        for each in job.for_each_command():
            check_command(replace(each, command=command_of(each)))
            check_format(each.command, each)


def _folder_faults(job: Job) -> Iterator[tuple[str, str]]:
    inside = posixpath.relpath(job.workdir, PROJECT_DIR)
    targets = [mount.target for mount in job.mounts]
    is_mounted = any(map(Path(job.workdir).is_relative_to, (*job.data_at, *job.tmpfs, *targets)))
    if not inside.startswith("..") and not is_mounted and not os.path.isdir(Path(job.code, inside)):
        yield "workdir", f"{job.code} has no folder {inside}"
    for path in job.tmpfs:
        if re.fullmatch(rf"/|/dev|/dev/nvidia.*|(/proc|/sys|{re.escape(GUARD_DIR)})(/.*)?", path):
            yield "tmpfs", f"the container needs what is in {path}; name a folder of its own, like /scratch"
    for place in job.data_at:
        if hidden := next((own for own in _OWN_MOUNTS if Path(own).is_relative_to(place)), None):
            yield "data_at", f"the cache at {place} would hide {hidden}; name a folder of its own, like data"
        if place in targets:
            yield "data_at", f"{place} is already taken by one of the job's mounts"
        if (point := job.on_host(place)) and (file := next(filter(os.path.isfile, (point, *point.parents)), None)):
            yield "data_at", f"{file} is a file"


def _sweep_faults(job: Job) -> Iterator[tuple[str, str]]:
    if job.parallel and not job.sweep:
        yield "parallel", "limits the runs of a sweep, and this job has none"
    if job.samples and not job.ranges:
        yield "samples", "counts the draws from ranges like {min: 0.1, max: 0.5}, and the sweep has none"
    key = "prune" if job.prune else "search"
    if (job.prune or job.search) and not job.searched:
        yield key, "needs a parameter to draw, like {min: 0.1, max: 0.5}, or with `search` {values: [64, 256]}"
    if (job.prune or job.search == "tpe") and not job.objective:
        yield key, "needs an objective, to know what better means; add `objective: {max: val}`"


def _conflicts(job: Job) -> Iterator[tuple[str, str]]:
    """Yield each key that does not go with another, and why."""
    for name in job.env:
        if name in job.secrets:
            yield "env", f"{name} is also listed under secrets"
        if any(f"${{{name}}}" in line for line in job.pip):
            yield "pip", f"a build does not get ${{{name}}} from env; write its value, or list it under secrets"
    if job.shm_size_mib and job.ipc == "host":
        yield "shm_size", "has no effect with the host's IPC; add `ipc: private`"
    if job.prepare and "${{" in "".join([*job.prepare.command, *job.prepare.variables(job.env).values()]):
        yield "prepare", "runs once for all runs, so it cannot use ${{ … }}"
    if job.ports and job.network == "none":
        yield "ports", "need a network, and the job has `network: none`"
    for port in (port for port in job.ports if port.host):
        if job.network == "host" and port.host != port.container:
            yield "ports", "with `network: host` a port keeps its number"
        if job.grid_size > 1 and job.parallel != 1:
            yield "ports", f"the runs cannot all have port {port.host}; write {port.container} for a free one each"
