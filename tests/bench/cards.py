"""The cards that a stand-in host can have."""

from dataclasses import dataclass, field

from launcher.values import replace


@dataclass(frozen=True)
class Card:
    name: str
    total_mib: int
    capability: tuple[int, int]
    brand: str
    """What follows NVML_BRAND_ in pynvml, in any case."""
    cores: int
    clock_mhz: int
    reserved_mib: int = 300
    idle_mib: int = 4
    compute_mode: int = 0
    """2 is prohibited, 3 admits one process."""
    lost: bool = False
    unified_memory: bool = False
    """NVML has no memory figures."""
    mig: tuple[int, ...] | None = None
    """Turns MIG on, with instances of these sizes in MiB."""
    minor: int | None = None
    """The number of its device node, by default its index. The driver may give another after a reboot."""
    ecc_errors: dict[str, int] = field(default_factory=dict)
    """Counts of `corrected` errors, and of uncorrected ones: `volatile` since the last reset, `aggregate` in all."""
    errors: dict[str, int] = field(default_factory=dict)
    """NVML's error codes by the C name of the function; "*" stands for all."""


A100 = Card("NVIDIA A100-SXM4-40GB", 40960, (8, 0), "nvidia", 6912, 1410, reserved_mib=620)
T4 = Card("Tesla T4", 15360, (7, 5), "nvidia", 2560, 1590)
K80 = Card("Tesla K80", 11441, (3, 7), "tesla", 2496, 875, reserved_mib=0)
RTX3090 = Card("NVIDIA GeForce RTX 3090", 24576, (8, 6), "geforce", 10496, 2100)
RTX5090 = Card("NVIDIA GeForce RTX 5090", 32607, (12, 0), "geforce", 21760, 3090)
A6000 = Card("NVIDIA RTX A6000", 49140, (8, 6), "nvidia_rtx", 10752, 2100)


def card(like=A100, **changes):
    return replace(like, **changes)
