"""Tells one boot of this machine from the next."""

from pathlib import Path

from launcher.errors import suppress_and_log


def boot_id() -> str | None:
    """Return the kernel's random id of this boot, or None where it is hidden."""
    with suppress_and_log("read the boot id", OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None
