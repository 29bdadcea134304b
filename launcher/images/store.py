"""The images that have been built for the caller, each with a file that tells when a job last asked for it."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.host.files import file_lock
from launcher.images import fetch, pip_failures
from launcher.images.installer import START_AFRESH
from launcher.job import BUILT_IMAGE
from launcher.runs.log import LogWriter
from launcher.runs.paths import built_images_dir
from launcher.runtime.docker import Runtime
from launcher.runtime.interface import BuildRequest, LocalImage

_SHOWN = ("Successfully installed", "Extension ")
_MAX_DEPTH = 8
"""Each addition has two layers, Docker allows 125, and NGC's images have many of their own."""


class Recipe(NamedTuple):
    """How to build an image of packages. Its name tells what it is made of, so it is built only if it is missing."""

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


class _Contents(msgspec.Struct):
    """What the file of an image of packages says of it, as in `Recipe`."""

    family: str
    lines: frozenset[str]
    depth: int
    """On how many earlier images of packages it is built."""


class BuiltImages:
    """Builds each image once, however many jobs want it at once, and removes only those that it has built."""

    def __init__(self, runtime: Runtime, state_dir: str) -> None:
        self._runtime = runtime
        self._folder = built_images_dir(state_dir)

    def build(self, request: BuildRequest, hint: str, log: LogWriter) -> tuple[str, LocalImage]:
        """Build a job's Dockerfile. Return the image with its name, which follows from its id."""
        draft = image_name(BUILT_IMAGE, f"new-{os.urandom(8).hex()}")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file(draft).touch()  # So that `launch clean` finds the image if we do not get to rename it.
        try:
            image = fetch.build(self._runtime, draft, request, log, lambda _: hint)
        except LaunchError:
            self._file(draft).unlink(missing_ok=True)
            raise
        name = image_name(BUILT_IMAGE, _short_id(image))
        with file_lock(self._file(name)):
            self._file(name).touch()
            self._runtime.name_image(image.id, name)
            self._runtime.remove_image(draft)
        self._file(draft).unlink(missing_ok=True)
        return name, image

    def ensure(self, recipe: Recipe, log: LogWriter) -> LocalImage:
        """Return the recipe's image, after building it if the engine lacks it."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with file_lock(self._file(recipe.name), lambda: log.say(f"another job is {recipe.doing}")):
            for each in (recipe, recipe.base):
                if isinstance(each, Recipe):
                    self._file(each.name).touch()
            if image := self._runtime.find_image(recipe.name):
                return image
            try:
                base_id = self.ensure(recipe.base, log).id if isinstance(recipe.base, Recipe) else recipe.base
                log.say(f"{recipe.doing} into {recipe.name}; later runs reuse it")
                image, depth = self._add_to_earlier(recipe, log) or (self._install(recipe, base_id, log), 0)
            except LaunchError:
                self._file(recipe.name).unlink(missing_ok=True)
                raise
            if recipe.family:
                self._file(recipe.name).write_bytes(msgspec.json.encode(_Contents(recipe.family, recipe.lines, depth)))
            return image

    def _install(self, recipe: Recipe, base_id: str, log: LogWriter) -> LocalImage:
        request = recipe.request_on(self._name_of(base_id))
        return fetch.build(self._runtime, recipe.name, request, log, pip_failures.hint_for, _SHOWN)

    def _name_of(self, image_id: str) -> str:
        """Return a name of an image, and give it one if need be. BuildKit takes no id behind FROM."""
        if not (image := self._runtime.find_image(image_id)):
            raise LaunchError(Exit.UNAVAILABLE, "build", "the job's image has been removed", "Launch the job again.")
        if image.names:
            return min(image.names)  # A draft's name, which does not last, sorts behind the final one.
        self._runtime.name_image(image.id, name := f"pyg-launch-base:{_short_id(image)}")
        return name

    def _add_to_earlier(self, recipe: Recipe, log: LogWriter) -> tuple[LocalImage, int] | None:
        """Build on an earlier image that has some of the packages, if that works. Return the image and its depth."""
        if not (found := self._nearest(recipe)):
            return None
        earlier, depth = found
        try:
            return self._install(recipe, earlier.id, log), depth + 1
        except LaunchError as error:
            reason = re.search(f"{START_AFRESH}: (.*)", error.message)
            if not reason and self._runtime.find_image(earlier.id):
                raise
            log.say(f"installing all packages again: {reason[1] if reason else 'the earlier image is gone'}")
        return None

    def _nearest(self, recipe: Recipe) -> tuple[LocalImage, int] | None:
        """Return the image that has the most of these lines and no other, and its depth."""
        fitting = []
        for file in self._folder.glob("*"):
            with suppress_and_log(f"read {file}", OSError, msgspec.DecodeError):
                if text := file.read_bytes():
                    found = msgspec.json.decode(text, type=_Contents)
                    if found.family == recipe.family and found.lines <= recipe.lines and found.depth < _MAX_DEPTH:
                        fitting.append((-len(found.lines), found.depth, file.name))
        images = ((self._runtime.find_image(name), depth) for _, depth, name in sorted(fitting))
        return next(((image, depth) for image, depth in images if image), None)

    def last_asked(self) -> Iterator[tuple[str, float]]:
        """Yield each image's name, and when a job last asked for it. The engine may no longer have it."""
        for file in sorted(self._folder.glob("*")):
            yield file.name, file.stat().st_mtime

    def remove(self, name: str, unless_asked_after: float) -> None:
        """Remove an image, unless a job has asked for it since it was found to be unused."""
        with file_lock(self._file(name)):
            if os.path.getmtime(self._file(name)) > unless_asked_after:
                raise LaunchError(Exit.BUSY, "busy", f"{name} stays: a job has just asked for it")
            self._runtime.remove_image(name)
            self._file(name).unlink()

    def _file(self, name: str) -> Path:
        return self._folder / name


def _short_id(image: LocalImage) -> str:
    return image.id.removeprefix("sha256:")[:16]
