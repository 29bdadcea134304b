"""What the Docker SDK does for us: pulls with the user's credentials, and finding an unusual engine."""

import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import docker
from docker.constants import MINIMUM_DOCKER_API_VERSION
from docker.errors import APIError, DockerException
from docker.utils import parse_repository_tag
from docker.utils.config import load_general_config
from docker.utils.proxy import ProxyConfig
from urllib3.exceptions import HTTPError

from launcher.runtime.docker.endpoint import Endpoint, without_login
from launcher.runtime.errors import engine_down, engine_error
from launcher.runtime.interface import PullProgress

_NO_SSH = "launch can use a socket or TCP, but not ssh"


def find_endpoint() -> Endpoint:
    """Return the engine that the environment and the current context name. No request is made."""
    with _translate_errors("find the engine"):
        api = _api(MINIMUM_DOCKER_API_VERSION)
        path = getattr(api.get_adapter(api.base_url), "socket_path", None)
        scheme, _, place = without_login(api.base_url).partition("://")
        if not path and scheme not in ("http", "https"):
            raise engine_error("reach the engine", _NO_SSH)
        tls = _tls_context(api.verify, api.cert) if scheme == "https" else None
    address, proxies = f"unix://{path}" if path else f"tcp://{place}", load_general_config().get("proxies", {})
    chosen = ProxyConfig.from_dict(proxies.get(os.environ.get("DOCKER_HOST", address), proxies.get("default", {})))
    return Endpoint(address, tls, tuple(f"{name}={value}" for name, value in chosen.get_environment().items()))


def _api(version: str | None = None) -> docker.APIClient:
    """Return the SDK's client. Its errors and its log quote the address, so it gets that without a login."""
    address = without_login(os.environ.get("DOCKER_HOST", ""))
    if address.startswith("ssh://"):  # The SDK would log in at once.
        raise engine_error("reach the engine", _NO_SSH)
    try:
        return docker.from_env(version=version, environment={**os.environ, "DOCKER_HOST": address}).api
    except ValueError as error:
        raise engine_error("find the engine", f"its address is not valid: {error}") from None


def _tls_context(verify: Any, certificate: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=verify if isinstance(verify, str) else None)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate:
        context.load_cert_chain(*certificate)
    return context


def pull(name: str) -> Iterator[PullProgress]:
    """Pull an image, and yield as it advances. An error may arrive in the middle of the stream."""
    repository, tag = parse_repository_tag(name)
    fetched: dict[str, int] = {}
    done: set[str] = set()
    with _translate_errors(f"pull {name}"):
        for event in _api().pull(repository, tag or "latest", stream=True, decode=True):
            if "error" in event or "errorDetail" in event:
                raise engine_error(f"pull {name}", _error_in(event))
            if "progressDetail" not in event:
                continue
            fetched.setdefault(event["id"], 0)
            if event["status"] == "Downloading":
                fetched[event["id"]] = event["progressDetail"].get("current", 0)
            elif event["status"] in ("Pull complete", "Already exists"):
                done.add(event["id"])
            yield PullProgress(len(done), len(fetched), sum(fetched.values()))


def _error_in(event: Mapping[str, Any]) -> str:
    """`error` is deprecated, and Podman's `errorDetail` may be empty."""
    return str((event.get("errorDetail") or {}).get("message") or event.get("error") or "the engine gave no reason")


@contextmanager
def _translate_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except APIError as error:
        raise engine_error(doing, str(error.explanation or error)) from error
    except (DockerException, HTTPError, OSError) as error:  # requests' errors are OSErrors.
        # The SDK wraps a failure of its first request, which asks for the API version.
        is_unreachable = not isinstance(error, DockerException) or "API version" in str(error)
        raise engine_down(doing) if is_unreachable else engine_error(doing, str(error)) from error
