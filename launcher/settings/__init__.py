"""The site's and the user's settings."""

from launcher.settings.model import Settings

__all__ = ["Settings"]
