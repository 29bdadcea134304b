"""An image of a job's packages. Its name tells what it is made of, so it is built only if the engine lacks it."""

import os
from collections.abc import Callable
from typing import NamedTuple

from launcher.runtime.interface import BuildRequest


class Recipe(NamedTuple):
    """How to build an image."""

    name: str
    base: "Recipe | str"
    """The image to build first, or the id of one that is here."""
    request_on: Callable[[str], BuildRequest]
    """Takes the name of the image to start from. It may take long, so it is called only for a build."""
    doing: str
    family: str = ""
    """The same for images that differ only in their lines, so that one can be built on another. Empty for a project."""
    lines: frozenset[str] = frozenset()
    """A fingerprint of each line, since a URL may hold a token."""


def image_name(repository: str, fingerprint: str) -> str:
    """Name an image for the caller. Users who build the same one share its layers, and each removes only their name."""
    return f"{repository}:{fingerprint}-{os.getuid()}"
