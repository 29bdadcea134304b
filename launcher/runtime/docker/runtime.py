"""What the launcher asks of Docker, or of Podman through its Docker-compatible socket.

Every method may block, and raises the errors of `runtime.errors`. Calls that expect a prompt answer have a time limit.
"""

import os
import re
import signal
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from launcher.errors import Exit, LaunchError, logger, suppress_and_log
from launcher.host import Gpu
from launcher.placement import Reservation
from launcher.runtime import labels
from launcher.runtime.docker import config
from launcher.runtime.docker.client import (
    CHANGE_TIMEOUT_S,
    ApiError,
    Client,
    NotFoundError,
    parse_time,
    translate_errors,
)
from launcher.runtime.docker.container import Container
from launcher.runtime.docker.endpoint import plain_endpoint
from launcher.runtime.docker.events import LedgerEvents
from launcher.runtime.docker.gpu_methods import GpuMethods, possible_accesses
from launcher.runtime.docker.info import engine_info, may_lock_memory
from launcher.runtime.docker.process import Process
from launcher.runtime.errors import UNRECOGNISED
from launcher.runtime.gpu_access import GpuAccess, GpuRequest
from launcher.runtime.interface import BuildLine, BuildRequest, LocalImage, PullProgress
from launcher.runtime.request import DOCKER, PODMAN, ContainerRequest, EngineTraits, OneShotRequest
from launcher.values import replace

_NOT_EXITED = ["created", "running", "paused", "restarting"]
_NOT_ABOUT_THE_JOB = "IPv4 forwarding is disabled"
"""A host without a network warns of this for every container."""


