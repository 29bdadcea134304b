"""The images that have been built for the caller, each with a file that tells when a job last asked for it."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec

from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.host.files import file_lock
from launcher.images import fetch
from launcher.images.installer import START_AFRESH
from launcher.images.recipe import Addition, Recipe
from launcher.runs.log import LogWriter
from launcher.runs.paths import built_images_dir
from launcher.runtime.interface import LocalImage, Runtime

_MAX_DEPTH = 8
"""Each addition has two layers, Docker allows 125, and NGC's images have many of their own."""


class _Contents(msgspec.Struct):
    """What the file of an image of packages says of it, as in `Addition`."""

    family: str
    lines: frozenset[str]
    depth: int
    """On how many earlier images of packages it is built."""


class BuiltImages:
    """Builds each image once, however many jobs want it at once, and removes only those that it has built."""

    def __init__(self, runtime: Runtime, state_dir: str) -> None:
        self._runtime = runtime
        self._folder = built_images_dir(state_dir)

    def ensure(self, recipe: Recipe, log: LogWriter) -> LocalImage:
        """Return the recipe's image, after building it if the engine lacks it."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with file_lock(self._file(recipe.name), lambda: log.say(f"another job is {recipe.doing}")):
            for each in filter(None, (recipe, recipe.base)):
                self._file(each.name).touch()
            if image := self._runtime.find_image(recipe.name):
                return image
            try:
                if recipe.base:
                    self.ensure(recipe.base, log)
                log.say(f"{recipe.doing} into {recipe.name}; later runs reuse it")
                return self._build(recipe, log)
            except LaunchError:
                self._file(recipe.name).unlink(missing_ok=True)
                raise

    def _build(self, recipe: Recipe, log: LogWriter) -> LocalImage:
        build = partial(fetch.build, self._runtime, log=log, hint=recipe.hint, shown=recipe.shown)
        addition, image, depth = recipe.addition, None, 0
        if addition and (found := self._nearest(addition)):
            earlier, earlier_depth = found
            try:
                image, depth = build(addition.request_on(earlier.id)), earlier_depth + 1
            except LaunchError as error:
                reason = re.search(f"{START_AFRESH}: (.*)", error.message)
                if not reason and self._runtime.find_image(earlier.id):
                    raise
                log.say(f"installing all packages again: {reason[1] if reason else 'the earlier image is gone'}")
        image = image or build(recipe.request())
        if addition:
            contents = _Contents(addition.family, addition.lines, depth)
            self._file(recipe.name).write_bytes(msgspec.json.encode(contents))
        return image

    def _nearest(self, addition: Addition) -> tuple[LocalImage, int] | None:
        """Return the image that has the most of these lines and no other, and its depth."""
        fitting = []
        for file in self._folder.glob("*"):
            with suppress_and_log(f"read {file}", OSError, msgspec.DecodeError):
                if text := file.read_bytes():
                    found = msgspec.json.decode(text, type=_Contents)
                    if found.family == addition.family and found.lines <= addition.lines and found.depth < _MAX_DEPTH:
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
