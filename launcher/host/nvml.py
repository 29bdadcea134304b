"""Takes snapshots of this machine through NVML."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pynvml

from launcher.errors import Exit, LaunchError, logger, suppress_and_log
from launcher.host import processes
from launcher.host.snapshot import Gpu, Host
from launcher.values import replace

_BROKEN_DRIVER = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "This machine has an NVIDIA card, but the driver's library libnvidia-ml.so.1 is missing.",
        "Install the NVIDIA driver (on Ubuntu: sudo ubuntu-drivers install) and reboot. "
        "If this is a container, start it with --gpus all.",
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "The NVIDIA driver is installed, but its kernel module is not loaded.",
        "Run sudo modprobe nvidia. If that fails, as it may after a kernel upgrade, reinstall the driver.",
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "Driver/library version mismatch: the NVIDIA driver was upgraded, and the old one is still loaded.",
        "Reboot this machine.",
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: (
        "You have no permission to use the NVIDIA driver.",
        "Join the group that ls -l /dev/nvidiactl shows, then log in again.",
    ),
}
_FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "has fallen off the bus",
    pynvml.NVML_ERROR_NO_PERMISSION: "is closed to you (no permission)",
    pynvml.NVML_ERROR_RESET_REQUIRED: "needs a reset",
}
_NOT_OFFERED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NOT_FOUND)
_UNKNOWN_MODEL = "unknown model"
_MIG_MINORS = Path("/proc/driver/nvidia-caps/mig-minors")

# nvmlBrandType_t in nvml.h, spelt as in NVIDIA_REQUIRE_CUDA of the nvidia/cuda images.
_BRANDS = {
    0: "unknown",
    1: "quadro",
    2: "tesla",
    3: "nvs",
    4: "grid",
    5: "geforce",
    6: "titan",
    7: "vapps",
    8: "vpc",
    9: "vcs",
    10: "vws",
    11: "cloudgaming",
    12: "quadrortx",
    13: "nvidiartx",
    14: "nvidia",
    15: "geforcertx",
    16: "titanrtx",
}
# A100, H100, L4 and their kin are plain "nvidia". From "grid" on, these are virtual GPUs on such cards.
_DATA_CENTRE_BRANDS = {"tesla", "nvidia", "grid", "vapps", "vpc", "vcs", "vws", "cloudgaming"}
_DESKTOP_NAME = re.compile(r"GeForce|Quadro|TITAN|RTX(?!.*Server)|\bT\d{3,4}\b")


class Driver:
    """NVML, initialised once, since that can take seconds. Its calls have no time limit; `GpuReader` adds one."""

    def __init__(self, pci_devices: Path = Path("/sys/bus/pci/devices")) -> None:
        system = os.uname()
        self._host = Host(machine=system.machine, wsl="microsoft" in system.release.lower())
        self._cards: dict[int, tuple[object, Gpu]] = {}
        self._last_read: dict[int, list[Gpu]] = {}
        self._distances: dict[frozenset[str], int | None] = {}
        self._count = 0
        try:
            pynvml.nvmlInit()
            self._count = pynvml.nvmlDeviceGetCount()
            version = pynvml.nvmlSystemGetDriverVersion()
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND and not _has_nvidia_card(pci_devices):
                return
            unknown = (f"The NVIDIA driver does not answer: {error}.", "See what nvidia-smi and dmesg say.")
            raise LaunchError(Exit.UNFIT, "driver", *_BROKEN_DRIVER.get(error.value, unknown)) from error
        cuda = _try(pynvml.nvmlSystemGetCudaDriverVersion)
        self._host = replace(self._host, driver=version, cuda=cuda and (cuda // 1000, cuda % 1000 // 10))

    def read(self, only: Collection[str] | None = None) -> Host:
        """Take a snapshot of the driver and every GPU. With `only`, cards without these UUIDs are as last read."""
        for index in range(self._count):
            last = self._last_read.get(index)
            if only is None or last is None or any(gpu.uuid in only or gpu.fault for gpu in last):
                self._last_read[index] = self._read_card(index)
        gpus = tuple(gpu for index in range(self._count) for gpu in self._last_read[index])
        cards = [gpu for gpu in gpus if gpu.mig_instance is None and not gpu.fault]
        distances = {}
        for one, other in itertools.combinations(cards, 2):
            pair = frozenset((one.uuid, other.uuid))
            if pair not in self._distances:
                self._distances[pair] = _distance(self._cards[one.index][0], self._cards[other.index][0])
            if (distance := self._distances[pair]) is not None:
                distances[pair] = distance
        return replace(self._host, gpus=gpus, distances=distances)

    def _read_card(self, index: int) -> list[Gpu]:
        """Read the card, or its MIG instances. Modes are read afresh, since an administrator may change them."""
        try:
            if index not in self._cards:
                self._cards[index] = _identify(index)
        except pynvml.NVMLError as error:
            return [Gpu(index, f"unknown-{index}", _UNKNOWN_MODEL, fault=_fault(error))]
        handle, card = self._cards[index]
        mode = _try(pynvml.nvmlDeviceGetComputeMode, handle)
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            card = replace(card, fault="is in the compute mode Prohibited")
        elif mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS:
            card = replace(card, one_process=True)
        # The volatile count begins anew with a reset. The aggregate one also has errors that were repaired.
        uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        if _try(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected):
            card = replace(card, fault="has uncorrectable ECC errors, and needs a reset")
        mig = _try(pynvml.nvmlDeviceGetMigMode, handle)
        if mig and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            return _instances(handle, card) or [replace(card, fault="has MIG on, but no instances")]
        return [_measure(handle, card)]


def _identify(index: int) -> tuple[object, Gpu]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    name = _try(pynvml.nvmlDeviceGetName, handle) or _UNKNOWN_MODEL
    brand = _BRANDS.get(_try(pynvml.nvmlDeviceGetBrand, handle))
    cores = _try(pynvml.nvmlDeviceGetNumGpuCores, handle)
    clock = _try(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM)
    minor = _try(pynvml.nvmlDeviceGetMinorNumber, handle)
    return handle, Gpu(
        index,
        uuid,
        name,
        capability=_try(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        brand=brand,
        data_centre=_is_data_centre(brand, name),
        speed=cores * clock if cores and clock else None,
        device_nodes=() if minor is None else (f"/dev/nvidia{minor}",),
    )


def _instances(parent: object, card: Gpu) -> list[Gpu]:
    instances = []
    for slot in range(_try(pynvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
        handle = _try(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, slot)
        if handle is not None and (uuid := _try(pynvml.nvmlDeviceGetUUID, handle)):
            name = _try(pynvml.nvmlDeviceGetName, handle) or f"{card.name} MIG"
            nodes = _instance_nodes(handle, card)
            instance = replace(card, uuid=uuid, name=name, mig_instance=slot, speed=None, device_nodes=nodes)
            instances.append(_measure(handle, instance))
    return instances


def _instance_nodes(handle: object, card: Gpu) -> tuple[str, ...]:
    """Return the card's node, and those of the GPU instance and the compute instance, or nothing if one is unknown."""
    if not card.device_nodes or not (minors := _mig_minors(_MIG_MINORS)):
        return ()
    gpu = card.device_nodes[0].replace("/dev/nvidia", "gpu")
    outer = f"{gpu}/gi{_try(pynvml.nvmlDeviceGetGpuInstanceId, handle)}"
    inner = f"{outer}/ci{_try(pynvml.nvmlDeviceGetComputeInstanceId, handle)}"
    found = [minors.get(f"{each}/access") for each in (outer, inner)]
    return (*card.device_nodes, *(f"/dev/nvidia-caps/nvidia-cap{minor}" for minor in found)) if all(found) else ()


