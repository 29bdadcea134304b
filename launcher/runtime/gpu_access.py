"""The ways in which an engine gives a container GPUs."""

import os
from collections.abc import Sequence
from enum import Enum
from typing import Literal

from msgspec import Struct

from launcher.host import Gpu
from launcher.runtime import cdi

_CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")


class GpuMethod(Enum):
    """How the request is made, with its option of `docker run`."""

    HOOK = "--gpus"
    CDI = f"--device {cdi.KIND}=…"
    RUNTIME = "--runtime nvidia"


class GpuRequest(Struct, frozen=True):
    """A request for some cards, by the names that the engine has for them."""

    method: GpuMethod = GpuMethod.HOOK
    names: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    """Device nodes that the engine itself is to allow."""
    cards: tuple[Gpu, ...] = ()

    @property
    def visible_devices(self) -> str:
        """The value of NVIDIA_VISIBLE_DEVICES. As the default runtime, NVIDIA's would add these to a CDI request."""
        return ",".join(self.names) if self.names and self.method is not GpuMethod.CDI else "void"

    def options(self) -> list[tuple[str, str]]:
        """Return the options of `docker run` that make it."""
        if not self.names:
            return []
        if self.method is GpuMethod.CDI:
            return [("device", f"{cdi.KIND}={name}") for name in self.names]
        is_hook = self.method is GpuMethod.HOOK
        asking = ("gpus", f'"device={self.visible_devices}"') if is_hook else ("runtime", "nvidia")
        return [asking, *(("device", node) for node in self.nodes)]


class GpuAccess(Struct, frozen=True):
    """One way to ask an engine for GPUs."""

    method: GpuMethod = GpuMethod.HOOK
    naming: Literal["uuid", "number", "specification"] = "uuid"
    specs: cdi.Specs = cdi.Specs()
    """Those in which the names are looked up, or may be."""
    adds_nodes: bool = False
    """Name the device nodes too. At `systemctl daemon-reload`, systemd takes back what only NVIDIA's hook has allowed:
    https://github.com/NVIDIA/nvidia-container-toolkit/issues/48"""

    def request(self, cards: Sequence[Gpu]) -> GpuRequest:
        """Return the request for these cards. Raise if it would give other ones."""
        if self.naming == "specification":
            return GpuRequest(self.method, self.specs.names(cards), cards=tuple(cards))
        self.specs.check_uuids(cards)
        names = tuple(card.number if self.naming == "number" else card.uuid for card in cards)
        own = [node for card in cards for node in card.device_nodes] if self.adds_nodes else []
        # The engine refuses a node that does not exist, and the driver makes some only on first use.
        nodes = filter(os.path.exists, dict.fromkeys([*own, *_CONTROL_NODES])) if own else ()
        return GpuRequest(self.method, names, tuple(nodes), tuple(cards))
