"""Makes calls on hosts, over connections that last as long as this process."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar, get_args, get_type_hints

import msgspec

from launcher.errors import Exit, LaunchError
from launcher.remote.connection import Connection, Retry, UnreachableError

T = TypeVar("T")

ANSWER_WITHIN_S = 20.0
"""For a host that is one of several. It may let us in and then hang, as on a dead NFS mount."""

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


def ask_each(hosts: Sequence[str], ask: Callable[[str], T], own_identity: str | None) -> dict[str, T | LaunchError]:
    """Ask several hosts side by side. One that is this machine, or an earlier one by another name, is left out."""

    def connect(host: str, is_listing: bool = True) -> LaunchError | None:
        try:
            _idle[host].append(_take(host, is_listing))
        except LaunchError as error:
            return error
        return None

    errors = _side_by_side(hosts, connect)
    for host, error in errors.items():  # Passwords are asked for one at a time.
        if error and error.kind == "login" and (os.isatty(0) or "SSH_ASKPASS" in os.environ):
            errors[host] = connect(host, is_listing=False)
    first_names: dict[str, str] = {}
    for host in hosts:
        first_names.setdefault(_identities.get(host, host), host)
    others = [host for identity, host in first_names.items() if identity != own_identity]
    return _side_by_side(others, lambda host: errors[host] or ask(host))


def _side_by_side(hosts: Sequence[str], ask: Callable[[str], T]) -> dict[str, T | LaunchError]:
    """Its threads are daemons, so that neither Ctrl-C nor the end of the program waits for a host."""
    answers = {host: Future[T | LaunchError]() for host in hosts}

    def answer(host: str) -> None:
        try:
            answers[host].set_result(ask(host))
        except LaunchError as error:
            answers[host].set_result(error)
        except Exception as error:
            answers[host].set_exception(error)

    for host in answers:
        threading.Thread(target=answer, args=[host], daemon=True).start()
    wait(answers.values(), ANSWER_WITHIN_S)
    return {host: each.result() if each.done() else _too_slow(host) for host, each in answers.items()}


def _too_slow(host: str) -> LaunchError:
    message = f"{host} has not answered within {ANSWER_WITHIN_S:g}s"
    return UnreachableError(Exit.UNAVAILABLE, "unreachable", message, f"With --host {host}, a command waits for it.")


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