@functools.cache
def _mig_minors(table: Path) -> dict[str, str]:
    """The driver's fixed table, with lines such as `gpu0/gi1/ci0/access 13`."""
    with suppress_and_log(f"read {table}", OSError):
        return dict(line.partition(" ")[::2] for line in table.read_text().splitlines())
    return {}


def _measure(handle: object, gpu: Gpu) -> Gpu:
    before = processes.memory_by_pid(handle)
    try:
        # From driver 510 on, the first version counts what the driver reserves for itself as used.
        memory = _try(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
        memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            return replace(gpu, fault=_fault(error))
    else:
        gpu = replace(gpu, total_mib=memory.total >> 20, free_mib=memory.free >> 20, used_mib=memory.used >> 20)
    gpu = replace(gpu, processes=processes.steady(before, processes.memory_by_pid(handle)))
    if gpu.mig_instance is None and (rates := _try(pynvml.nvmlDeviceGetUtilizationRates, handle)):
        gpu = replace(gpu, busy_percent=min(rates.gpu, 100), memory_bus_percent=min(rates.memory, 100))
    return gpu


def _distance(one: object, other: object) -> int | None:
    # Unlike the far ends of each link, this also answers for cards that meet in an NVSwitch.
    nvlink = _try(pynvml.nvmlDeviceGetP2PStatus, one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    if nvlink == pynvml.NVML_P2P_STATUS_OK:
        return 0
    level = _try(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other)
    # Two GPUs on one board have level 0, which here stands for NVLink.
    return None if level is None else int(max(level, pynvml.NVML_TOPOLOGY_SINGLE))


def _try(function: Callable[..., Any], *arguments: object) -> Any:
    """Return the call's answer, or None: any call can fail for one GPU or one driver alone."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in _NOT_OFFERED:
            logger.info("%s failed: %s", function.__name__, error)
        return None


def _fault(error: Any) -> str:
    return _FAULTS.get(error.value) or f"does not answer ({error})"


def _has_nvidia_card(pci_devices: Path) -> bool:
    """PCI class 03 is display and 3D controllers; NVIDIA also makes bridges and audio devices."""
    return any(
        vendor.read_text().strip() == "0x10de" and vendor.with_name("class").read_text().startswith("0x03")
        for vendor in pci_devices.glob("*/vendor")
    )


def _is_data_centre(brand: str | None, name: str) -> bool:
    """Only data-centre cards run a newer CUDA than their driver's. Where the brand is not known, the name decides."""
    return brand in {*_DATA_CENTRE_BRANDS, "unknown", None} and not _DESKTOP_NAME.search(name)
