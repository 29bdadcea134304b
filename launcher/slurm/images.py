"""Images as files on the shared file system: given by path, or converted once from a registry."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from launcher.errors import Exit, LaunchError
from launcher.host.locks import in_turn
from launcher.job import Job
from launcher.job.load import locate
from launcher.plan.cache import make_shared
from launcher.slurm import cluster
from launcher.slurm.mailbox import Runtime
from launcher.slurm.steps import Ending

_SUFFIXES: dict[Runtime, str] = {"apptainer": ".sif", "pyxis": ".sqsh"}


@dataclass(frozen=True)
class Image:
    name: str
    file: Path
    runtime: Runtime

    @property
    def identity(self) -> str:
        """Changes when the file is made anew."""
        return f"{self.file}@{self.file.stat().st_mtime_ns}"


@dataclass(frozen=True)
class Contents:
    env: dict[str, str] = field(default_factory=dict)
    from_registry: bool = True
    """Then its runscript is the entrypoint. Any other runscript may ignore the command that it is given."""


def is_path(name: str) -> bool:
    return name.startswith("/") or name.endswith(tuple(_SUFFIXES.values()))


def runtime_for(job: Job) -> Runtime | None:
    """The job's choice, else the one that reads its image, else the one that is installed."""
    if job.slurm.runtime:
        return job.slurm.runtime
    if is_path(job.image):
        return "pyxis" if job.image.endswith(_SUFFIXES["pyxis"]) else "apptainer"
    with suppress(LaunchError):
        if "--container-image" in cluster.call(["srun", "--help"]):
            return "pyxis"
    return "apptainer" if shutil.which("apptainer") else None


def image_for(name: str, job: Job, runtime: Runtime, data_dir: str) -> Image:
    if is_path(name):
        return Image(name, Path(locate(name, Path(job.file).parent)), runtime)
    label = re.sub(r"[^\w.-]", "-", name.rpartition("/")[2])[:60]
    key = hashlib.sha256(name.encode()).hexdigest()[:12]
    return Image(name, Path(data_dir, ".images", f"{label}-{key}{_SUFFIXES[runtime]}"), runtime)


def conversion(image: Image, target: Path) -> list[str]:
    if image.runtime == "apptainer":
        return ["apptainer", "build", "--disable-cache", str(target), f"docker://{image.name}"]
    # enroot's doc/cmd/import.md: docker://[USER@][REGISTRY#]IMAGE[:TAG]
    reference = re.sub(r"^([^/]*[.:][^/]*|localhost)/", r"\1#", image.name.removeprefix("docker.io/"))
    return ["enroot", "import", "--output", str(target), f"docker://{reference}"]


def require(image: Image) -> None:
    if is_path(image.name) and not os.path.exists(image.file):
        hint = "Give a .sif or .sqsh file or a sandbox folder that all nodes see, or an image of a registry."
        raise LaunchError(Exit.UNAVAILABLE, "image", f"the image {image.file} does not exist", hint)


def obtain(image: Image, run: Callable[[Sequence[str]], Ending], say: Callable[[str], None]) -> None:
    require(image)
    if image.file.exists():
        return
    make_shared(image.file.parent)
    with in_turn(image.file.with_suffix(".lock"), lambda: say(f"another job is converting {image.name}")):
        if image.file.exists():
            return
        say(f"converting {image.name} to {image.file}; later runs reuse it")
        draft = image.file.with_suffix(f".draft-{os.getuid()}")
        draft.unlink(missing_ok=True)
        try:
            ending = run(conversion(image, draft))
            if ending.code:
                raise _not_converted(image, ending.output)
            draft.chmod(0o644)
            draft.replace(image.file)
        finally:
            draft.unlink(missing_ok=True)


def _not_converted(image: Image, output: str) -> LaunchError:
    said = "\n  ".join(output.strip().splitlines()[-5:])
    hint = (
        "Check its name, and that compute nodes reach the registry and may log in. Otherwise convert it where "
        f"you can, and give the file as `image`: {' '.join(conversion(image, Path(image.file.name)))}"
    )
    return LaunchError(Exit.UNAVAILABLE, "image", f"cannot convert {image.name}:\n  {said}", hint)


def inspect(image: Image) -> Contents:
    if image.runtime == "pyxis":
        # enroot's src/docker.sh keeps the image's variables there. `-cat` needs squashfs-tools 4.5.
        with suppress(LaunchError):
            text = cluster.call(["unsquashfs", "-cat", str(image.file), "etc/environment"])
            return Contents(dict(re.findall(r"(?m)^(\w+)=(.*)$", text)))
        return Contents()
    try:
        found = json.loads(cluster.call(["apptainer", "inspect", "--all", str(image.file)]))["data"]["attributes"]
    except LaunchError as error:
        hint = "Compute nodes need apptainer on the PATH that `launch` was called with, and must see the image."
        raise LaunchError(Exit.UNAVAILABLE, "image", f"cannot read {image.file}: {error}", hint) from None
    scripts = "\n".join(found.get("environment", {}).values())
    env = dict(re.findall(r'(?m)^export (\w+)="\$\{\1:-"(.*)"\}"$', scripts))
    return Contents(env, "OCI_ENTRYPOINT=" in found.get("runscript", ""))
