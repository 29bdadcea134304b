"""What the Docker SDK does for us: pulls with the user's credentials, builds, and finding an unusual engine."""

import io
import os
import re
import ssl
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import docker
from docker.constants import MINIMUM_DOCKER_API_VERSION
from docker.credentials.errors import StoreError
from docker.errors import APIError, DockerException
from docker.utils import parse_repository_tag
from docker.utils.config import load_general_config
from docker.utils.proxy import ProxyConfig
from urllib3.exceptions import HTTPError

from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.runtime.docker.endpoint import Endpoint, without_login
from launcher.runtime.errors import UNRECOGNISED, engine_down, engine_error
from launcher.runtime.interface import BuildRequest, PullProgress
from launcher.runtime.labels import TEMPORARY_STAGE

_DOCKERFILE = ".pyg-launch.dockerfile"
_OWN_FILES = f"{_DOCKERFILE}\n.dockerignore\n"
_NO_SSH = "launch can use a socket or TCP, but not ssh"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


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


def build(request: BuildRequest) -> Iterator[str]:
    """Build an image, and yield the lines of the build's output. A temporary stage does not outlast it."""
    options: dict[str, Any] = {"network_mode": "host", "rm": True, "forcerm": True, "decode": True}
    options |= {"tag": request.name, "buildargs": dict(request.args), "dockerfile": _DOCKERFILE}
    with tempfile.TemporaryFile() as archive:
        # The engine reads .dockerignore only to keep that file and the Dockerfile out of `COPY .`.
        _write_archive(archive, {**request.files, _DOCKERFILE: request.dockerfile, ".dockerignore": _OWN_FILES})
        with _translate_errors(f"build {request.name}"), _removing_temporary_stage(request.name):
            for event in _api().build(fileobj=archive, custom_context=True, **options):
                if "error" in event or "errorDetail" in event:
                    raise _build_error(request.name, _error_in(event))
                yield from filter(str.strip, _COLOUR.sub("", event.get("stream", "")).splitlines())


@contextmanager
def _removing_temporary_stage(name: str) -> Iterator[None]:
    """Afterwards remove the layers of an image's temporary stage. Those below it stay as the engine's cache."""
    try:
        yield
    finally:
        with suppress_and_log(f"remove the temporary stage of {name}", DockerException, HTTPError, OSError):
            api, removed = _api(), set[str]()
            # Only a layer that has none on top of it is listed, and can be removed.
            while top := set(api.images(quiet=True, filters={"label": f"{TEMPORARY_STAGE}={name}"})) - removed:
                for layer in top:
                    api.remove_image(layer, noprune=True)
                removed |= top


def _build_error(name: str, said: str) -> LaunchError:
    """Tell a step's own failure, which quotes its command, from one of the engine's that we recognise."""
    _, returned, code = said.rpartition("' returned")
    if returned:
        said = f"a step returned{code}"
    elif "while running runtime: exit status" not in said:
        error = engine_error(f"build {name}", said)
        if error.kind != UNRECOGNISED:
            return error
    return LaunchError(Exit.UNAVAILABLE, "build", f"cannot build {name}: {said}")


def _error_in(event: Mapping[str, Any]) -> str:
    """`error` is deprecated, and Podman's `errorDetail` may be empty."""
    return str((event.get("errorDetail") or {}).get("message") or event.get("error") or "the engine gave no reason")


@contextmanager
def _translate_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except APIError as error:
        raise engine_error(doing, str(error.explanation or error)) from error
    except StoreError as error:  # A build lets this through, where a pull wraps it.
        raise engine_error(doing, f"credentials store error: {error}") from error
    except (DockerException, HTTPError, OSError) as error:  # requests' errors are OSErrors.
        # The SDK wraps a failure of its first request, which asks for the API version.
        is_unreachable = not isinstance(error, DockerException) or "API version" in str(error)
        raise engine_down(doing) if is_unreachable else engine_error(doing, str(error)) from error


def _write_archive(file: IO[bytes], files: Mapping[str, str | Path]) -> None:
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, source in sorted(files.items()):
            if isinstance(source, Path):
                archive.add(source, name, recursive=False, filter=_as_roots)
            else:
                entry = tarfile.TarInfo(name)
                entry.size = len(source.encode())
                archive.addfile(entry, io.BytesIO(source.encode()))
    file.seek(0)


def _as_roots(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Make a file root's, as COPY does. Its mode stays."""
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry
