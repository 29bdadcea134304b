"""Which files hold settings, and whether they have changed."""

import os
from functools import lru_cache
from pathlib import Path

from launcher.errors import Exit, LaunchError, suppress_and_log

SITE_FILE = Path("/etc/pyg-launch/config.yaml")


def site_files(site_file: str) -> list[Path]:
    """Return the main files that may set rules: that of `LAUNCH_CONFIG`, if any, and then the site's, which wins."""
    return list(dict.fromkeys([Path(site_file), SITE_FILE]))


def exists(path: Path) -> bool:
    """Tell whether a file, a folder or a link is there. Raise OSError if that cannot be told."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def unreadable(error: OSError) -> LaunchError:
    """Build the error for settings that may be there and cannot be read."""
    hint = f"Make it readable. For the site's settings, the admin runs `chmod -R a+rX {SITE_FILE.parent}`."
    message = f"{error.filename}: cannot be read: {error.strerror}"
    return LaunchError(Exit.JOB_FILE, "settings", message, hint)


def with_drop_ins(file: Path) -> list[Path]:
    """Return the file, if it exists, and then those in `config.d` beside it. Raise LaunchError if they are hidden."""
    try:
        found = [file] if exists(file) else []
        names = os.listdir(folder) if exists(folder := _drop_in_folder(file)) else []
    except OSError as error:
        raise unreadable(error) from None
    return found + sorted(folder / name for name in names if name.endswith(".yaml") and name[0] != ".")


@lru_cache  # Every sample of a running job looks for these files, and making a path costs more than that.
def _drop_in_folder(file: Path) -> Path:
    return file.parent / "config.d"


@lru_cache
def drains_file(site_file: Path) -> Path:
    """Return the file beside the site's in which the drains are stored."""
    return site_file.with_name(f"{site_file.stem}.drains.json")


def stamp(site_file: str) -> tuple[int, int]:
    """Return a value that changes with the site's files, their drop-ins and drains, and with who may read them."""
    modified = changed = 0
    for file in site_files(site_file) if site_file else ():
        with suppress_and_log(f"look at {file} and the files beside it", OSError, LaunchError):
            for status in map(os.stat, [*with_drop_ins(file), *filter(exists, [drains_file(file)])]):
                modified, changed = modified + status.st_mtime_ns, changed + status.st_ctime_ns
    return modified % 2**63, changed % 2**63
