"""What an image needs from a host, by its tag and its variables, and whether a GPU meets its NVIDIA_REQUIRE_*.

The container hook evaluates those only at the start, and under CDI nobody does. In them, space is OR and comma is AND:
https://github.com/NVIDIA/libnvidia-container/blob/main/src/cli/dsl.c
"""

import operator
import re
from collections.abc import Mapping

from msgspec import Struct

from launcher.compat.releases import CUDA_DRIVERS, KERNELS, RELEASES, Drivers, Kernels, Version, parse_version
from launcher.host import Gpu, Host

_MONTH = r"[0-9]{2}\.(?:0[1-9]|1[0-2])"
_NGC_TAG = rf"nvcr\.io/nvidia/pyg:({_MONTH})-py3(?:@.*)?"

_COMPARE = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Needs(Struct, frozen=True):
    """The CUDA version, drivers and GPU generations that an image needs. What is not known is None."""

    month: str | None
    """The NGC release that the image is, or is built on."""
    cuda: Version | None
    drivers: Drivers | None
    exact: bool
    """The release's own notes list its drivers, so no other is given the benefit of the doubt."""
    kernels: Kernels | None


def needs_of(image: str, env: Mapping[str, str]) -> Needs:
    """Work out an image's needs from its name and its variables."""
    tag = re.fullmatch(_NGC_TAG, image)
    # A digest overrules the tag beside it, so the image's own word comes first. The PyTorch image under
    # it comes last, since that can be a month older.
    months = (env.get("NVIDIA_PYG_VERSION"), tag and tag[1], env.get("NVIDIA_PYTORCH_VERSION"))
    month = next((month for month in months if month and re.fullmatch(_MONTH, month)), None)
    return release_needs(month, parse_version(env.get("CUDA_VERSION")))


def release_needs(month: str | None, cuda: Version | None = None) -> Needs:
    """Look up the needs of an NGC release, or of a bare CUDA version."""
    release = next((release for release in RELEASES if release.tag == month), None)
    if release:
        cuda = cuda or release.cuda
    if cuda is None:
        return Needs(month, None, None, False, None)
    cuda = (*cuda, 0)[:2]
    listed = release.drivers if release else None
    kernels = next((row for row in reversed(KERNELS) if month and row.since <= month), None)
    return Needs(month, cuda, listed or CUDA_DRIVERS.get(cuda), listed is not None, kernels)


def stated_requirements(env: Mapping[str, str]) -> dict[str, str]:
    """Return the NVIDIA_REQUIRE_* variables that the container hook would enforce."""
    if env.get("NVIDIA_DISABLE_REQUIRE", "").lower() in ("1", "t", "true"):
        return {}
    return {
        name: value
        for name, value in env.items()
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK")
    }


def is_met(requirement: str, host: Host, gpu: Gpu) -> bool | None:
    """Evaluate one requirement; the answer is None if it depends on something that we cannot read."""
    alternatives = [
        [_holds(condition, host, gpu) for condition in alternative.split(",") if condition]
        for alternative in requirement.split()
    ]
    if not alternatives or any(all(results) for results in alternatives):
        return True
    return False if all(False in results for results in alternatives) else None


def _holds(condition: str, host: Host, gpu: Gpu) -> bool | None:
    match = re.fullmatch(r"([a-z]+)([<>!]=|[<>=])([a-z0-9_.]+)", condition.lower())
    if not match:
        return None
    key, sign, value = match.groups()
    if key == "brand":
        return _COMPARE[sign](gpu.brand, value) if gpu.brand and sign in ("=", "!=") else None
    found = {"cuda": host.cuda, "driver": parse_version(host.driver), "arch": gpu.capability}.get(key)
    wanted = parse_version(value)
    if found is None or wanted is None:
        return None
    return bool(_COMPARE[sign]((*found, 0, 0, 0)[:4], (*wanted, 0, 0, 0)[:4]))
