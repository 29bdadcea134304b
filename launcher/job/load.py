"""Loads a job file, with the changes from the command line."""

import os
import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from launcher import document
from launcher.document import DocumentError, Node
from launcher.errors import Exit, LaunchError
from launcher.job.command import check_command, check_placeholders
from launcher.job.keys import JOB, env_as_mapping
from launcher.job.model import CACHE_DIR, GUARD_DIR, OUTPUT_DIR, PROJECT_DIR, Job

_SHORT_FOR = {"gpus": "count", "prepare": "command"}


class JobFileError(LaunchError):
    """An error in a job file. It carries `where`, so that CI can point at the line."""

    def __init__(self, error: DocumentError) -> None:
        super().__init__(Exit.JOB_FILE, "job_file", str(error), error.hint)
        self.where = error.where


def load(path: str | os.PathLike[str], overrides: Iterable[str] = (), args: Sequence[str] = ()) -> Job:
    """Read a job file. `overrides` are `KEY=VALUE` as for `--set`; `args` are appended to the command."""
    if isinstance(overrides, str | dict) or isinstance(args, str):
        raise TypeError('overrides and args are lists of strings, like ["gpus.memory=4GiB"]')
    try:
        _refuse_lookalike(Path(path))
        root = document.read(Path(path))
        if root is None:
            raise DocumentError(f"{path}:1", "the file is empty", "It needs at least `command: python train.py`.")
        return _job(root, Path(path), overrides, args)
    except DocumentError as error:
        raise JobFileError(error) from None


def without_file(name: str, overrides: Iterable[str] = ()) -> Job:
    """Make a job of defaults in the current folder, for a session that brings its own command."""
    try:
        return _job(Node({"command": Node("true", name)}, name), Path(name), overrides, ())
    except DocumentError as error:
        raise JobFileError(error) from None


def locate(path: str, folder: Path) -> str:
    """Make a path absolute, as typed in a file of that folder."""
    return os.path.realpath(folder / os.path.expanduser(path))


def _refuse_lookalike(path: Path) -> None:
    if os.path.isdir(path):
        inside = sorted(path.glob("*.y*ml"), key=lambda file: (file.stem != "job", file))
        hint = f"Did you mean {inside[0]}?" if inside else f"`launch init {path}` writes one there."
        raise DocumentError(str(path), "is a folder, not a job file", hint)
    if path.suffix == ".py":
        hint = f"Write `command: python {path.name}` into a file job.yaml beside it, and launch that."
        raise DocumentError(str(path), "is a script, not a job file", hint)


def _job(root: Node, path: Path, overrides: Iterable[str], args: Sequence[str]) -> Job:
    if not isinstance(root.value, dict):
        found = "a list" if isinstance(root.value, list) else "plain text"
        raise root.error(f"the file holds {found}", "Write `key: value` lines, like `command: python train.py`.")
    nodes = dict(root.value)
    for override in overrides:
        _override(nodes, override)
    values = JOB.read(Node(nodes, root.where), "")

    file = Path(os.path.abspath(path))
    if file.is_relative_to("/dev/fd") or file.is_relative_to("/proc") or file.parent == Path("/dev"):
        file = Path.cwd() / file.name  # A pipe has no folder.
    values["code"] = locate(values.get("code", "."), file.parent)
    values["mounts"] = tuple(replace(m, source=locate(m.source, file.parent)) for m in values.get("mounts", ()))
    if isinstance(values.get("pip"), str):
        values["pip"] = _requirements(values["pip"], file.parent, nodes["pip"])
    values |= {f"{key}_mib": values.pop(key, None) for key in ("ram", "shm_size", "log_limit")}
    job = Job(**{"file": str(file), "name": file.stem, "args": tuple(map(str, args))} | values)

    for key, check in _CHECKS.items():
        try:
            check(job)
        except ValueError as error:
            raise nodes.get(key, root).error(f"{key}: {error}") from None
    return job


