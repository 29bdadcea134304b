"""Makes calls on hosts, over connections that last as long as this process."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, get_args, get_type_hints

import msgspec

from launcher.errors import Exit, LaunchError
from launcher.remote.connection import Connection, Retry, UnreachableError

T = TypeVar("T")

_idle: dict[str, list[Connection]] = defaultdict(list)
"""A call takes one for itself, so threads and signal handlers need no lock."""
_identities: dict[str, str] = {}
"""Of the hosts that have answered."""


def call(host: str, function: Callable[..., Any], arguments: dict[str, Any], patience_s: float) -> Any:
    """Return a function's result on a host. If the link breaks, the call is made again for so long."""
    retry, kind = Retry(patience_s), get_type_hints(function)["return"]
    while True:
        try:
            return next(iter(list(_values(host, function, arguments, kind))))
        except UnreachableError as error:
            if host not in _identities:
                raise
            retry.wait(error)


def stream(host: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Iterator[Any]:
    """Yield what a generator yields on a host. If the link breaks, only the caller knows where to go on."""
    return _values(host, function, arguments, get_args(get_type_hints(function)["return"])[0])


def ask_each(hosts: Sequence[str], ask: Callable[[str], T], own_identity: str) -> dict[str, T | LaunchError]:
    """Ask several hosts side by side. One that is this machine, or an earlier one by another name, is left out."""

    def connect(host: str, is_listing: bool = True) -> LaunchError | None:
        try:
            _idle[host].append(_take(host, is_listing))
        except LaunchError as error:
            return error
        return None

    def answer(host: str) -> T | LaunchError:
        try:
            return errors[host] or ask(host)
        except LaunchError as error:
            return error

    with ThreadPoolExecutor(len(hosts) or 1) as threads:
        errors = dict(zip(hosts, threads.map(connect, hosts), strict=True))
        for host, error in errors.items():  # Passwords are asked for one at a time.
            if error and error.kind == "login" and (os.isatty(0) or "SSH_ASKPASS" in os.environ):
                errors[host] = connect(host, is_listing=False)
        first_names = {_identities.get(host, host): host for host in reversed(hosts)}
        others = [host for host in hosts if first_names.get(_identities.get(host, host)) == host]
        others = [host for host in others if _identities.get(host) != own_identity]
        return dict(zip(others, threads.map(answer, others), strict=True))


def _take(host: str, is_listing: bool = False) -> Connection:
    if _idle[host]:
        return _idle[host].pop()
    connection = Connection(host, is_listing)
    _identities[host] = connection.hello["identity"]
    return connection


def _values(host: str, function: Callable[..., Any], arguments: dict[str, Any], kind: Any) -> Iterator[Any]:
    connection = _take(host)
    try:
        for value in connection.call(f"{function.__module__}:{function.__name__}", arguments):
            yield msgspec.convert(value, kind, builtin_types=[bytes])
    except msgspec.ValidationError as error:
        connection.close()
        message = f"cannot read the answer of {host}: {error}"
        raise LaunchError(Exit.UNAVAILABLE, "other_release", message, "Install the same release on both.") from error
    except BaseException as error:
        is_in_step = isinstance(error, LaunchError) and not isinstance(error, UnreachableError)
        _idle[host].append(connection) if is_in_step else connection.close()
        raise
    _idle[host].append(connection)
