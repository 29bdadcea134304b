"""What git knows of a project."""

import os
import subprocess
from pathlib import Path

from msgspec import Struct

from launcher.errors import Exit, LaunchError, logger
from launcher.project import storage
from launcher.timing import notice_if_slow

SENT_STATUS = "git.json"

_STATUS_TIMEOUT_S = 20.0
_LISTING_TIMEOUT_S = 120.0


class GitStatus(Struct, frozen=True):
    """A folder's state in git. Outside a repository every field has its default."""

    commit: str | None = None
    dirty: bool | None = None
    ignored_folders: frozenset[str] = frozenset()
    problem: str | None = None
    """A warning, if git did not answer."""


def status(folder: str) -> GitStatus:
    """Ask git about a folder."""
    real = Path(os.path.realpath(folder))
    root = next((path for path in (real, *real.parents) if os.path.exists(path / ".git")), None)
    options = ("--porcelain=v2", "--branch", "--no-renames", "--untracked-files=normal", "--ignored=matching", "-z")
    try:
        lines = root and _git(folder, ("status", *options, "--", "."), _STATUS_TIMEOUT_S)
    except LaunchError as error:
        return GitStatus(problem=f"{error}, so the code's commit is not recorded")
    if not root or not lines:
        return GitStatus()
    commit = next(line for line in lines if line.startswith("# branch.oid")).split()[-1]
    ignored = (os.path.relpath(root / line[2:], real) for line in lines if line[0] == "!" and line[-1] == "/")
    dirty = any(line[0] not in "#!" for line in lines)
    return GitStatus(None if commit == "(initial)" else commit, dirty, frozenset(ignored))


def sent_status(project: str) -> GitStatus:
    """Return what git said of a project on the machine that has sent it here."""
    return storage.load(Path(project).with_name(SENT_STATUS), GitStatus) or GitStatus()


def ignored_by_git(folder: Path) -> list[str]:
    """Return the paths that git ignores in a folder. Outside a repository there is nothing."""
    arguments = ("ls-files", "--others", "--ignored", "--exclude-standard", "--directory", "-z")
    names = _git(str(folder), arguments, _LISTING_TIMEOUT_S) or ()
    return [name.rstrip("/") for name in names if name != "./"]


def list_files(folder: str, *which: str) -> list[str] | None:
    """Return the paths that `git ls-files` lists with these options, or None outside a repository."""
    names = _git(folder, ("ls-files", *which, "-z"), _LISTING_TIMEOUT_S)
    return None if names is None else [name.rstrip("/") for name in names]


def _git(folder: str, arguments: tuple[str, ...], timeout: float) -> list[str] | None:
    """Return the entries that git prints, or None if it fails. Raise if it takes too long."""
    command = ["git", "--no-optional-locks", "-C", folder, *arguments]
    try:
        with notice_if_slow(f"`git {arguments[0]}` in {folder}"):
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        message = f"`git {arguments[0]}` in {folder} gave no answer within {timeout:g}s"
        raise LaunchError(Exit.UNAVAILABLE, "snapshot", message, "Add large folders to .gitignore.") from None
    except (OSError, subprocess.CalledProcessError) as error:
        logger.info("cannot ask git about %s: %s", folder, error)
        return None
    return [os.fsdecode(entry) for entry in done.stdout.split(b"\0") if entry]
