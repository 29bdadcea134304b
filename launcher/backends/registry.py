"""Finds a back end by its name, and loads only that one."""

from functools import cache
from importlib import import_module

from launcher.backends.interface import Backend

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
