"""The connection to a Docker engine, with time limits, and with the SDK's errors translated to ours."""

import json
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import datetime, timezone
from functools import cached_property
from typing import Any

import docker
import requests
import urllib3
from docker.errors import APIError, DockerException, NotFound

from launcher.errors import Exit, LaunchError
from launcher.runtime.errors import EngineDownError, EngineTimeoutError, container_gone, engine_error
from launcher.timing import notice_if_slow

QUERY_TIMEOUT_S = 30
_CHANGE_TIMEOUT_S = 300
"""Creating, starting or removing a container may copy its image, or wait for the driver."""
_PING_TIMEOUT_S = 3

SDK_ERRORS = (DockerException, urllib3.exceptions.HTTPError, OSError)
"""All that a call to the engine can raise; requests' errors are OSErrors."""
_TIMEOUTS = (TimeoutError, requests.Timeout, urllib3.exceptions.ReadTimeoutError)


@contextmanager
def translate_errors(doing: str, is_prompt: bool = True) -> Iterator[None]:
    """Turn what the SDK raises into an error that says `cannot {doing}`, and tell the user if a prompt call is slow."""
    try:
        with notice_if_slow(f"the Docker engine, to {doing}") if is_prompt else nullcontext():
            yield
    except SDK_ERRORS as error:
        raise _translate(error, doing) from error


def _translate(error: Exception, doing: str) -> LaunchError:
    if isinstance(error, APIError):
        said = str(error.explanation or error)
        is_gone = isinstance(error, NotFound) and "no such container" in said.lower()
        return container_gone(doing) if is_gone else engine_error(doing, said)
    if "Permission denied" in str(error):
        return engine_error(doing, "permission denied while trying to connect to the Docker daemon socket")
    # The SDK wraps a failure of its first request, which asks for the API version.
    cause = error.__cause__ if isinstance(error, DockerException) and "API version" in str(error) else error
    if isinstance(cause, _TIMEOUTS):
        message = f"cannot {doing}: Docker gave no answer in time"
        hint = "The engine is frozen or overloaded. See `docker info` and `journalctl -u docker`."
        return EngineTimeoutError(Exit.UNAVAILABLE, "engine_down", message, hint)
    if isinstance(cause, DockerException) and cause is error:
        return engine_error(doing, str(error))
    hint = "Start it (`sudo systemctl start docker`), or point DOCKER_HOST at one that runs."
    return EngineDownError(Exit.UNAVAILABLE, "engine_down", f"cannot {doing}: Docker does not answer", hint)


def parse_time(timestamp: str) -> float:
    """Parse the engine's UTC times, whose nanoseconds `fromisoformat` cannot take before Python 3.11."""
    whole, _, fraction = timestamp.removesuffix("Z").partition(".")
    return datetime.fromisoformat(whole).replace(tzinfo=timezone.utc).timestamp() + float(f"0.{fraction}")


class Client:
    """The SDK's low-level client, for the engine that the environment names. Its methods raise the SDK's errors."""

    def __init__(self) -> None:
        self.api = docker.from_env(timeout=QUERY_TIMEOUT_S).api
        self.socket_path: str | None = getattr(self.api.get_adapter(self.api.base_url), "socket_path", None)

    @cached_property
    def slow_api(self) -> docker.APIClient:
        """The same engine, with a time limit for calls that may take minutes."""
        return docker.from_env(timeout=_CHANGE_TIMEOUT_S, version=self.api.api_version).api

    def stream(self, path: str, query: Mapping[str, str], timeout: float | None) -> requests.Response:
        """Open a streamed response. The SDK's own mix stdout with stderr, and have no time limit for a read."""
        url = f"{self.api.base_url}/v{self.api.api_version}{path}"
        return self.api.get(url, params=query, stream=True, timeout=timeout)

    def ping(self) -> None:
        """Raise if the engine is shutting down: it then stops containers and answers no new connection."""
        if self.socket_path:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(_PING_TIMEOUT_S)  # Under systemd the socket stays open, with nobody behind it.
                probe.connect(self.socket_path)
                probe.sendall(b"HEAD /_ping HTTP/1.0\r\n\r\n")
                if not probe.recv(1024):
                    raise ConnectionResetError


def json_lines(response: requests.Response) -> Iterator[dict[str, Any]]:
    """Yield the objects of a streamed response as they arrive."""
    return map(json.loads, filter(None, response.iter_lines()))
