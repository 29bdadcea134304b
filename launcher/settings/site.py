"""The site's rules as they stand now, for a process that read its settings days ago."""

import os
from contextlib import suppress
from dataclasses import replace

from launcher.errors import LaunchError
from launcher.settings import Settings


def saved_at(file: str) -> int:
    with suppress(OSError):
        return os.stat(file).st_mtime_ns
    return 0


class Site:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def now(self) -> Settings:
        """A file with a slip in it changes nothing, and neither does one that we can no longer load a reader for."""
        settings = self._settings
        if (moment := saved_at(settings.site_file)) != settings.site_saved_at:
            with suppress(LaunchError, ImportError):
                from launcher.settings.load import site_rules

                settings = replace(settings, **site_rules(settings.site_file))
            self._settings = settings = replace(settings, site_saved_at=moment)
        return settings
