"""The names of this machine's users, and the id of its boot."""

import os
import pwd
from functools import cache
from pathlib import Path

from launcher.errors import suppress_and_log


def caller() -> str:
    """Return the name of the user who runs this process."""
    return user_name(os.getuid())


@cache
def user_name(uid: int) -> str:
    """Return a user's name, or the number where the system has no name for it."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # As in many containers.
        return str(uid)


def boot_id() -> str | None:
    """Return the kernel's random id of this boot, or None where it is hidden."""
    with suppress_and_log("read the boot id", OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None
