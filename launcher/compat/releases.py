"""What NVIDIA states about its PyG releases and the CUDA versions under them, and how such versions are written.

A release that has no row is judged by its own metadata once it is pulled.
"""

import re

from msgspec import Struct

Version = tuple[int, ...]


_NOTES = "https://docs.nvidia.com/deeplearning/frameworks"
_PYG_NOTES = f"{_NOTES}/pyg-release-notes/"
_TOOLKIT_NOTES = "https://docs.nvidia.com/cuda/cuda-toolkit-release-notes/"
_TRITON = "https://github.com/triton-inference-server/server/blob/main/docs/introduction"
# NVIDIA's containers of one month share their CUDA, and this page lists it month by month.
_SAME_MONTH = f"{_TRITON}/compatibility.md"
_CUDA_IMAGE = "NVIDIA_REQUIRE_CUDA of the nvidia/cuda image of that version"


class Drivers(Struct, frozen=True):
    """The drivers that run one version of CUDA."""

    branch: int
    """This branch and every later one, on any GPU."""
    forward: tuple[Version, ...] | None
    """The first version of each older branch that will do on a data-centre GPU. None if not known."""
    source: str


class Release(Struct, frozen=True):
    """One release of NVIDIA's PyG image."""

    tag: str
    cuda: Version
    source: str
    drivers: Drivers | None = None
    """Where the release's own notes list drivers: exactly those are accepted. Else those of its CUDA."""


class Kernels(Struct, frozen=True):
    """The compute capabilities that NGC's builds of PyTorch cover, from one month on."""

    since: str
    lowest: Version
    highest_major: int | None
    source: str


_R450, _R470, _R510, _R515 = (450, 51), (470, 57), (510, 47), (515, 65)
_R525, _R535, _R545 = (525, 85), (535, 86), (545, 23)
_NOTES_23_11 = Drivers(535, (_R450, _R470, _R510, _R525, _R535), _PYG_NOTES)

RELEASES = (
    Release("23.01", (12, 0, 1), _PYG_NOTES),
    # The notes say both 12.2.2 and 12.3.0; NVIDIA's other images of that month have 12.3.0.
    Release("23.11", (12, 3, 0), _PYG_NOTES, _NOTES_23_11),
    Release("24.01", (12, 3, 2), _SAME_MONTH),
    Release("24.03", (12, 4, 0), _SAME_MONTH),
    Release("24.05", (12, 4, 1), _SAME_MONTH),
    Release("24.07", (12, 5, 1), _SAME_MONTH),
    Release("24.09", (12, 6, 1), _SAME_MONTH),
    Release("24.11", (12, 6, 3), _SAME_MONTH),
    Release("25.03", (12, 8, 1), _SAME_MONTH),
    Release("25.05", (12, 9, 0), _SAME_MONTH),
    Release("25.08", (13, 0, 1), _SAME_MONTH),
    Release("25.09", (13, 0, 1), _SAME_MONTH),
    Release("25.11", (13, 0, 2), _SAME_MONTH),
    Release("26.01", (13, 1, 1), _SAME_MONTH),
    Release("26.03", (13, 2, 0), _SAME_MONTH),
    Release("26.04", (13, 2, 1), _SAME_MONTH),
    Release("26.05", (13, 2, 1), _SAME_MONTH),
    Release("26.09", (13, 4, 1), _SAME_MONTH),
)

KERNELS = (
    Kernels("23.01", (6, 0), 9, _PYG_NOTES),
    Kernels("25.01", (7, 5), None, f"{_TRITON}/release_notes.md, release 25.01"),
)

CUDA_DRIVERS: dict[Version, Drivers] = {
    (10, 0): Drivers(410, None, _TOOLKIT_NOTES),
    (10, 1): Drivers(418, None, _TOOLKIT_NOTES),
    (10, 2): Drivers(440, None, _TOOLKIT_NOTES),
    (11, 0): Drivers(450, None, _TOOLKIT_NOTES),
    (11, 1): Drivers(455, None, _TOOLKIT_NOTES),
    (11, 2): Drivers(460, None, _TOOLKIT_NOTES),
    (11, 3): Drivers(465, None, _TOOLKIT_NOTES),
    (11, 4): Drivers(470, None, _TOOLKIT_NOTES),
    (11, 5): Drivers(495, None, _TOOLKIT_NOTES),
    (11, 6): Drivers(510, None, _TOOLKIT_NOTES),
    (11, 7): Drivers(515, (_R450, _R470, _R510), f"{_NOTES}/mxnet-release-notes/rel_22-05.html"),
    (11, 8): Drivers(520, None, _TOOLKIT_NOTES),
    (12, 0): Drivers(525, (_R450, _R470, _R510, _R515), "release notes of NGC 23.01 and 23.02"),
    (12, 1): Drivers(530, None, _TOOLKIT_NOTES),
    (12, 2): _NOTES_23_11,
    (12, 3): Drivers(545, (_R470, _R525, _R535), "release notes of NGC 24.06, on CUDA 12.3"),
    (12, 4): Drivers(550, (_R470, _R525, _R535, _R545), f"{_NOTES}/mxnet-release-notes/rel-24-05.html"),
    (12, 5): Drivers(555, (_R470, _R525, _R535, _R545), "release notes of NGC 24.06"),
    (12, 6): Drivers(560, (_R470, _R525, _R535, (550,)), f"release notes of NGC 24.10; {_CUDA_IMAGE}"),
    (12, 8): Drivers(570, (_R470, _R535, (550,), (560,), (565,)), _CUDA_IMAGE),
    (12, 9): Drivers(575, (_R535, (550,), (560,), (565,), (570,)), _CUDA_IMAGE),
    (13, 0): Drivers(580, ((535,), (550,), (565,), (570,), (575,)), _CUDA_IMAGE),
    (13, 1): Drivers(590, None, _SAME_MONTH),
    (13, 2): Drivers(595, None, _SAME_MONTH),
    (13, 3): Drivers(610, None, _SAME_MONTH),
    (13, 4): Drivers(615, None, _SAME_MONTH),
}

# By major version of CUDA; both from the toolkit's release notes.
MINOR_VERSION_DRIVER: dict[int, Version] = {11: (450, 80, 2), 12: (525, 60, 13), 13: (580,)}
LOWEST_CAPABILITY: dict[int, Version] = {11: (3, 5), 12: (5, 0), 13: (7, 5)}

# By major compute capability: the first CUDA that builds kernels for it.
FIRST_CUDA: dict[int, Version] = {8: (11, 0), 9: (11, 8), 10: (12, 8), 11: (13, 0), 12: (12, 8)}


def parse_version(text: str | None) -> Version | None:
    """Parse up to four dotted numbers, as in `CUDA_VERSION=12.3.2.001`; return None for anything else."""
    if text is None or not re.fullmatch(r"[0-9]{1,9}(?:\.[0-9]{1,9}){0,3}", text):
        return None
    return tuple(int(part) for part in text.split("."))


def dotted(version: Version) -> str:
    """Format a version as in `12.3`."""
    return ".".join(map(str, version))
