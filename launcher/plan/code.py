"""The job's code as git sees it: which commit it is, and a copy that later edits cannot reach."""

import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from launcher.errors import Exit, LaunchError
from launcher.units import format_size

MAX_SNAPSHOT_MIB = 2048
CHANGED = "the code changed while the job waited; `snapshot: true` prevents that"

_ENTRIES_TO_SEARCH = 1000


@dataclass(frozen=True)
class Revision:
    commit: str | None
    dirty: bool | None
    """None outside a git repository."""
    edits: int
    """Changes whenever a tracked file or a script is saved."""

    def differs_from(self, before: "Revision") -> bool:
        """Not by `dirty`, which other jobs' outputs change, nor by a commit that is unknown where git is missing."""
        return self.edits != before.edits or self.commit not in (before.commit, None)


def revision(folder: str) -> Revision:
    root = next((path for path in (Path(folder), *Path(folder).parents) if os.path.exists(path / ".git")), None)
    status = root and _git(folder, "status", "--porcelain=v2", "--branch", "--no-renames", "-z", "--", ".")
    if not root or not status:
        return Revision(None, None, _last_saved(_scripts(folder)))
    commit = next(line for line in status if line.startswith("# branch.oid")).split()[-1]
    modified = [str(root / line.split(" ", 8)[8]) for line in status if line.startswith("1 ")]
    dirty = any(not line.startswith("#") for line in status)
    return Revision(None if commit == "(initial)" else commit, dirty, _last_saved([*modified, *_scripts(folder)]))


def _scripts(folder: str) -> list[str]:
    """Those nearest the top: the folder may be a whole home, or hold a dataset."""
    scripts, folders, budget = [], [folder], _ENTRIES_TO_SEARCH
    for each in folders:
        with suppress(OSError), os.scandir(each) as entries:
            for entry in islice(entries, budget):
                budget -= 1
                if entry.name.endswith((".py", ".sh")):
                    scripts.append(entry.path)
                elif entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                    folders.append(entry.path)
    return scripts


def _last_saved(files: list[str]) -> int:
    latest = 0
    for file in files:
        with suppress(OSError):
            latest = max(latest, os.lstat(file).st_mtime_ns)
    return latest


def snapshot(folder: str, copy: Path) -> None:
    """Copy the tracked and the unignored files, those of submodules too."""
    files = _files(Path(folder))
    if not files:
        message = f"git ignores all of {folder}, so a snapshot would be empty"
        raise LaunchError(Exit.JOB_FILE, "snapshot", message, "Drop `snapshot`, or change .gitignore.")
    mib = sum(file.lstat().st_size for file in files) / 2**20
    if mib > MAX_SNAPSHOT_MIB:
        raise LaunchError(
            Exit.JOB_FILE,
            "snapshot",
            f"a snapshot of {folder} takes {format_size(mib)}; the limit is {format_size(MAX_SNAPSHOT_MIB)}",
            "Add data and checkpoints to .gitignore, and reach them through `mounts`.",
        )
    copy.mkdir(parents=True)
    for file in files:
        target = copy / file.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(file, target, follow_symlinks=False)


def _files(folder: Path) -> list[Path]:
    names = _git(str(folder), "ls-files", "--cached", "--others", "--exclude-standard", "-z")
    if names is None:
        raise LaunchError(
            Exit.JOB_FILE,
            "snapshot",
            f"snapshot needs git and a repository, and git finds none at {folder}",
            "Run `git init` there, or drop `snapshot`.",
        )
    files: list[Path] = []
    for path in (folder / name for name in dict.fromkeys(names)):
        if path.is_symlink() or path.is_file():
            files.append(path)
        elif (path / ".git").exists():
            files += _files(path)
    return files


def _git(folder: str, *arguments: str) -> list[str] | None:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return [os.fsdecode(entry) for entry in done.stdout.split(b"\0") if entry]
