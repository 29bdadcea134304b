"""Run PyTorch Geometric jobs in NVIDIA's container on a shared GPU machine.

import launcher

run = launcher.submit(launcher.load("jobs/gcn.yaml"))
print(run.wait().state)
"""

import sys

TYPE_CHECKING = False  # Importing typing would delay every launch.

if TYPE_CHECKING:
    from launcher.api.curves import curves
    from launcher.api.draining import drain, undrain
    from launcher.api.handle import Handle, find
    from launcher.api.records import records, recover
    from launcher.api.rerun import rerun
    from launcher.api.results import results
    from launcher.api.status import Status, status
    from launcher.api.submit import dry_run, submit
    from launcher.api.usage import Usage, usage
    from launcher.errors import LaunchError
    from launcher.job import Job
    from launcher.job.load import load
    from launcher.results.rows import Mean, Result
    from launcher.runs.log import Stream
    from launcher.runs.record import Record
    from launcher.runs.submission import Preview

__version__ = "0.3.0"
__all__ = [
    "Handle",
    "Job",
    "LaunchError",
    "Mean",
    "Preview",
    "Record",
    "Result",
    "Status",
    "Stream",
    "Usage",
    "curves",
    "drain",
    "dry_run",
    "find",
    "load",
    "records",
    "recover",
    "rerun",
    "results",
    "status",
    "submit",
    "undrain",
    "usage",
]

# Imported on first use: `launch --help` passes through here too.
_MODULES = {
    "api.curves": ("curves",),
    "api.draining": ("drain", "undrain"),
    "api.usage": ("Usage", "usage"),
    "api.handle": ("Handle", "find"),
    "api.records": ("records", "recover"),
    "api.rerun": ("rerun",),
    "api.results": ("results",),
    "api.status": ("Status", "status"),
    "api.submit": ("dry_run", "submit"),
    "errors": ("LaunchError",),
    "results.rows": ("Mean", "Result"),
    "runs.record": ("Record",),
    "runs.log": ("Stream",),
    "runs.submission": ("Preview",),
    "job": ("Job",),
    "job.load": ("load",),
}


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
