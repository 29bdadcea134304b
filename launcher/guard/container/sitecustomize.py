"""Arranges for the guard to be loaded with torch. Every Python process of a GPU job runs this as it starts.

So it imports nothing that Python has not loaded already, and it leaves `sys.path` as it would be without us.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _TorchFinder:
    """Lets the other finders find torch, and wraps its loader. Libraries also look for torch without importing it."""

    _is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "torch" or self._is_searching:
            return None
        from importlib.util import find_spec

        self._is_searching = True
        try:
            spec = None if name in sys.modules else find_spec(name)
        finally:
            self._is_searching = False
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _TorchLoader(spec)  # type: ignore[assignment]
        return spec


class _TorchLoader:
    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, torch: "ModuleType") -> None:
        torch.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(torch)
        try:
            _load_guard().attach(torch)
        except Exception as error:
            _log_error(f"cannot load the guard: {error!r}")


def _load_guard() -> "ModuleType":
    from importlib import import_module, util

    spec = util.spec_from_file_location("pyg_launch_guard", os.path.join(_FOLDER, "__init__.py"))
    assert spec
    sys.modules[spec.name] = util.module_from_spec(spec)
    return import_module(f"{spec.name}.hooks")


def _log_error(text: str) -> None:
    """Tell the supervisor, as `exchange.log_error` does. The job's own output is no place for it."""
    try:
        with open(os.path.join(_FOLDER, "reports", f"{os.getpid()}.error"), "w") as file:
            file.write(text)
    except OSError:
        pass  # There is nowhere else to log it.


def _restore_path() -> None:
    # `PYTHONPATH=$PYTHONPATH:src` also names the working folder where the variable was unset, and scripts rely on that.
    was_extended = "LAUNCH_PYTHONPATH_WAS_UNSET" in os.environ and os.pathsep in os.environ.get("PYTHONPATH", "")
    sys.path[:] = [os.getcwd() if entry == _FOLDER else entry for entry in sys.path if was_extended or entry != _FOLDER]


def _run_next_sitecustomize() -> None:
    """Run the image's or the job's own `sitecustomize`, which this file has hidden."""
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _TorchFinder())
    _restore_path()
    _run_next_sitecustomize()