class Runtime:
    """The engine that DOCKER_HOST or the current context names. Threads may share one."""

    def __init__(self) -> None:
        if (endpoint := plain_endpoint()) is None:
            from launcher.runtime.docker import sdk

            endpoint = sdk.find_endpoint()
        with translate_errors(f"reach the engine at {endpoint.address}"):
            self._client = Client(endpoint)
            self._facts: dict[str, Any] = self._client.call("GET", "/info")
        self.info = engine_info(self._facts, endpoint)
        self._dialect = PODMAN if self.info.kind == "Podman" else DOCKER
        self._asked_with: dict[str, GpuRequest] = {}
        """By new container, until it has a handle."""
        logger.debug("using %s %s at %s", self.info.kind, self.info.version, endpoint.address)

    @classmethod
    def on_this_host(cls) -> "Runtime":
        """Connect, and refuse an engine on another machine."""
        runtime = cls()
        if runtime.info.is_remote:
            where = runtime.info.identity.host or runtime.info.identity.address
            message = f"the engine is on another machine ({where}), but GPUs and files are read on this one"
            hint = "Run launch on that machine, or unset DOCKER_HOST and run `docker context use default`."
            raise LaunchError(Exit.UNAVAILABLE, "remote_engine", message, hint)
        return runtime

    def gpu_accesses(self) -> Sequence[GpuAccess]:
        """Return the ways to ask for GPUs that this engine may honour, the likeliest first. Raise if it has none."""
        return self._gpu_methods.accesses

    def gpu_request(self, cards: Sequence[Gpu]) -> GpuRequest:
        """Return the likeliest request for exactly these cards. Raise if each would give other ones.

        If the engine refuses it at the start with a TransientError, the next call returns another.
        """
        return self._gpu_methods.request(cards)

    def traits(self) -> EngineTraits:
        """Return what shapes a request to this engine."""
        rootless = "name=rootless" in (self._facts.get("SecurityOptions") or ())
        may_lock_memory = not rootless and self._may_lock_memory
        # Our own container has a /dev/shm of its own, so there the kernel's default stands in for the host's size.
        shm = os.statvfs("/dev/shm") if self._own_mounts is None and os.path.isdir("/dev/shm") else None
        shm_bytes = shm.f_blocks * shm.f_frsize if shm else None
        return EngineTraits(rootless, may_lock_memory, self.host_path, self.gpu_request, self._dialect, shm_bytes)

    def host_path(self, path: str) -> str:
        """Translate one of our paths to the engine's. They differ where the launcher itself runs in a container."""
        if self._own_mounts is None:
            return path
        real = Path(os.path.realpath(path))
        inside = max((target for target in self._own_mounts if real.is_relative_to(target)), key=len)
        if not self._own_mounts[inside]:
            message = f"launch runs in a container, and {real} exists only there, so the engine cannot mount it"
            hint = "Put it on a bind mount or volume. LAUNCH_STATE_DIR and LAUNCH_DATA_DIR move the launcher's folders."
            raise LaunchError(Exit.UNAVAILABLE, "path_not_shared", message, hint)
        return str(self._own_mounts[inside] / real.relative_to(inside))

    def reservations(self) -> list[Reservation]:
        """List the launcher's containers, of all users, that have not exited. The oldest comes first."""
        if self.info.kind == "Podman":  # Its filter takes neither `restarting` nor its own state `stopping`.
            return [each for each in self.containers() if not each.has_exited]
        return self._list({"label": [labels.MARK], "status": _NOT_EXITED})

    def containers(self, user: str | None = None) -> list[Reservation]:
        """List the launcher's containers, also those that have exited."""
        return self._list({"label": [f"{labels.PREFIX}user={user}" if user else labels.MARK]})

    def mounted_paths(self) -> set[str]:
        """Return the host paths that any running container mounts."""
        with translate_errors("list the containers"):
            running = self._client.call("GET", "/containers/json")
        return {mount.get("Source", "") for each in running for mount in each["Mounts"] or ()} - {""}

    def ledger_events(self, cards: Collection[str] | None = None) -> LedgerEvents:
        """Subscribe to the ends of all reservations, or to the beginnings and ends of those on some cards.

        The caller may change that collection later.
        """
        return LedgerEvents(self._client, cards)

    def create(self, request: ContainerRequest, warn: Callable[[str], None] = logger.info) -> str:
        """Create a container and return its id. The job's secrets are read from our environment.

        `warn` is told of each part of the request that the engine has discarded.
        """
        body = config.for_job(request, self._client.endpoint.proxy_env)
        with translate_errors("create the container"):
            return self._create(body, {"name": request.name}, request.gpus, warn)

    def container(self, container_id: str, output_since: float = 0.0) -> Container:
        """Return a handle. If it is followed without being started, its output is read from `output_since` on."""
        outlives_engine = self.info.kind == "Podman" or bool(self._facts.get("LiveRestoreEnabled"))
        on_start_error = partial(self._learn_from_start_error, self._asked_with.pop(container_id, None))
        return Container(self._client, container_id, output_since, outlives_engine, on_start_error)

    def started_at(self, container_id: str) -> float | None:
        """Return when a container started, or None if it never has."""
        started = parse_time(self._inspect(container_id)["State"]["StartedAt"])
        return started if started > 0 else None

    def stop_grace(self, container_id: str) -> float:
        """Return the seconds that a container is given between SIGTERM and SIGKILL."""
        return float(self._inspect(container_id)["Config"].get("StopTimeout") or 0)

    def remove(self, container_id: str) -> None:
        """Remove a container, killing it if need be. One that is gone already is no error."""
        with translate_errors("remove a container"), suppress_and_log("remove a container", NotFoundError):
            if self.info.kind == "Podman":  # Its forced removal would first wait out the container's grace.
                with suppress_and_log("kill a container, which may have exited", ApiError):
                    self._client.call("POST", f"/containers/{container_id}/kill", timeout=CHANGE_TIMEOUT_S)
            try:
                self._delete(container_id, force=True)
            except ApiError as error:
                if "already in progress" not in str(error):
                    raise
                query = {"condition": "removed"}
                self._client.call("POST", f"/containers/{container_id}/wait", query, timeout=CHANGE_TIMEOUT_S)

    def remove_unstarted(self, container_id: str) -> bool:
        """Remove a container only if it has never started, and tell whether it is gone."""
        with translate_errors("remove a container"):
            try:
                # The list says `created` all through a start, but inspect waits for the start to end.
                if parse_time(self._client.inspect(container_id)["State"]["StartedAt"]) > 0:
                    return False
                self._delete(container_id, force=False)  # It may start even now.
            except ApiError as error:
                logger.info("cannot remove a container that had not started: %s", error)
                return isinstance(error, NotFoundError)
        return True

    def run_once(self, request: OneShotRequest) -> tuple[int, str]:
        """Run a short helper container to its end, remove it, and return its exit code and its output."""
        doing = "give a container a GPU" if request.gpus.names else f"run {request.command[0]} in a container"
        mounts = tuple(replace(mount, source=self.host_path(mount.source)) for mount in request.mounts)
        body = config.for_one_shot(replace(request, mounts=mounts), self._dialect)
        with translate_errors(doing):
            container_id = self._create(body, {}, request.gpus)
        container, output = self.container(container_id), bytearray()
        try:
            container.start()
            return container.follow(lambda _, data: output.extend(data)).code, output.decode(errors="replace")
        finally:
            container.close()
            self.remove(container_id)

    def find_image(self, name: str) -> LocalImage | None:
        """Look up an image without pulling it."""
        with translate_errors(f"inspect {name}"):
            try:
                found = self._client.call("GET", f"/images/{name}/json")
            except NotFoundError:
                return None
        config = found.get("Config") or {}
        variables = dict(each.partition("=")[::2] for each in config.get("Env") or ())
        digest = (found.get("RepoDigests") or [found["Id"]])[0].rpartition("@")[2]
        name = (config.get("StopSignal") or "").upper().removeprefix("SIG")
        stop_signal = int(name) if name.isdecimal() else getattr(signal, f"SIG{name}", signal.SIGTERM)
        entrypoint = tuple(config.get("Entrypoint") or ())
        names = (*(found.get("RepoTags") or ()), *(found.get("RepoDigests") or ()))
        return LocalImage(found["Id"], digest, variables, found.get("Size") or 0, entrypoint, int(stop_signal), names)

    def pull(self, name: str) -> Iterator[PullProgress]:
        """Pull an image, and yield as it advances."""
        from launcher.runtime.docker import sdk

        return sdk.pull(name)

    def check_builder(self) -> None:
        """Raise an error with the cure if this host lacks what a build needs."""
        from launcher.runtime.docker.build import Builder

        Builder(self.info, self._client.endpoint).check()

    def build(self, name: str, request: BuildRequest, on_line: Callable[[BuildLine], None]) -> None:
        """Build an image under that name. The build ends if `on_line` raises, or this process ends."""
        from launcher.runtime.docker.build import Builder

        Builder(self.info, self._client.endpoint).build(name, request, on_line)

    def name_image(self, image_id: str, name: str) -> None:
        """Give an image one more name, as REPOSITORY:TAG."""
        repository, _, tag = name.rpartition(":")
        with translate_errors(f"name the image {name}"):
            self._client.call("POST", f"/images/{image_id}/tag", {"repo": repository, "tag": tag})

    def remove_image(self, name: str) -> None:
        """Take a name from an image, which is deleted with its last name. The engine refuses while it is in use."""
        with translate_errors(f"remove {name}"), suppress_and_log(f"remove {name}", NotFoundError):
            self._client.call("DELETE", f"/images/{name}", timeout=CHANGE_TIMEOUT_S)

    def start_process(self, container_id: str, command: Sequence[str], terminal: bool) -> Process:
        """Start a further process in a container that runs, with its user, variables and working folder."""
        return Process(self._client, container_id, command, terminal)

    def _list(self, filters: dict[str, Any]) -> list[Reservation]:
        with translate_errors("list the containers"):
            listed = self._client.call("GET", "/containers/json", {"all": 1, "filters": filters})
        # Only the engine's order tells apart those of one second. Docker lists the newest first, and Podman last.
        oldest_first = listed if self.info.kind == "Podman" else reversed(listed)
        return list(filter(None, map(labels.read, oldest_first)))

    def _create(
        self, body: dict[str, Any], query: dict[str, str], gpus: GpuRequest, warn: Callable[[str], None] = logger.info
    ) -> str:
        created = self._client.call("POST", "/containers/create", query, body, CHANGE_TIMEOUT_S)
        for warning in created.get("Warnings") or ():
            (logger.info if _NOT_ABOUT_THE_JOB in warning else warn)(f"the engine says: {warning}")
        if gpus.names:
            self._asked_with[created["Id"]] = gpus
        return str(created["Id"])

    def _delete(self, container_id: str, force: bool) -> None:
        query = {"v": 1, "force": int(force)}
        self._client.call("DELETE", f"/containers/{container_id}", query, timeout=CHANGE_TIMEOUT_S)

    def _inspect(self, container_id: str) -> dict[str, Any]:
        with translate_errors("inspect a container"):
            return self._client.inspect(container_id)

    def _learn_from_start_error(self, gpus: GpuRequest | None, error: LaunchError) -> LaunchError:
        """Note what the engine has refused, which it does only at a start, and return the error to raise."""
        if error.kind == UNRECOGNISED and "rlimit" in error.message:
            self._may_lock_memory = False
        return self._gpu_methods.note_failed_start(gpus, error) if gpus else error

    @cached_property
    def _gpu_methods(self) -> GpuMethods:
        return GpuMethods(possible_accesses(self.info, self._facts))

    @cached_property
    def _may_lock_memory(self) -> bool:
        return may_lock_memory(self.info.socket_path)

    @cached_property
    def _own_mounts(self) -> dict[str, str] | None:
        """The source of each mount of our own container, empty for what the host lacks. None if we run in none."""
        # The engine binds /etc/hostname from a folder named after the container, whatever its network or cgroups.
        own = re.search(r"/([0-9a-f]{64})/hostname /etc/hostname ", Path("/proc/self/mountinfo").read_text("latin-1"))
        if own:
            doing = "inspect the launcher's own container"
            with translate_errors(doing), suppress_and_log(doing, NotFoundError):
                container = self._client.inspect(own[1])
                private = dict.fromkeys(["/", *(container["HostConfig"].get("Tmpfs") or ())], "")
                return private | {mount["Destination"]: mount.get("Source", "") for mount in container["Mounts"]}
        return None
