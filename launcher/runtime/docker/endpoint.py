"""Where an engine is reached."""

import json
import os
import re
import ssl
from pathlib import Path

from msgspec import Struct

from launcher.errors import suppress_and_log

_DEFAULT_HOST = "unix:///var/run/docker.sock"
_VARIABLES_FOR_THE_SDK = ("DOCKER_CONTEXT", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH")


class Endpoint(Struct, frozen=True):
    """An engine's address, as DOCKER_HOST takes it, with what the user's Docker configuration adds."""

    address: str
    tls: ssl.SSLContext | None = None
    proxy_env: tuple[str, ...] = ()
    """Variables that every container gets, each as NAME=value."""

    @property
    def socket_path(self) -> str | None:
        """The engine's socket, unless it is reached over the network."""
        return self.address.removeprefix("unix://") if self.address.startswith("unix://") else None


def without_login(address: str) -> str:
    """Return an address without its `USER:PASSWORD@`. No engine takes one, and it must reach no message or record."""
    scheme, place = re.split(r"(?<=://)", address, maxsplit=1) if "://" in address else ("", address)
    return address if place.startswith("/") else scheme + place.rpartition("@")[2]


def plain_endpoint() -> Endpoint | None:
    """Return the endpoint if it is a local socket and no context, TLS or proxy is set up. The SDK knows the rest."""
    address = os.environ.get("DOCKER_HOST") or _DEFAULT_HOST
    if not address.startswith("unix:///") or any(os.environ.get(name) for name in _VARIABLES_FOR_THE_SDK):
        return None
    for folder in filter(None, (os.environ.get("DOCKER_CONFIG"), os.path.expanduser("~/.docker"))):
        if os.path.exists(file := Path(folder, "config.json")):
            with suppress_and_log(f"read {file}", OSError, ValueError, AttributeError):
                config = json.loads(file.read_bytes())
                is_plain = config.get("currentContext") in (None, "", "default") and not config.get("proxies")
                return Endpoint(address) if is_plain else None
    return Endpoint(address)
