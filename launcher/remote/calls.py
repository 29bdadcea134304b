"""Marks the functions that another machine may call, and calls them there. A launch loads only this module."""

import inspect
import os
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from launcher.chosen_host import ANY, HERE, choice, named_host
from launcher.errors import LaunchError, usage_error
from launcher.settings.load import settings_to_follow_jobs

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

CALLABLE: dict[str, Callable[..., Any]] = {}

_OF_THE_LINK = ("unreachable", "login", "no_launcher", "other_release")
"""These kinds of error name their host."""


def remote_callable(function: F) -> F:
    """Let `on` call a function. Its values travel as its annotations say, and calling it twice must do no harm."""
    CALLABLE[f"{function.__module__}:{function.__name__}"] = function
    return function


def on(host: str | None, function: F, patience_s: float = 60.0) -> F:
    """Return a function as it is on a host, or without one as it is here."""
    if host is None:
        return function
    from launcher.remote import client

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
        if inspect.isgeneratorfunction(function):
            return client.stream(host, function, arguments)
        return client.call(host, function, arguments, patience_s)

    return cast(F, call)


def on_chosen_host(function: F) -> F:
    """Have a function that is about one machine run on the one that has been chosen."""

    @wraps(remote_callable(function))
    def call(*args: Any, **kwargs: Any) -> Any:
        return on(the_one_host(), function)(*args, **kwargs)

    return cast(F, call)


def the_one_host() -> str | None:
    """Return the other machine that has been chosen, or None for this one."""
    if choice() == ANY:
        raise usage_error("--host any chooses a host only for a new job", "Name one, like --host gpu1.")
    return named_host()


def other_hosts() -> Sequence[str]:
    """Return the hosts that a listing covers beside this machine."""
    return () if choice() == HERE else settings_to_follow_jobs().hosts


def on_each(
    hosts: Sequence[str], ask: Callable[[str], T], with_own: bool = False
) -> tuple[dict[str, T], list[LaunchError]]:
    """Ask hosts side by side. Return the answers, and an error that names each host that gave none.

    A host that turns out to be this machine is asked only `with_own`.
    """
    from launcher.remote import client

    found = client.ask_each(hosts, ask, None if with_own else identity())
    errors = [
        each
        if each.kind in _OF_THE_LINK
        else LaunchError(each.exit_code, each.kind, f"{host}: {each.message}", each.hint)
        for host, each in found.items()
        if isinstance(each, LaunchError)
    ]
    return {host: each for host, each in found.items() if not isinstance(each, LaunchError)}, errors


def identity() -> str:
    """Return what tells this machine's history from any other."""
    return f"{os.uname().nodename}:{settings_to_follow_jobs().state_dir}"
