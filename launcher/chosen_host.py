"""Which machine a command or a call is meant for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

HERE, ANY = "here", "any"
VARIABLE = "LAUNCH_HOST"

_chosen: ContextVar[str | None] = ContextVar("host", default=None)


@contextmanager
def use_host(name: str | None) -> Iterator[None]:
    """Have the calls in the block go to that ssh host, as `--host` does. It may also be `any` or `here`."""
    token = _chosen.set(name or _chosen.get())
    try:
        yield
    finally:
        _chosen.reset(token)


def choice() -> str | None:
    """Return what has been chosen, if anything."""
    return _chosen.get() or os.environ.get(VARIABLE) or None


def is_elsewhere() -> bool:
    """Tell whether a new job goes to another machine."""
    return choice() not in (None, HERE)


def named_host() -> str | None:
    """Return the other machine that has been chosen by its name."""
    return None if choice() in (HERE, ANY) else choice()
