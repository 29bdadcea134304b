"""Works out which kinds of request for GPUs an engine honours. No engine says so itself."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.errors import Exit, LaunchError, TransientError, logger, suppress_and_log
from launcher.host import Gpu
from launcher.runtime import cdi
from launcher.runtime.gpu_access import GpuAccess, GpuMethod, GpuRequest
from launcher.runtime.interface import EngineInfo

_FIRST_PODMAN = (5, 4)
"""Earlier ones accept a request for a CDI device, and ignore it: https://github.com/containers/podman/issues/19338"""
_FIRST_DOCKER_WITH_GPUS_BY_CDI = (29, 2)
"""It tries `--gpus` as a CDI request first: https://github.com/moby/moby, daemon/devices_nvidia_linux.go"""
_SNAP_SPEC_FOLDER = "/var/snap/docker/current/etc/cdi"
"""https://github.com/canonical/docker-snap: nvidia/lib. Its `nvidia` runtime reads that."""
_TOOLKIT_CONFIG = Path("/etc/nvidia-container-runtime/config.toml")
_TEGRA_RELEASE = "/etc/nv_tegra_release"
_METHOD_REFUSED = ("toolkit_missing", "toolkit_mode")
_NAMES_REFUSED = "cdi_outdated"


class GpuMethods:
    """Chooses among an engine's ways to ask for GPUs, and remembers which it has refused. Threads may share one."""

    def __init__(self, accesses: Sequence[GpuAccess]) -> None:
        self.accesses = accesses
        self._refusals: dict[GpuMethod | tuple[GpuMethod, tuple[str, ...]], LaunchError] = {}
        """By the method, or by the method and the names where the engine has refused only those."""

    def request(self, cards: Sequence[Gpu]) -> GpuRequest:
        """Return the likeliest request that the engine has not refused. After that, an admin may have mended one."""
        refused, outdated = [], []
        for access in sorted(self.accesses, key=lambda each: each.method in self._refusals):
            try:
                request = access.request(cards)
            except LaunchError as error:
                logger.info("%s would give another card: %s", access.method.value, error)
                outdated.append(error)
                continue
            if not self._refusal(request):
                return request
            refused.append(request)
        if outdated:
            raise outdated[0]
        return refused[0]

    def note_failed_start(self, request: GpuRequest, error: LaunchError) -> LaunchError:
        """Return the error to report, which is transient if there is another way to ask for these cards."""
        if error.kind in _METHOD_REFUSED:
            self._refusals[request.method] = error
        elif error.kind == _NAMES_REFUSED:
            self._refusals[request.method, request.names] = error
        else:
            return error
        try:
            following = self.request(request.cards)
        except LaunchError as outdated:
            return outdated
        if refusal := self._refusal(following):
            return refusal
        logger.info("%s", error)
        message = f"the engine refuses {request.method.value} ({error.kind}), so {following.method.value} is next"
        return TransientError(error.exit_code, error.kind, message, error.hint)

    def _refusal(self, request: GpuRequest) -> LaunchError | None:
        return self._refusals.get(request.method) or self._refusals.get((request.method, request.names))


def possible_accesses(info: EngineInfo, facts: Mapping[str, Any]) -> list[GpuAccess]:
    """Return the ways to try, the likeliest first. `facts` is the engine's `/info`."""
    version, has_runtime = tuple(map(int, re.findall(r"[0-9]+", info.version)[:2])), "nvidia" in info.runtimes
    if info.kind == "Podman":  # It accepts the hook's kind of request too, and gives no GPU.
        if version < _FIRST_PODMAN:
            message = f"Podman {info.version} gives a container no GPU through its Docker-compatible socket"
            raise LaunchError(Exit.UNAVAILABLE, "toolkit_missing", message, "Upgrade to Podman 5.4 or later.")
        return [GpuAccess(GpuMethod.CDI, "specification", cdi.Specs(cdi.FOLDERS))]
    if info.is_snap and has_runtime:
        return [GpuAccess(GpuMethod.RUNTIME, "specification", cdi.Specs((_SNAP_SPEC_FOLDER,)))]

    # Docker lists its CDI devices from 28.3 on, and their folders from 25 on.
    devices = (device.get("ID", "").partition("=") for device in facts.get("DiscoveredDevices") or ())
    listed = tuple(name for kind, _, name in devices if kind == cdi.KIND)
    engine_specs = cdi.Specs(tuple(facts.get("CDISpecDirs") or ()), listed)
    mode, runtime_specs = _toolkit_settings()
    adds_nodes = facts.get("CgroupDriver") == "systemd"

    others = [GpuAccess(GpuMethod.CDI, "specification", engine_specs)] if engine_specs.exist() else []
    if has_runtime:
        # With one card, the csv mode takes no UUID: nvidia-container-toolkit 1.20, pkg/nvcdi/lib-csv.go.
        naming: Any = {"cdi": "specification", "csv": "number"}.get(mode, "uuid")
        others.append(GpuAccess(GpuMethod.RUNTIME, naming, runtime_specs, adds_nodes))
    if version >= _FIRST_DOCKER_WITH_GPUS_BY_CDI:
        hook_specs = engine_specs
    else:  # As the default runtime, NVIDIA's takes the hook's place.
        hook_specs = runtime_specs if facts.get("DefaultRuntime") == "nvidia" else cdi.Specs()
    hook = GpuAccess(GpuMethod.HOOK, "uuid", hook_specs, adds_nodes)
    is_unlikely = others and (mode in ("cdi", "csv") or not shutil.which("nvidia-container-runtime-hook"))
    return [*others, hook] if is_unlikely else [hook, *others]


def _toolkit_settings() -> tuple[str, cdi.Specs]:
    """Return the toolkit's mode, or nothing if it is not known, and the specifications that its runtime may use."""
    text = ""
    with suppress_and_log(f"read {_TOOLKIT_CONFIG}", OSError):
        text = _TOOLKIT_CONFIG.read_text(errors="replace")
    found = re.search(r"""(?m)^\s*mode\s*=\s*["']([\w-]+)""", text)
    mode = found[1] if found else "auto" if text else ""
    if mode == "auto" and os.path.exists(_TEGRA_RELEASE):
        mode = "csv"
    if mode not in ("cdi", ""):
        return mode, cdi.Specs()
    folders = re.search(r"(?m)^\s*spec-dirs\s*=\s*\[([^]]*)", text)
    return mode, cdi.Specs(tuple(re.findall(r"""["'](/[^"']*)""", folders[1])) if folders else cdi.FOLDERS)
