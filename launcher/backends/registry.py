"""Finds a back end by its name, and loads only that one."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from launcher.backends.interface import Backend

if TYPE_CHECKING:
    from launcher.backends.local.machine import LocalMachine

_BACKENDS = {
    "docker": ("launcher.backends.local.backend", "LocalBackend"),
    "slurm": ("launcher.backends.slurm.backend", "SlurmBackend"),
}


@cache
def get_backend(name: str) -> Backend:
    """Return the back end that a record's or a submission's `backend` names."""
    module, class_name = _BACKENDS[name]
    backend: Backend = getattr(import_module(module), class_name)()
    return backend


def get_machine() -> "LocalMachine":
    """Return this machine. Only this call loads the engine's client and pynvml."""
    from launcher.backends.local.machine import LocalMachine

    return LocalMachine()
