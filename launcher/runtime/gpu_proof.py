"""Proves that a container gets exactly the card that it asks for. An engine may accept a request, and do otherwise."""

import re
from functools import cached_property

from launcher.errors import Exit, LaunchError, TransientError
from launcher.host import Gpu, Host
from launcher.runtime.docker import Runtime
from launcher.runtime.gpu_access import GpuMethod, GpuRequest
from launcher.runtime.request import OneShotRequest, ids_and_groups
from launcher.values import replace

_THEN_CARDS = "--cards--"
# `nvidia-smi -L` makes no CUDA context, so it takes nothing from the jobs on the card.
_LIST = f"""
echo /dev/* /dev/nvidia-caps/*; grep -o 'libcuda[^ ]*' /proc/self/mountinfo
echo {_THEN_CARDS}; ! command -v nvidia-smi >/dev/null || nvidia-smi -L
"""
_HINT = "Check the NVIDIA Container Toolkit. If it uses CDI, write its file again with `nvidia-ctk cdi generate`."


class GpuProof:
    """Starts short containers of one image, with the user and the groups of the caller's jobs."""

    def __init__(self, runtime: Runtime, image: str, host: Host) -> None:
        self._runtime = runtime
        self._host = host
        self._plain = OneShotRequest(image, ("sh", "-c", _LIST), *ids_and_groups("caller", runtime.traits().rootless))

    def prove_as_a_job(self, gpu: Gpu) -> GpuMethod:
        """Ask for the card in the ways that a job would try, and return the one that works. Raise if none does."""
        while True:
            request = self._runtime.gpu_request([gpu])
            try:
                self.prove(request)
            except TransientError:
                if self._runtime.gpu_request([gpu]) == request:
                    raise
            else:
                return request.method

    def prove(self, request: GpuRequest) -> None:
        """Raise unless a container with this request gets its cards and no others."""
        code, listed = self._runtime.run_once(replace(self._plain, gpus=request))
        found, has_run, cards = listed.partition(_THEN_CARDS)
        if not has_run:
            message = f"the image cannot run a shell script: {listed.strip()[:200]}"
            raise LaunchError(Exit.UNAVAILABLE, "toolkit_missing", message, "Name another: `launch doctor IMAGE`.")
        if problem := self._wrong_devices(request, set(found.split())) or self._wrong_cards(request, code, cards):
            message = f"the engine accepts {request.method.value}, but {problem}"
            raise LaunchError(Exit.UNAVAILABLE, "toolkit_missing", message, _HINT)

    def _wrong_devices(self, request: GpuRequest, found: set[str]) -> str | None:
        own = {node for gpu in request.cards for node in gpu.device_nodes}
        if own and (others := found & {node for gpu in self._host.gpus for node in gpu.device_nodes} - own):
            return f"the container gets another card: {' '.join(sorted(others))}"
        if not own <= found or found <= {*self._without_gpus, *request.nodes}:
            return "the card does not arrive in the container"
        return None

    def _wrong_cards(self, request: GpuRequest, code: int, listing: str) -> str | None:
        wanted, listed = {gpu.uuid for gpu in request.cards}, set(re.findall(r"(?:GPU|MIG)-[\w/-]+", listing))
        # It lists a MIG instance under its card, which the host does not count. WSL cannot hide a card.
        others = set() if self._host.wsl else listed & {gpu.uuid for gpu in self._host.gpus} - wanted
        if listing.strip() and (code or others or not wanted <= listed):
            return f"nvidia-smi says in the container: {listing.strip()[:300]}"
        return None

    @cached_property
    def _without_gpus(self) -> list[str]:
        return self._runtime.run_once(self._plain)[1].split()
