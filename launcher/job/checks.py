"""The checks of a job that look at several keys, or at the files that it names. Each raises ValueError."""

import os
import posixpath
import re
from collections.abc import Callable
from pathlib import Path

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


def _check_mounts(job: Job) -> None:
    targets = dict(_OWN_MOUNTS)
    for mount in job.mounts:
        check_mount(mount)
        if not os.path.exists(mount.source):
            raise ValueError(f"{mount.source} does not exist, or you may not see it")
        if mount.target in targets:
            raise ValueError(f"{mount.target} is already taken by {targets[mount.target]}")
        targets[mount.target] = mount.source


def _check_devices(job: Job) -> None:
    for device in job.devices:
        check_device(device)


def _check_tmpfs(job: Job) -> None:
    taken = _OWN_MOUNTS | dict.fromkeys((DATA_DIR, *job.data_at), "the dataset cache")
    taken |= {mount.target: mount.source for mount in job.mounts}
    for path in job.tmpfs:
        if path in taken:
            raise ValueError(f"{path} is already taken by {taken[path]}")
        if re.fullmatch(rf"/|/dev|/dev/nvidia.*|(/proc|/sys|{re.escape(GUARD_DIR)})(/.*)?", path):
            raise ValueError(f"the container needs what is in {path}; name a folder of its own, like /scratch")


def _check_env_file(job: Job) -> None:
    if job.env_file:
        from launcher.job import env_file

        env_file.read(job)


def _check_code(job: Job) -> None:
    if not os.path.isdir(job.code):
        raise ValueError(f"{job.code} is not a folder")


def _check_workdir(job: Job) -> None:
    inside = posixpath.relpath(job.workdir, PROJECT_DIR)
    targets = [*job.data_at, *job.tmpfs, *(mount.target for mount in job.mounts)]
    mounted = any(Path(job.workdir).is_relative_to(target) for target in targets)
    if not inside.startswith("..") and not mounted and not os.path.isdir(Path(job.code, inside)):
        raise ValueError(f"{job.code} has no folder {inside}")


def _check_command(job: Job) -> None:
    for each in job.for_each_command():
        check_command(replace(each, command=command_of(each)))
        check_format(each.command, each)


def _check_env(job: Job) -> None:
    for name, value in job.env.items():
        if name in job.secrets:
            raise ValueError(f"{name} is also listed under secrets")
        check_placeholders(value, job.sweep)


def _check_shm_size(job: Job) -> None:
    if job.shm_size_mib and job.ipc == "host":
        raise ValueError("has no effect with the host's IPC; add `ipc: private`")


def _check_prepare(job: Job) -> None:
    if job.prepare and "${{" in "".join([*job.prepare.command, *job.prepare.variables(job.env).values()]):
        raise ValueError("runs once for all runs, so it cannot use ${{ … }}")
    if job.prepare:
        check_format(job.prepare.command, job)


def _check_parallel(job: Job) -> None:
    if job.parallel and not job.sweep:
        raise ValueError("limits the runs of a sweep, and this job has none")


def _check_samples(job: Job) -> None:
    if job.samples and not job.ranges:
        raise ValueError("counts the draws from ranges like {min: 0.1, max: 0.5}, and the sweep has none")


def _check_data_at(job: Job) -> None:
    for place in job.data_at:
        if hidden := next((own for own in _OWN_MOUNTS if Path(own).is_relative_to(place)), None):
            raise ValueError(f"the cache at {place} would hide {hidden}; name a folder of its own, like data")
        if any(mount.target == place for mount in job.mounts):
            raise ValueError(f"{place} is already taken by one of the job's mounts")
        if (point := job.on_host(place)) and (file := next(filter(os.path.isfile, (point, *point.parents)), None)):
            raise ValueError(f"{file} is a file")


def _check_pip(job: Job) -> None:
    for name in (name for line in job.pip for name in re.findall(r"\$\{(\w+)\}", line)):
        if name in job.env:
            raise ValueError(f"a build does not get ${{{name}}} from env; write its value, or list it under secrets")


def _check_metrics(job: Job) -> None:
    if isinstance(job.metrics, str):
        check_placeholders(job.metrics, job.sweep)


def _check_ports(job: Job) -> None:
    fixed = [port for port in job.ports if port.host]
    if job.ports and job.network == "none":
        raise ValueError("need a network, and the job has `network: none`")
    if job.network == "host" and any(port.host != port.container for port in fixed):
        raise ValueError("with `network: host` a port keeps its number")
    if fixed and job.grid_size > 1 and job.parallel != 1:
        raise ValueError(
            f"the runs cannot all have port {fixed[0].host}; write {fixed[0].container} for a free one each"
        )


CHECKS: dict[str, Callable[[Job], None]] = {
    "code": _check_code,
    "mounts": _check_mounts,
    "devices": _check_devices,
    "tmpfs": _check_tmpfs,
    "env_file": _check_env_file,
    "workdir": _check_workdir,
    "name": lambda job: check_placeholders(job.name, job.sweep),
    "command": _check_command,
    "env": _check_env,
    "shm_size": _check_shm_size,
    "prepare": _check_prepare,
    "parallel": _check_parallel,
    "samples": _check_samples,
    "data_at": _check_data_at,
    "pip": _check_pip,
    "metrics": _check_metrics,
    "ports": _check_ports,
}
"""By the key at whose line a failure is reported."""
