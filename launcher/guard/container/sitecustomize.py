"""Arranges for the guard's parts to be loaded with torch, PyG and OGB. Every Python process of a job runs this first.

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
_PACKAGE = "pyg_launch_guard"


class _Finder:
    """Lets the other finders find a module, and wraps its loader. Libraries also look for torch and leave it."""

    def __init__(self) -> None:
        self._searched_for: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name in self._searched_for or not (parts := _parts_for(name)):
            return None
        from importlib.util import find_spec

        self._searched_for.add(name)
        try:
            spec = None if name in sys.modules else find_spec(name)
        finally:
            self._searched_for.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, parts)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: "ModuleSpec", parts: "list[str]") -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._parts = parts

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        for part in self._parts:
            _attach(part, module)


def _parts_for(module: str) -> "list[str]":
    """Return the guard's modules that attach themselves to that one."""
    if module == "torch":
        wanted = {"device": "LAUNCH_GPU" in os.environ, "hooks": os.path.exists(f"{_FOLDER}/limits.json")}
        return ["graph_cache", *(part for part, is_wanted in wanted.items() if is_wanted)]
    return ["datasets"] if module == "torch_geometric.data.dataset" or module.startswith("ogb.") else []


def _attach(part: str, *modules: "ModuleType") -> None:
    try:
        if _PACKAGE not in sys.modules:
            sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
            sys.modules[_PACKAGE].__path__ = [_FOLDER]
        __import__(f"{_PACKAGE}.{part}")
        sys.modules[f"{_PACKAGE}.{part}"].attach(*modules)
    except Exception as error:
        _log_error(f"cannot load the guard: {error!r}")


def _log_error(text: str) -> None:
    """Tell the supervisor, as `reporting.log_error` does. The job's own output is no place for it."""
    try:
        with open(os.path.join(_FOLDER, "reports", f"{os.getpid()}.error"), "w") as file:
            file.write(text)
    except OSError:
        pass  # There is nowhere else to log it.


def _report_packages() -> None:
    """Name what is installed, as the folders of its metadata do. The last Python to start has the last word."""
    try:
        folders = [entry for entry in reversed(sys.path) if entry.endswith("-packages") and os.path.isdir(entry)]
        names = [
            name for folder in folders for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info"))
        ]
        with open(os.path.join(_FOLDER, "reports", "packages"), "w", errors="replace") as file:
            file.write("\n".join([f"python-{sys.version.split()[0]}.dist-info", *names]))
    except OSError as error:
        _log_error(f"cannot list the packages: {error!r}")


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
    sys.meta_path.insert(0, _Finder())
    if "LAUNCH_BYTECODE" in os.environ:
        _attach("bytecode")
    _attach("file_use")
    _restore_path()
    _report_packages()
    _run_next_sitecustomize()
