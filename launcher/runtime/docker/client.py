"""Requests to Docker's HTTP API, with time limits and with our own errors: https://docs.docker.com/reference/api/"""

import http.client
import json
import re
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.runtime.docker.endpoint import Endpoint
from launcher.runtime.errors import EngineTimeoutError, container_gone, engine_down, engine_error
from launcher.timing import notice_if_slow

QUERY_TIMEOUT_S = 30.0
CHANGE_TIMEOUT_S = 300.0
"""Creating, starting or removing a container may copy its image, or wait for the driver."""


class ApiError(Exception):
    """The engine's refusal of a request, in its own words."""


class NotFoundError(ApiError):
    """The engine has no such container or image."""


CLIENT_ERRORS = (ApiError, OSError, http.client.HTTPException, json.JSONDecodeError)
"""All that a `Client` raises. `translate_errors` turns them into ours."""


class Response:
    """A response that is being read, and its connection."""

    def __init__(self, connection: socket.socket, body: http.client.HTTPResponse) -> None:
        self.socket = connection
        self.body = body

    def __enter__(self) -> "Response":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def json_lines(self) -> Iterator[dict[str, Any]]:
        """Yield the objects of a stream as they arrive."""
        return map(json.loads, filter(bytes.strip, self.body))

    def interrupt(self) -> None:
        """End a read that blocks another thread."""
        with suppress_and_log("end a stream from the engine", OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Close the connection."""
        self.body.close()
        self.socket.close()


class Client:
    """Makes each request on a new connection, so threads may share it. An engine that is shutting down refuses that."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._prefix = ""
        with self.open("GET", "/_ping") as response:
            version = response.body.getheader("Api-Version")
        self._prefix = f"/v{version}" if version else ""

    def call(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] = {},
        body: object = None,
        timeout: float = QUERY_TIMEOUT_S,
    ) -> Any:
        """Make a request, and return its JSON answer, if it has one."""
        with self.open(method, path, query, body, timeout) as response:
            return json.loads(response.body.read().strip() or b"null")

    def open(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] = {},
        body: object = None,
        timeout: float | None = QUERY_TIMEOUT_S,
        upgrade: bool = False,
    ) -> Response:
        """Make a request, and return once the answer's headers are in. `timeout` holds for each read.

        With `upgrade`, the response's socket goes on as a raw stream in both directions.
        """
        headers = {"Content-Type": "application/json"} | (
            {"Connection": "Upgrade", "Upgrade": "tcp"} if upgrade else {}
        )
        values = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in query.items()}
        target = f"{self._prefix}{quote(path, safe='/:@')}?{urlencode(values, errors='replace')}".removesuffix("?")
        connection = http.client.HTTPConnection("docker")
        connection.sock = opened = self._connect(timeout)
        try:
            connection.request(method, target, None if body is None else json.dumps(body), headers)
            response = Response(opened, connection.getresponse())
            # The engine redirects a path with `//` or `/../`, which a malformed name gives.
            if response.body.status >= http.HTTPStatus.BAD_REQUEST or response.body.getheader("Location"):
                raise _refusal(response.body)
        except BaseException:
            connection.close()
            raise
        return response

    def inspect(self, container_id: str) -> dict[str, Any]:
        """Return all that the engine knows of a container. It waits while the container is starting or exiting."""
        found = dict(self.call("GET", f"/containers/{container_id}/json"))
        # Podman clears `Running` as soon as it is asked to stop a container, whose grace has only begun.
        found["State"]["Running"] |= found["State"]["Status"] in ("running", "stopping")
        return found

    def _connect(self, timeout: float | None) -> socket.socket:
        if path := self.endpoint.socket_path:
            connection = socket.socket(socket.AF_UNIX)
            try:
                connection.settimeout(timeout)
                connection.connect(path)
            except OSError:
                connection.close()
                raise
            return connection
        address = urlsplit(self.endpoint.address)
        connection = socket.create_connection((address.hostname, address.port or 0), timeout)
        tls = self.endpoint.tls
        return tls.wrap_socket(connection, server_hostname=address.hostname) if tls else connection


def _refusal(response: http.client.HTTPResponse) -> ApiError:
    said = response.read().decode(errors="replace").strip()
    if response.headers.get_content_type() == "application/json":
        said = json.loads(said).get("message") or said
    return (NotFoundError if response.status == http.HTTPStatus.NOT_FOUND else ApiError)(said or response.reason)


@contextmanager
def translate_errors(doing: str, is_prompt: bool = True) -> Iterator[None]:
    """Turn a client's errors into ours, which say `cannot {doing}`, and tell the user if a prompt call is slow."""
    try:
        with notice_if_slow(f"the Docker engine, to {doing}") if is_prompt else nullcontext():
            yield
    except CLIENT_ERRORS as error:
        raise _translate(error, doing) from error


def _translate(error: Exception, doing: str) -> LaunchError:
    if isinstance(error, NotFoundError) and "no such container" in str(error).lower():
        return container_gone(doing)
    if isinstance(error, ApiError | ssl.SSLCertVerificationError):
        return engine_error(doing, str(error))
    if isinstance(error, PermissionError):
        return engine_error(doing, "permission denied while trying to connect to the Docker daemon socket")
    if isinstance(error, TimeoutError | BlockingIOError):  # The second comes once the socket's backlog is full.
        hint = "The engine is frozen or overloaded. See `docker info` and `journalctl -u docker`."
        return EngineTimeoutError(
            Exit.UNAVAILABLE, "engine_down", f"cannot {doing}: Docker gave no answer in time", hint
        )
    return engine_down(doing)


def parse_time(timestamp: str) -> float:
    """Parse the engine's times, whose nanoseconds `fromisoformat` cannot take before Python 3.11."""
    whole, fraction, zone = timestamp[:19], *re.split(r"(?=[Z+-])|$", timestamp[19:], maxsplit=1)
    return datetime.fromisoformat(whole + (zone.strip("Z") or "+00:00")).timestamp() + float(f"0{fraction}")
