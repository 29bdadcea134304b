"""An image that is built for a job. Its name tells what it is made of, so it is built only if the engine lacks it."""

import os
from collections.abc import Callable
from typing import NamedTuple

from launcher.runtime.interface import BuildRequest


class Addition(NamedTuple):
    """How to build an image on top of an earlier one that has some of its packages."""

    family: str
    """The same for images that differ only in which packages they ask for."""
    lines: frozenset[str]
    """A fingerprint of each line, since a URL may hold a token."""
    request_on: Callable[[str], BuildRequest]
    """Takes the id of the earlier image."""


class Recipe(NamedTuple):
    """How to build an image, and what to say about it."""

    name: str
    request: Callable[[], BuildRequest]
    """It may take long, so it is called only for a build."""
    doing: str
    hint: Callable[[str], str]
    """Says what to do about a build that has failed with this output."""
    shown: str | tuple[str, ...]
    """How the lines of the build's output start that are worth keeping on the screen."""
    base: "Recipe | None" = None
    """The image to build first."""
    addition: Addition | None = None


def image_name(repository: str, fingerprint: str) -> str:
    """Name an image for the caller. Users who build the same one share its layers, and each removes only their name."""
    return f"{repository}:{fingerprint}-{os.getuid()}"
