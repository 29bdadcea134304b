"""Run PyTorch Geometric jobs in NVIDIA's container on a shared GPU machine.

import launcher

run = launcher.submit(launcher.load("jobs/gcn.yaml"))
print(run.wait().state)
"""

import sys

TYPE_CHECKING = False  # Importing typing would delay every launch.

if TYPE_CHECKING:
    from launcher.api.fetching import fetch as fetch
    from launcher.api.finding import find as find
    from launcher.api.handle import Handle as Handle
    from launcher.api.host import drain as drain
    from launcher.api.host import undrain as undrain
    from launcher.api.host import usage as usage
    from launcher.api.records import records as records
    from launcher.api.records import recover as recover
    from launcher.api.rerun import rerun as rerun
    from launcher.api.results import curves as curves
    from launcher.api.results import results as results
    from launcher.api.status import status as status
    from launcher.api.submit import dry_run as dry_run
    from launcher.api.submit import submit as submit
    from launcher.backends.machine import Status as Status
    from launcher.backends.machine import Usage as Usage
    from launcher.chosen_host import use_host as use_host
    from launcher.errors import LaunchError as LaunchError
    from launcher.job import Job as Job
    from launcher.job.load import load as load
    from launcher.results.rows import Mean as Mean
    from launcher.results.rows import Result as Result
    from launcher.runs.log import Stream as Stream
    from launcher.runs.record import Record as Record
    from launcher.runs.submission import Preview as Preview

__version__ = "0.3.0"

# Imported on first use: `launch --help` passes through here too.
_MODULES = {
    "api.fetching": ("fetch",),
    "api.finding": ("find",),
    "api.handle": ("Handle",),
    "api.host": ("drain", "undrain", "usage"),
    "api.records": ("records", "recover"),
    "api.rerun": ("rerun",),
    "api.results": ("curves", "results"),
    "api.status": ("status",),
    "api.submit": ("dry_run", "submit"),
    "backends.machine": ("Status", "Usage"),
    "chosen_host": ("use_host",),
    "errors": ("LaunchError",),
    "job": ("Job",),
    "job.load": ("load",),
    "results.rows": ("Mean", "Result"),
    "runs.log": ("Stream",),
    "runs.record": ("Record",),
    "runs.submission": ("Preview",),
}
__all__ = sorted(name for names in _MODULES.values() for name in names)


class _Package(type(sys)):  # type: ignore[misc]
    def __setattr__(self, name: str, value: object) -> None:
        """Keep the import of the subpackage `results` from replacing the function of that name."""
        if name not in __all__ or not isinstance(value, type(sys)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package


def __getattr__(name: str) -> object:
    from importlib import import_module

    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"launcher.{module}"), name)
    raise AttributeError(f"module 'launcher' has no attribute {name!r}")
