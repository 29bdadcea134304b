"""The site's and the user's settings."""

from launcher.settings.values import ALL_GPUS, Drain, Settings

__all__ = ["ALL_GPUS", "Drain", "Settings"]
