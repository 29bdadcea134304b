"""Makes the folders that a run mounts, and the mount points inside them."""

import os
import stat
from pathlib import Path

from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.job import CACHE_DIR, DATA_DIR, OUTPUT_DIR, Job, Mount
from launcher.plan.run import Plan

_IN_USE = ".pyg-launch-used-by-"
_MADE = ".made"
"""Ends the name where the launcher has made the mount point, and so may remove it."""


def create_folders(plan: Plan) -> None:
    """Make the folders that a plan mounts, and its mount points."""
    create_sources(plan)
    create_mount_points(plan)


def create_sources(plan: Plan) -> None:
    """Make the launcher's own folders among a plan's mounts. Raise if one of the job's is gone."""
    for mount in plan.mounts:
        if mount.target == OUTPUT_DIR:
            make_output_dir(mount.source, plan.job)
        elif mount.target in (DATA_DIR, CACHE_DIR, *plan.job.data_at):
            Path(mount.source).mkdir(parents=True, exist_ok=True)
        elif not Path(mount.source).exists():
            message = f"{mount.source} was moved or removed while the job waited"
            raise LaunchError(Exit.JOB_FILE, "job_file", message, "Launch the job from where it is now.")


def create_mount_points(plan: Plan) -> None:
    """Make, as the caller, each folder that the engine would otherwise make as root inside a mount."""
    for mount in plan.mounts:
        if point := _on_host(plan, mount.target, apart_from=mount):
            point.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(point):
                point.mkdir(exist_ok=True) if Path(mount.source).is_dir() else point.touch()
    for point in filter(None, (_on_host(plan, path) for path in plan.job.tmpfs)):
        point.mkdir(parents=True, exist_ok=True)
    if workdir := _on_host(plan, plan.job.workdir):
        if not workdir.is_dir() and any(Path(plan.job.workdir).is_relative_to(each.target) for each in plan.job.inputs):
            raise LaunchError(Exit.JOB_FILE, "job_file", f"workdir: {workdir} does not exist", "Correct `workdir`.")
        workdir.mkdir(parents=True, exist_ok=True)


def _on_host(plan: Plan, path: str, apart_from: Mount | None = None) -> Path | None:
    """Return where a path of the container lies on the host, or None where it is part of the image."""
    around = [m for m in plan.mounts if m is not apart_from and Path(path).is_relative_to(m.target)]
    mount = max(around, key=lambda m: len(m.target), default=None)
    return mount.source / Path(path).relative_to(mount.target) if mount else None


def make_output_dir(folder: str, job: Job) -> None:
    """Make a run's output folder. One that exists already keeps its permissions."""
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
        if ":" in job.user:  # The job is neither the folder's owner nor root.
            os.chmod(folder, 0o777)


def can_write_as(folder: str, user: str) -> bool:
    """Tell whether a job's `user` can write to its output folder, by the folder's mode. A new one always allows it."""
    if ":" not in user or not os.path.isdir(folder):
        return True
    (uid, gid), status = map(int, user.split(":")), os.stat(folder)
    bit = stat.S_IWUSR if uid == status.st_uid else stat.S_IWGRP if gid == status.st_gid else stat.S_IWOTH
    return uid == 0 or bool(status.st_mode & bit)


def claim_mount_points(job: Job, job_id: str) -> None:
    """Make the mount points that our own mounts need in a folder that a job mounts on /workspace, and mark them in use.

    Removing a mount point unmounts it in every container. So each job that uses one keeps an empty folder in it, which
    the mount hides and git ignores, and only the last job's `rmdir` succeeds. That holds across users and hosts.
    """
    for point in job.workspace_mount_points():
        with suppress_and_log(f"mark {point} as in use", OSError):
            names = os.listdir(point) if point.exists() else None
            if all(name.startswith(_IN_USE) for name in names or ()):
                is_ours = names is None or any(name.endswith(_MADE) for name in names)
                (point / f"{_IN_USE}{job_id}{_MADE if is_ours else ''}").mkdir(parents=True, exist_ok=True)


def release_mount_points(job: Job, job_id: str, mounted: set[str]) -> None:
    """Take the job's marks away, and remove the mount points that were made for jobs and that none uses now.

    `mounted` holds what running containers mount, since those of `docker run` leave no marks.
    """
    for point in job.workspace_mount_points():
        for mark in point.glob(f"{_IN_USE}{job_id}*"):
            with suppress_and_log(f"remove the mount point {point}", OSError):
                mark.rmdir()
                if mark.name.endswith(_MADE):
                    _remove_mount_point(point, Path(job.workspace_folder or point), mounted)


def _remove_mount_point(point: Path, workspace: Path, mounted: set[str]) -> None:
    if str(workspace) not in mounted:
        point.rmdir()
        if point.parent != workspace:  # The folder of the inputs.
            point.parent.rmdir()
