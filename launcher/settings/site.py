"""The site's rules as they stand now, for a process that read its settings days ago."""

import os
from contextlib import suppress
from dataclasses import replace

from launcher.errors import LaunchError
from launcher.settings.model import Settings


def stamp(file: str) -> tuple[int, int]:
    """Changes with the file's text, and with who may read it."""
    with suppress(OSError):
        status = os.stat(file)
        return status.st_mtime_ns, status.st_ctime_ns
    return 0, 0


class Site:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def now(self) -> Settings:
        """A file with a slip in it changes nothing."""
        settings = self._settings
        if (latest := stamp(settings.site_file)) != settings.site_stamp:
            with suppress(LaunchError, ImportError):  # YAML is slow to load, and by now may have been uninstalled.
                from launcher.settings.load import site_rules

                settings = replace(settings, **site_rules(settings.site_file))
            self._settings = settings = replace(settings, site_stamp=latest)
        return settings
