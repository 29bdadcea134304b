"""The Docker engine: reaching it, what it can do, and its errors as ours."""

import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import docker
from docker.errors import APIError, DockerException
from urllib3.exceptions import HTTPError

from launcher.errors import Exit, LaunchError

_CAP_SYS_RESOURCE = 24
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PATIENCE = 300
_KNOCK_PATIENCE = 3

SDK_ERRORS = (DockerException, HTTPError, OSError)
"""All that a call to the engine can raise; requests' errors are OSErrors."""


def engine_error(doing: str, said: str) -> LaunchError:
    from launcher.diagnosis import diagnose_engine

    found = diagnose_engine(said)
    if found is None:
        return LaunchError(Exit.UNAVAILABLE, "engine", f"cannot {doing}: {said}", "`launch doctor` checks the host.")
    code = Exit.UNFIT if found.cause == "driver" else Exit.UNAVAILABLE
    return LaunchError(code, found.cause, f"cannot {doing}: {said}", found.hint)


@contextmanager
def asking(doing: str) -> Iterator[None]:
    """Decision whatever the SDK raises into a LaunchError that says `cannot {doing}`."""
    try:
        yield
    except APIError as error:
        raise engine_error(doing, str(error.explanation or error)) from error
    except SDK_ERRORS as error:
        if "Permission denied" in str(error):
            raise engine_error(
                doing, "permission denied while trying to connect to the Docker daemon socket"
            ) from error
        if not isinstance(error, OSError | HTTPError) and "API version" not in str(error):
            raise engine_error(doing, str(error)) from error
        hint = "Start it (`sudo systemctl start docker`), or point DOCKER_HOST at one that runs."
        raise LaunchError(Exit.UNAVAILABLE, "engine_down", f"cannot {doing}: Docker does not answer", hint) from error


def seconds(timestamp: str) -> float:
    """From the engine's UTC times, whose nanoseconds `fromisoformat` cannot take before Python 3.11."""
    whole, _, fraction = timestamp.removesuffix("Z").partition(".")
    return datetime.fromisoformat(whole).replace(tzinfo=timezone.utc).timestamp() + float(f"0.{fraction}")


class Engine:
    def __init__(self) -> None:
        with asking("reach the engine"):
            self.api = docker.from_env(timeout=_PATIENCE).api
            self.info: dict[str, Any] = self.api.info()

    def require_local(self) -> None:
        if self.remote:
            raise LaunchError(
                Exit.UNAVAILABLE,
                "remote_engine",
                f"the engine is on another machine ({self.remote}), but GPUs and files are read on this one",
                "Run launch on that machine, or unset DOCKER_HOST and run `docker context use default`.",
            )

    @property
    def remote(self) -> str | None:
        address = urlsplit(self.api.base_url).hostname
        local = address in _LOOPBACK or self.info.get("Name") == socket.gethostname()
        return None if local else str(self.info.get("Name") or address)

    @property
    def cpus(self) -> int:
        return int(self.info["NCPU"])

    @property
    def ram_mib(self) -> int:
        return int(self.info["MemTotal"]) // 2**20

    @property
    def rootless(self) -> bool:
        return "name=rootless" in (self.info.get("SecurityOptions") or ())

    @cached_property
    def may_lock_memory(self) -> bool:
        """Whether `--ulimit memlock=-1` will work, as far as can be told before a start fails on it."""
        if self.rootless:
            return False
        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.connect(self._socket_path)
            pid = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
            capabilities = Path(f"/proc/{pid}/status").read_text().partition("CapEff:")[2].split()[0]
            return bool(int(capabilities, 16) >> _CAP_SYS_RESOURCE & 1)
        return True

    def knock(self) -> None:
        """Raise if the engine is shutting down: it then stops containers and answers no new connection."""
        if self._socket_path:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(_KNOCK_PATIENCE)  # Under systemd the socket stays open, with nobody behind it.
                probe.connect(self._socket_path)
                probe.sendall(b"HEAD /_ping HTTP/1.0\r\n\r\n")
                if not probe.recv(1024):
                    raise ConnectionResetError

    @property
    def _socket_path(self) -> str:
        return getattr(self.api.get_adapter(self.api.base_url), "socket_path", "")
