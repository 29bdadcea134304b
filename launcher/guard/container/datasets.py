"""Has all runs share what PyG's and OGB's dataset classes build, and build it one at a time."""

from __future__ import annotations

import fcntl
import functools
import inspect
import os
import pickle
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import IO, Any

from . import reporting

_LOCK_FILE = ".pyg-launch.lock"
_RANDOM_STATE = {
    "random": ("getstate", "setstate"),
    "numpy.random": ("get_state", "set_state"),
    "torch": ("get_rng_state", "set_rng_state"),
}

_locks: dict[str, IO[str] | None] = {}
"""Those that this process holds, by their roots."""
_after_last_build: dict[str, tuple[bytes, Any]] = {}
"""By generator: the state that was restored, and the state that the build had come to."""


def attach(module: ModuleType) -> None:
    """Wrap the dataset classes of a module of PyG's or OGB's that has just been imported."""
    for name, kind in list(vars(module).items()):
        is_own_class = inspect.isclass(kind) and kind.__module__ == module.__name__
        if is_own_class and name.endswith("Dataset") and "root" in inspect.signature(kind.__init__).parameters:
            kind.__init__ = _in_shared_root(kind.__init__)
            if "_process" in vars(kind):
                kind._download = _own_random_numbers()(kind._download)
                kind._process = _whole_or_absent(kind._process)


def _in_shared_root(init: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(init)

    @functools.wraps(init)
    def wrapper(*arguments: Any, **options: Any) -> None:
        bound = signature.bind(*arguments, **options)
        root = bound.arguments.get("root", signature.parameters["root"].default)
        # One that neither downloads nor processes only reads its root, where the run may have put the files itself.
        builds = any(getattr(arguments[0], name, True) for name in ("has_download", "has_process"))
        if not builds or not isinstance(root, (str, os.PathLike)) or "://" in str(root):
            return init(*arguments, **options)
        own = os.path.realpath(os.path.expanduser(root))
        shared = _shared_place(own)
        with _turn(shared):
            if shared == own:
                return init(*arguments, **options)
            bound.arguments["root"] = shared
            _copy_inputs(own, shared)
            init(*bound.args, **bound.kwargs)
            return _link_results(own, shared)

    return wrapper


def _shared_place(root: str) -> str:
    """Return where all runs have a root that lies in a folder of this run's own: its view, its home or /tmp."""
    with open("/proc/self/mounts", errors="surrogateescape") as table:
        points = [line.split(" ")[1].replace("\\040", " ") for line in table]
    mount = max((point for point in points if f"{root}/".startswith(f"{point.rstrip('/')}/")), key=len, default="/")
    if mount in (reporting.PROJECT_DIR, reporting.READ_ONLY_PROJECT_DIR) and reporting.LIVE_PROJECT_DIR in points:
        return reporting.LIVE_PROJECT_DIR + root[len(mount) :]
    is_in_tmp = mount == "/" and f"{root}/".startswith("/tmp/") and not root.startswith("/tmp/tmp")  # Not mkdtemp's.
    return os.environ.get(reporting.DATASETS_VARIABLE, "") + root if is_in_tmp or mount == reporting.HOME_DIR else root


def _copy_inputs(own: str, shared: str) -> None:
    """Share what the run has fetched into the root. Of a folder that has many uses, that is only `raw`."""
    is_general = own in (os.getcwd(), "/tmp", reporting.PROJECT_DIR, reporting.HOME_DIR)
    for name in os.listdir(own) if os.path.isdir(own) else ():
        if not os.path.lexists(f"{shared}/{name}") and not os.path.islink(f"{own}/{name}"):
            if os.path.isdir(f"{own}/{name}") and (name == "raw" or not is_general):
                shutil.copytree(f"{own}/{name}", f"{shared}/{name}", symlinks=True)
            elif not is_general:
                shutil.copy2(f"{own}/{name}", f"{shared}/{name}")


def _link_results(own: str, shared: str) -> None:
    """Let the script find what was built under the root that it knows."""
    try:
        os.makedirs(own, exist_ok=True)
        for name in set(os.listdir(shared)) - {_LOCK_FILE}:
            if not os.path.lexists(f"{own}/{name}") and os.path.isdir(f"{shared}/{name}"):
                reporting.add_line(f"{os.getpid()}{reporting.FILE_USE_SUFFIX}", f"linked 0 {own}/{name}")
                os.symlink(f"{shared}/{name}", f"{own}/{name}")
    except OSError as error:
        reporting.log_error(f"cannot link {own} to the shared dataset: {error!r}")


@contextmanager
def _turn(root: str) -> Iterator[None]:
    """Hold the lock of a root. Its file lists what is being built, which is torn if the next holder finds the list."""
    if root in _locks:
        yield
        return
    _locks[root] = lock = _lock(root)
    try:
        _remove_torn_files(root)
        yield
    finally:
        del _locks[root]
        if lock:
            try:
                os.unlink(f"{root}/{_LOCK_FILE}")
            except OSError as error:
                reporting.log_error(f"cannot remove the lock of {root}: {error!r}")
            fcntl.flock(lock, fcntl.LOCK_UN)  # Workers that were forked meanwhile have it open too.
            lock.close()


def _lock(root: str) -> IO[str] | None:
    path = f"{root}/{_LOCK_FILE}"
    try:
        os.makedirs(root, exist_ok=True)
        while True:
            file = open(path, "a+", errors="surrogateescape")  # noqa: SIM115
            if os.fstat(file.fileno()).st_uid == os.getuid():
                os.fchmod(file.fileno(), 0o666)
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(file.fileno())):
                return file
            file.close()
    except OSError as error:  # As in a folder that is read-only, where nobody builds.
        reporting.log_error(f"cannot lock {root}: {error!r}")
        return None


