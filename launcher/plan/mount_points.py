"""The mount points that the launcher's own mounts need in a folder that a job mounts on /workspace.

Removing a mount point unmounts it in every container. So each job that uses one keeps an empty folder in it, which
the mount hides and git ignores, and only the last job's `rmdir` succeeds. That holds across users and hosts.
"""

import os
from pathlib import Path

from launcher.errors import suppress_and_log
from launcher.job import Job

_IN_USE = ".pyg-launch-used-by-"
_MADE = ".made"
"""Ends the name where the launcher has made the mount point, and so may remove it."""


def claim(job: Job, job_id: str) -> None:
    """Make the job's mount points, and mark them as in use."""
    for point in job.workspace_mount_points():
        with suppress_and_log(f"mark {point} as in use", OSError):
            names = os.listdir(point) if point.exists() else None
            if all(name.startswith(_IN_USE) for name in names or ()):
                is_ours = names is None or any(name.endswith(_MADE) for name in names)
                (point / f"{_IN_USE}{job_id}{_MADE * is_ours}").mkdir(parents=True, exist_ok=True)


def release(job: Job, job_id: str, mounted: set[str]) -> None:
    """Take the job's marks away, and remove the mount points that were made for jobs and that none uses now.

    `mounted` holds what running containers mount, since those of `docker run` leave no marks.
    """
    for point in job.workspace_mount_points():
        for mark in point.glob(f"{_IN_USE}{job_id}*"):
            with suppress_and_log(f"remove the mount point {point}", OSError):
                mark.rmdir()
                if mark.name.endswith(_MADE):
                    _remove(point, Path(job.workspace_folder or point), mounted)


def _remove(point: Path, workspace: Path, mounted: set[str]) -> None:
    if str(workspace) not in mounted:
        point.rmdir()
        if point.parent != workspace:  # The folder of the inputs.
            point.parent.rmdir()
