"""What an image needs from a host, worked out from its tag and its environment."""

import re
from collections.abc import Mapping

from msgspec import Struct

from launcher.compat.releases import CUDA_DRIVERS, KERNELS, RELEASES, Drivers, Kernels
from launcher.compat.versions import Version, parse_version

_MONTH = r"[0-9]{2}\.(?:0[1-9]|1[0-2])"
_NGC_TAG = rf"nvcr\.io/nvidia/pyg:({_MONTH})-py3(?:@.*)?"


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
