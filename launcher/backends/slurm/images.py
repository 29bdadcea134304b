"""Images as files on the shared file system: given by path, or converted once from a registry."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from launcher.backends.slurm import cluster
from launcher.backends.slurm.spool import BatchJob, ContainerTool
from launcher.backends.slurm.steps import StepResult
from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.host.files import file_lock
from launcher.job import Job
from launcher.job.paths import locate
from launcher.plan.cache import make_shared
from launcher.values import replace

_SUFFIXES: dict[ContainerTool, str] = {"apptainer": ".sif", "pyxis": ".sqsh"}


class ImageFile(Struct, frozen=True):
    """An image as a file or a folder that every node sees."""

    name: str
    file: Path
    tool: ContainerTool
    env: dict[str, str] = {}
    """Empty until it is inspected."""
    from_registry: bool = True
    """Then its runscript is the entrypoint. Any other runscript may ignore the command that it is given."""

    @property
    def identity(self) -> str:
        """A text that changes when the file is made anew."""
        return f"{self.file}@{self.file.stat().st_mtime_ns}"


def _is_path(name: str) -> bool:
    """Tell whether an `image` names a file or folder rather than an image in a registry."""
    return name.startswith("/") or name.endswith(tuple(_SUFFIXES.values()))


def tool_for(job: Job) -> ContainerTool | None:
    """Return the job's choice of tool, else the one that reads its image, else the one that is installed."""
    if job.slurm.runtime:
        return job.slurm.runtime
    if _is_path(job.image):
        return "pyxis" if job.image.endswith(_SUFFIXES["pyxis"]) else "apptainer"
    if cluster.pyxis_options():
        return "pyxis"
    return "apptainer" if shutil.which("apptainer") else None


def image_for(batch_job: BatchJob, fallback: str | None = None) -> ImageFile:
    """Return where a job's image or its fallback is, or will be once it is converted."""
    job, runtime, data_dir = batch_job.record.job, batch_job.runtime, batch_job.submission.settings.data_dir
    name = fallback or job.image
    if _is_path(name):
        return ImageFile(name, Path(locate(name, Path(job.file).parent)), runtime)
    label = re.sub(r"[^\w.-]", "-", name.rpartition("/")[2])[:60]
    key = hashlib.sha256(name.encode()).hexdigest()[:12]
    return ImageFile(name, Path(data_dir, ".images", f"{label}-{key}{_SUFFIXES[runtime]}"), runtime)


def conversion(image: ImageFile, target: Path) -> list[str]:
    """Return the command that converts a registry's image to a file."""
    name, _, digest = image.name.partition("@")
    if digest:  # It alone decides. Neither enroot 3 nor Apptainer's containers/image takes a tag beside it.
        name = re.sub(r":[^/]*$", "", name)
    if image.tool == "apptainer":
        reference = f"{name}@{digest}" if digest else name
        return ["apptainer", "build", "--disable-cache", str(target), f"docker://{reference}"]
    # enroot's src/docker.sh: docker://[USER@][REGISTRY#]IMAGE[:TAG]. Before 4.0, an @ can only end the user's name,
    # but every release from 3.0.1 takes a digest as the tag.
    reference = re.sub(r"^([^/]*[.:][^/]*|localhost)/", r"\1#", name.removeprefix("docker.io/"))
    reference += f":{digest}" if digest else ""
    return ["enroot", "import", "--output", str(target), f"docker://{reference}"]


def require(image: ImageFile) -> None:
    """Raise if an image that is given by its path does not exist."""
    if _is_path(image.name) and not os.path.exists(image.file):
        hint = "Give a .sif or .sqsh file or a sandbox folder that all nodes see, or an image of a registry."
        raise LaunchError(Exit.UNAVAILABLE, "image", f"the image {image.file} does not exist", hint)


def obtain(image: ImageFile, run: Callable[[Sequence[str]], StepResult], say: Callable[[str], None]) -> None:
    """Convert an image, unless that is done already. Jobs that need the same one take turns."""
    require(image)
    if image.file.exists():
        return
    make_shared(image.file.parent)
    with file_lock(image.file.with_suffix(".lock"), lambda: say(f"another job is converting {image.name}")):
        if image.file.exists():
            return
        say(f"converting {image.name} to {image.file}; later runs reuse it")
        draft = image.file.with_suffix(f".draft-{os.getuid()}")
        draft.unlink(missing_ok=True)
        try:
            result = run(conversion(image, draft))
            if result.code:
                raise _not_converted(image, result.output)
            draft.chmod(0o644)
            draft.replace(image.file)
        finally:
            draft.unlink(missing_ok=True)


def _not_converted(image: ImageFile, output: str) -> LaunchError:
    said = "\n  ".join(output.strip().splitlines()[-5:])
    hint = (
        "Check its name, and that compute nodes reach the registry and may log in. Otherwise convert it where "
        f"you can, and give the file as `image`: {' '.join(conversion(image, Path(image.file.name)))}"
    )
    return LaunchError(Exit.UNAVAILABLE, "image", f"cannot convert {image.name}:\n  {said}", hint)


def inspected(image: ImageFile) -> ImageFile:
    """Return the image with its variables, and with whether it has an entrypoint."""
    if image.tool == "pyxis":
        with suppress_and_log("read the image's variables", LaunchError, OSError):
            return replace(image, env=_enroot_variables(image.file))
        return image
    try:
        found = json.loads(cluster.call(["apptainer", "inspect", "--all", str(image.file)]))["data"]["attributes"]
    except LaunchError as error:
        hint = "Compute nodes need apptainer on the PATH that `launch` was called with, and must see the image."
        raise LaunchError(Exit.UNAVAILABLE, "image", f"cannot read {image.file}: {error}", hint) from None
    scripts = "\n".join(found.get("environment", {}).values())
    env = dict(re.findall(r'(?m)^export (\w+)="\$\{\1:-"(.*)"\}"$', scripts))
    return replace(image, env=env, from_registry="OCI_ENTRYPOINT=" in found.get("runscript", ""))


def _enroot_variables(file: Path) -> dict[str, str]:
    """Read the variables that enroot's src/docker.sh keeps in an image, without the quotes that enroot drops."""
    with tempfile.TemporaryDirectory() as folder:
        # Not `-cat`, which needs squashfs-tools 4.5.
        cluster.call(["unsquashfs", "-no-xattrs", "-d", f"{folder}/root", str(file), "etc/environment"])
        text = Path(folder, "root/etc/environment").read_text(errors="replace")
    return {name: value for name, _, value in re.findall(r"""(?m)^(\w+)=(["']?)(.*)\2$""", text)}
