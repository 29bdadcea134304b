"""What pyxis and enroot need to be told, and which paths they cannot mount."""

import re
from collections.abc import Iterable, Mapping

from launcher.backends.slurm import cluster, unsupported
from launcher.errors import LaunchError, suppress_and_log
from launcher.job import Job

_CAPABILITIES = "NVIDIA_DRIVER_CAPABILITIES"
# enroot's conf/hooks/98-nvidia.sh and 99-mellanox.sh
_READ_BY_HOOKS = re.compile(r"(?:NVIDIA|MELLANOX)_\w+", re.ASCII)


def options() -> set[str]:
    """Return the options that pyxis adds to srun. There are none where it is not installed."""
    with suppress_and_log("see whether srun has pyxis", LaunchError):
        listed = set(re.findall(r"--container-[a-z-]+", cluster.call(["srun", "--help"])))
        return listed if "--container-image" in listed else set()
    return set()


def hook_variables(job_env: Mapping[str, str], image_env: Mapping[str, str], with_gpus: bool) -> dict[str, str]:
    """Return the variables that enroot's hooks must find in srun's environment, before the container exists.

    Without them, conf/hooks/98-nvidia.sh does what the image asks: for NGC's it adds every GPU, and for a plain
    image none. Its default capabilities lack libcuda, which Docker's include.
    """
    variables = {name: value for name, value in job_env.items() if _READ_BY_HOOKS.fullmatch(name)}
    if not with_gpus:
        return variables | {"NVIDIA_VISIBLE_DEVICES": "void"}
    capabilities = job_env.get(_CAPABILITIES) or image_env.get(_CAPABILITIES) or "compute,utility"
    # Slurm's CUDA_VISIBLE_DEVICES counts among all the cards that the step sees, so a shorter list would shift it.
    return variables | {"NVIDIA_VISIBLE_DEVICES": "all", _CAPABILITIES: capabilities}


def check_mounted_paths(job: Job, paths: Iterable[str]) -> None:
    """Raise for a path that pyxis would change.

    Its pyxis_slurmstepd.c puts each mount between double quotes in a shell script, which prints a line of an fstab.
    """
    for path in paths:
        if odd := re.search(r"[$`]", path):
            why = f"pyxis cannot mount {path}, for the {odd[0]!r} in it"
            raise unsupported.refusal(job, "mounts", why, "Rename that folder.")
        # pyxis prints no version. The release that escapes spaces is also the first with this option.
        if re.search(r"[ \t]", path) and (known := options()) and "--container-unshare" not in known:
            why = f"pyxis before 0.24 cannot mount {path}, for the space in it"
            raise unsupported.refusal(job, "mounts", why, "Rename that folder.")
