"""A host that is described in words, for asking about a machine other than this one."""

import re
from collections.abc import Sequence

from launcher.compat.releases import CUDA_DRIVERS, parse_version
from launcher.errors import usage_error
from launcher.host import Gpu, Host

# Capability, data-centre models, other models; from https://developer.nvidia.com/cuda-gpus
# and https://developer.nvidia.com/cuda-legacy-gpus
# The first match wins, since "RTX 6000" is Turing unless "PRO" or "Ada" stands beside it.
_MODELS = (
    ((12, 1), "", "GB10"),
    ((12, 0), r"RTX ?PRO ?\d{4}.* SERVER", r"RTX ?PRO ?\d{3,4}|RTX ?50[5-9]0D?"),
    ((10, 3), "G?B300", ""),
    ((10, 0), "G?B200|B100", ""),
    ((9, 0), "G?H200|H100|H800|H20", ""),
    ((8, 9), "L4|L20|L40S?", r"RTX ?\d{3,4}( SFF)? ?ADA|RTX ?40[5-9]0D?"),
    ((8, 6), "A2|A10G?|A16|A40", r"(RTX ?)?A[1-6][05]00|RTX ?A[45]00|RTX ?30[5-9]0"),
    ((8, 0), "A30|A100|A800", ""),
    ((7, 5), "T4G?", r"RTX ?[3-68]000|RTX ?20[678]0|GTX ?16[356]0|TITAN RTX|T(400|600|1000)"),
    ((7, 0), "V100S?", "TITAN V|GV100"),
    ((6, 1), "P4|P6|P40", r"GTX? ?10[3-8]0|TITAN XP|TITAN X PASCAL|P[124-6]000|P2200"),
    ((6, 0), "P100", "GP100"),
    ((5, 2), "M4|M6|M40|M60", r"GTX ?9[5-8]0|GTX TITAN X|M[24-6]000"),
    ((5, 0), "M10", "GTX ?750"),
    ((3, 7), "K80", ""),
    ((3, 5), "K[24]0[CMX]?", "GTX ?780|K6000"),
)


def described_host(driver: str, gpu_names: Sequence[str]) -> Host:
    """Build a host from a driver version and GPU names. An unknown model gets no compute capability."""
    driver = driver.strip().removeprefix("R")
    version = parse_version(driver)
    if version is None or len(version) > 3 or not 100 <= version[0] <= 9999:
        raise usage_error(
            f"{driver!r} is not a driver version.",
            "Write it like 535.104.05, as `nvidia-smi --query-gpu=driver_version --format=csv` prints it.",
        )
    cuda = max((cuda for cuda, drivers in CUDA_DRIVERS.items() if drivers.branch <= version[0]), default=None)
    gpus = tuple(_described_gpu(index, name) for index, name in enumerate(gpu_names))
    return Host(driver=driver, cuda=(cuda[0], cuda[1]) if cuda else None, gpus=gpus)


def _described_gpu(index: int, name: str) -> Gpu:
    words = re.sub(r"[^A-Z0-9]+", " ", name.upper())
    uuid = f"described-{index}"
    for capability, data_centre, other in _MODELS:
        for models in (data_centre, other):
            if models and re.search(rf"\b(?:{models})(?:TI)?\b", words):
                return Gpu(index, uuid, name, capability, data_centre=models is data_centre)
    return Gpu(index, uuid, name)