def _override(nodes: dict[str, Node], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted:
        raise LaunchError(Exit.USAGE, "usage", f"--set {dotted} is not KEY=VALUE", "Like --set gpus.memory=10GiB.")
    where = f"--set {dotted}"
    key, dot, inner = dotted.partition(".")
    is_variable = key == "env" and dot
    structured = text.startswith(("[", "{")) and not is_variable
    value = (document.parse(text, where) if structured else None) or Node(text, where, null=not text)
    grid = nodes["sweep"].value if "sweep" in nodes else ()
    if isinstance(grid, dict) and dotted in grid and dotted not in JOB.schema["properties"]:
        raise value.error(f"unknown key `{dotted}`", f"Did you mean `sweep.{dotted}`?")
    if not dot:
        nodes[key] = value
        return
    old = nodes.get(key)
    if old is None or old.null:
        entries = {}
    elif isinstance(current := (env_as_mapping(old) if is_variable else old).value, dict):
        entries = current
    elif key in _SHORT_FOR:
        entries = {_SHORT_FOR[key]: old}
    else:
        raise value.error(f"{key} has no keys inside it")
    nodes[key] = Node(entries | {inner: value}, where)


def _requirements(name: str, folder: Path, node: Node) -> tuple[str, ...]:
    try:
        return tuple(document.read_text(Path(locate(name, folder))).splitlines())
    except DocumentError as error:
        raise node.error(f"pip: {error}", "For packages, write a list: pip: [ogb==1.3.6].") from None


def check_again(job: Job) -> None:
    """Check a job that was loaded some time ago, or to which the settings have added mounts."""
    in_settings_too = "Check `code` and `mounts`, in the settings too."
    for check, hint in ((_check_code, in_settings_too), (_check_mounts, in_settings_too), (check_command, "")):
        try:
            check(job)
        except ValueError as error:
            raise JobFileError(DocumentError(job.file, str(error), hint)) from None


def _check_mounts(job: Job) -> None:
    targets = {PROJECT_DIR: "the code; set `code` instead", OUTPUT_DIR: "the output; use --output instead"}
    targets |= {CACHE_DIR: "the launcher's caches", GUARD_DIR: "the launcher's guard"}
    for mount in job.mounts:
        if not os.path.exists(mount.source):
            raise ValueError(f"{mount.source} does not exist, or you may not see it")
        if mount.target in targets:
            raise ValueError(f"{mount.target} is already taken by {targets[mount.target]}")
        targets[mount.target] = mount.source


def _check_code(job: Job) -> None:
    if not os.path.isdir(job.code):
        raise ValueError(f"{job.code} is not a folder")


def _check_workdir(job: Job) -> None:
    inside = posixpath.relpath(job.workdir, PROJECT_DIR)
    mounted = any(f"{job.workdir}/".startswith(f"{mount.target}/") for mount in job.mounts)
    if not inside.startswith("..") and not mounted and not os.path.isdir(Path(job.code, inside)):
        raise ValueError(f"{job.code} has no folder {inside}")


def _check_env(job: Job) -> None:
    for name, value in job.env.items():
        if name in job.secrets:
            raise ValueError(f"{name} is also listed under secrets")
        check_placeholders(value, job.sweep)


def _check_shm_size(job: Job) -> None:
    if job.shm_size_mib and job.ipc == "host":
        raise ValueError("has no effect with the host's IPC; add `ipc: private`")


def _check_prepare(job: Job) -> None:
    if job.prepare and "${{" in "".join([*job.prepare.command, *job.prepare.variables(job.env).values()]):
        raise ValueError("runs once for all runs, so it cannot use ${{ … }}")


def _check_parallel(job: Job) -> None:
    if job.parallel and not job.sweep:
        raise ValueError("limits the runs of a sweep, and this job has none")


_CHECKS: dict[str, Callable[[Job], None]] = {
    "code": _check_code,
    "mounts": _check_mounts,
    "workdir": _check_workdir,
    "name": lambda job: check_placeholders(job.name, job.sweep),
    "command": check_command,
    "env": _check_env,
    "shm_size": _check_shm_size,
    "prepare": _check_prepare,
    "parallel": _check_parallel,
}