def _remove_torn_files(root: str) -> None:
    if lock := _locks[root]:
        lock.seek(0)
        for name in lock.read().splitlines():
            if not name.startswith(("/", "..")) and os.path.isfile(path := os.path.join(root, name)):
                os.unlink(path)
        lock.truncate(0)


def _whole_or_absent(step: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap the step that processes a dataset. Raw files are never removed: people copy those in by hand."""

    @functools.wraps(step)
    def wrapper(dataset: Any) -> None:
        root = next(reversed(_locks), None)
        if root is None or not (lock := _locks[root]):
            return step(dataset)
        if not (missing := [path for path in dataset.processed_paths if not os.path.exists(path)]):
            return step(dataset)
        lock.writelines(f"{os.path.relpath(os.path.realpath(path), root)}\n" for path in missing)
        lock.flush()
        try:
            with _own_random_numbers():
                step(dataset)
            lock.truncate(0)
        finally:
            _remove_torn_files(root)
        return None

    return wrapper


@contextmanager
def _own_random_numbers() -> Iterator[None]:
    """Leave the generators as they were, so that the run that builds draws the same numbers as one that only loads.

    A second build goes on where the first ended, or a test set would repeat the training set.
    """
    modules = {name: sys.modules[name] for name in _RANDOM_STATE if name in sys.modules}
    before = {name: getattr(module, _RANDOM_STATE[name][0])() for name, module in modules.items()}
    for name, (restored, reached) in _after_last_build.items():
        if _as_bytes(before[name]) == restored:
            getattr(modules[name], _RANDOM_STATE[name][1])(reached)
    yield
    for name, module in modules.items():
        get_state, set_state = (getattr(module, each) for each in _RANDOM_STATE[name])
        _after_last_build[name] = _as_bytes(before[name]), get_state()
        set_state(before[name])


def _as_bytes(state: Any) -> bytes:
    return pickle.dumps(state.tolist() if hasattr(state, "tolist") else state)
