"""Keeps a job's secrets out of what the launcher stores and reports."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Generic, TypeVar

from launcher.job import Job

StreamT = TypeVar("StreamT", bound=int)

_MASK = b"***"
_SHORTEST = 8
"""A shorter value would be masked where it stands by chance, which garbles the output and gives it away."""
_SECRET_NAME = re.compile(r"(?i)KEY|TOKEN|SECRET|PASSWORD")
_URL_PASSWORD = re.compile(rb"(://[^/\s:@]{0,256}:)([^/\s@]{%d,1024})@" % _SHORTEST)


def secret_values(job: Job, variables: Mapping[str, str]) -> set[bytes]:
    """Return the secrets among the variables that a run gets. A value of several lines is one by each of them too."""
    found, sent = set(), job.origin.from_files if job.origin else ()
    for name, value in variables.items():
        is_from_file = name in sent or (job.env_file and name not in job.env and not name.startswith("LAUNCH_"))
        if (name in job.secrets and name not in sent) or (is_from_file and _SECRET_NAME.search(name)):
            found |= {os.fsencode(each) for each in (value, *value.splitlines())}
        found |= {password for _, password in _URL_PASSWORD.findall(os.fsencode(value))}
    return {each for each in found if len(each) >= _SHORTEST}


def mask(data: bytes, secrets: Collection[bytes]) -> bytes:
    """Replace these secrets, and the password of any URL."""
    for secret in sorted(secrets, key=len, reverse=True):
        data = data.replace(secret, _MASK)
    return _URL_PASSWORD.sub(rb"\1" + _MASK + b"@", data) if b"://" in data else data


class MaskedOutput(Generic[StreamT]):
    """Passes a job's output on without its secrets, wherever the pieces of a stream happen to end."""

    def __init__(self, sink: Callable[[StreamT, bytes], None], secrets: Collection[bytes]) -> None:
        self._sink = sink
        self._secrets = secrets
        self._held: dict[StreamT, bytes] = {}

    def write(self, stream: StreamT, data: bytes) -> None:
        """Pass a piece on, except for an end with which a secret begins."""
        data = mask(self._held.pop(stream, b"") + data, self._secrets)
        if (cut := min((_start_of_part(data, each) for each in self._secrets), default=len(data))) < len(data):
            self._held[stream] = data[cut:]
        if cut:
            self._sink(stream, data[:cut])

    def flush(self) -> None:
        """Pass on what is held back, once the output has ended."""
        while self._held:
            self._sink(*self._held.popitem())


def _start_of_part(data: bytes, secret: bytes) -> int:
    """Return where the longest end of the data begins that the secret starts with."""
    at = data.find(secret[:1], max(len(data) - len(secret), 0))
    while at >= 0 and not secret.startswith(data[at:]):
        at = data.find(secret[:1], at + 1)
    return at if at >= 0 else len(data)
