"""Where the kernel can lay a view's folder over its project."""

import os
import re
from pathlib import Path

_LOWER_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "tmpfs", "zfs", "f2fs", "overlay")
"""Local ones: the engine reads the project as root, which an NFS server does not let in."""
_UPPER_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "tmpfs", "f2fs")
_FIRST_KERNEL = (5, 8)
"""From which any user may make the mark that hides a file."""


def mount_table() -> dict[str, str]:
    """Return the type of the file system on each of this machine's mount points."""
    table = {}
    for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).split("\n")[:-1]:
        _, point, kind, *_ = line.split(" ")
        table[re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point)] = kind
    return table


def is_possible(project: str, view: str, mounts: dict[str, str], kernel: str) -> bool:
    """Tell whether these two folders, given by their real paths, can form an overlay on that release of Linux."""

    def file_system(path: str) -> str | None:
        return next((mounts[str(each)] for each in (Path(path), *Path(path).parents) if str(each) in mounts), None)

    return (
        tuple(map(int, re.findall(r"\d+", kernel)[:2])) >= _FIRST_KERNEL
        and not re.search(r'[,:\\"]', project + view)
        and not Path(view).is_relative_to(project)
        and file_system(project) in _LOWER_FILE_SYSTEMS
        and file_system(view) in _UPPER_FILE_SYSTEMS
    )


def options(project: str, view: str, work: str) -> str:
    """Return the mount's options. Without the last three, a file of the view may lack its content."""
    return f"lowerdir={project},upperdir={view},workdir={work},index=off,metacopy=off,redirect_dir=off"
