"""The site's rules as they stand now, for a process that read its settings days ago."""

from launcher.errors import LaunchError, suppress_and_log
from launcher.settings.files import stamp
from launcher.settings.values import Settings
from launcher.values import replace


class Site:
    """Settings that follow changes to the site's files."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def now(self) -> Settings:
        """Return the settings with the site's current rules. A file with a mistake in it changes nothing."""
        settings = self._settings
        if (latest := stamp(settings.site_file)) != settings.site_stamp:
            # YAML is slow to load, and by now may have been uninstalled.
            with suppress_and_log("read the site's settings again", LaunchError, ImportError):
                from launcher.settings.load import site_rules

                settings = replace(settings, **site_rules(settings.site_file))
            self._settings = settings = replace(settings, site_stamp=latest)
        return settings
