"""The image of `image: {build: DIR}`."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from launcher.document import DocumentError
from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.images import files
from launcher.images.recipe import Recipe, image_name
from launcher.job import BUILT_IMAGE, Build, dockerfile
from launcher.runtime.interface import BuildRequest


def recipe_for(
    build: Build, in_snapshot: Callable[[str], str], image_id: Callable[[str], str], env_files: Collection[Path] = ()
) -> Recipe:
    """Return the recipe for a Dockerfile as it is now. Only what it copies is sent, and makes it be built again.

    `in_snapshot` gives the place of a path of the code, and `image_id` the id of an image that it takes from.
    The `env_files` are left out.
    """
    build, parsed = _read(build, in_snapshot)
    context = Path(build.context)
    copied = files.select(context, dockerfile.copied(context, parsed.sources, dockerfile.ignore_lines(build)))
    chosen = files.without(copied, env_files)
    texts = [parsed.text, repr(sorted(build.args.items())), *map(image_id, parsed.images)]
    name = image_name(BUILT_IMAGE, files.fingerprint(texts, chosen))
    request = BuildRequest(name, parsed.text, chosen, build.args)
    hint = "Correct the Dockerfile's step above."
    if left_out := sorted(copied.keys() - chosen.keys()):
        hint += f" The build does not get the job's env files: {', '.join(left_out)}."
    return Recipe(name, lambda: request, f"building {build.dockerfile}", lambda _: hint, "Step ")


def _read(build: Build, in_snapshot: Callable[[str], str]) -> tuple[Build, dockerfile.Dockerfile]:
    copy = replace(build, context=in_snapshot(build.context), dockerfile=in_snapshot(build.dockerfile))
    if copy != build:
        with suppress_and_log("build from the snapshot, which lacks what git ignores", DocumentError):
            return copy, dockerfile.read(copy)
    try:
        return build, dockerfile.read(build)
    except DocumentError as error:
        raise LaunchError(Exit.JOB_FILE, "job_file", str(error), error.hint) from None
