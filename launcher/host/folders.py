"""Removes folders that are no longer needed."""

import os
import shutil

from launcher.errors import logger


def remove_tree(folder: os.PathLike[str]) -> None:
    """Remove as much of a folder as can be removed, and log it if something stays."""
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.lexists(folder):
        logger.info("cannot remove all of %s", folder)
