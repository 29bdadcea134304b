"""Reads and changes the file of drains. Whoever may write the site's settings may do that."""

import fcntl
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from launcher.errors import Exit, LaunchError, logger
from launcher.host.files import atomic_write
from launcher.settings.files import drains_file, exists, site_files, unreadable
from launcher.settings.values import Drain


def read_drains(site_file: str) -> tuple[Drain, ...]:
    """Return the drains, ended ones too. The site's come last, so that they count as the latest."""
    return tuple(drain for file in site_files(site_file) for drain in _read(drains_file(file)))


def _read(file: Path) -> tuple[Drain, ...]:
    """Return one file's drains. A damaged file holds none, so that `launch drain` can replace it."""
    try:
        return msgspec.json.decode(file.read_bytes(), type=tuple[Drain, ...]) if exists(file) else ()
    except OSError as error:
        raise unreadable(error) from None
    except msgspec.MsgspecError as error:
        logger.warning("cannot read %s: %s", file, error)
        return ()


def change_drains(site_file: str, change: Callable[[list[Drain]], Iterable[Drain]]) -> list[Drain]:
    """Replace the drains beside this file by what `change` makes of them, under a lock. Return all that hold."""
    file = drains_file(Path(site_file))
    try:
        if os.path.exists(site_file) and not (os.path.isfile(site_file) and os.access(site_file, os.W_OK)):
            raise PermissionError(0, "Permission denied", site_file)
        if not file.parent.exists():
            file.parent.mkdir(parents=True)
            file.parent.chmod(0o755)
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            _write(file, list(change(_holding(_read(file)))))
            return _holding(read_drains(site_file))
        finally:
            os.close(folder)
    except OSError as error:
        message = f"draining takes write access to {site_file} and its folder: {error.strerror}"
        raise LaunchError(Exit.UNAVAILABLE, "not_admin", message, "Ask the admin of this host.") from None


def _holding(drains: Iterable[Drain]) -> list[Drain]:
    return [each for each in drains if each.holds_at(time.time())]


def _write(file: Path, drains: list[Drain]) -> None:
    if not drains:
        file.unlink(missing_ok=True)
        return
    with atomic_write(file) as stream:
        os.fchmod(stream.fileno(), 0o644)
        stream.write(msgspec.json.format(msgspec.json.encode(drains)) + b"\n")
