"""Writes a job as the keys of a job file again: for a file, for a command line, or to change some of them."""

import math
import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from launcher.job import requirements
from launcher.job.definition import PROJECT_DIR, Build, EnvFile, Gpus, Job
from launcher.job.shell import quote

_AS_THEY_ARE = (
    *("snapshot", "workdir", "guard", "cpu_fallback", "env", "secrets", "metrics", "retries", "priority", "cpus"),
    *("ipc", "network", "user", "torchrun", "samples", "parallel", "nodes", "notify", "preemptible"),
    *("entrypoint", "cap_add", "fail_fast", "search", "prune"),
)
_DURATIONS = ("timeout", "idle_timeout", "stop_grace")
_SIZES = ("ram", "shm_size", "log_limit")


class _Dumper(yaml.SafeDumper):
    """Writes text as job files read it, so `0.1` needs no quotes. Those that are needed are double, for the shell."""

    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and value not in ("", "~", "null"):
            return "tag:yaml.org,2002:str"
        return str(super().resolve(kind, value, implicit))  # type: ignore[no-untyped-call]

    def choose_scalar_style(self) -> str:
        return super().choose_scalar_style().replace("'", '"')

    def represent_data(self, data: Any) -> yaml.Node:
        return super().represent_data(_as_text(data) if isinstance(data, int | float) else data)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def as_keys(job: Job) -> dict[str, Any]:
    """Return the keys that load as this job from its folder, without those that are at their defaults."""
    folder = Path(job.file).parent.resolve()
    default = Job(job.file, Path(job.file).stem if job.has_file else Path(job.file).name, str(folder), "")
    keys: dict[str, Any] = {
        "name": job.name != default.name and job.name,
        "image": _build(job.build, folder) if job.build else job.image != default.image and job.image,
        "command": job.command,
        "code": job.code != default.code and _path(job.code, folder),
        "gpus": job.gpus != default.gpus and _gpus(job.gpus),
        "mounts": [_set_fields(mount) | {"source": _path(mount.source, folder)} for mount in job.mounts],
        "env_file": [_env_file(file, folder) for file in job.env_file],
        "devices": list(map(str, job.devices)),
        "tmpfs": [f"{path}:{options}" if options else path for path, options in job.tmpfs.items()],
        "ulimits": {
            name: limit.soft if limit.soft == limit.hard else asdict(limit) for name, limit in job.ulimits.items()
        },
        "pip": list(_pip(job, folder)),
        "objective": job.objective and {job.objective.direction: job.objective.metric},
        "prepare": job.prepare and _set_fields(job.prepare),
        "data_at": [posixpath.relpath(place, PROJECT_DIR) for place in job.data_at],
        "ports": [f"{port.host}:{port.container}" if port.host else port.container for port in job.ports],
        "sweep": _sweep(job),
        "slurm": _set_fields(job.slurm),
        **{key: (mib := getattr(job, f"{key}_mib")) and _size(mib) for key in _SIZES},
    }
    changed = {key: value for key, value in vars(job).items() if value != getattr(default, key)}
    return (
        {key: value for key, value in keys.items() if value}
        | {key: _duration(changed[key]) for key in _DURATIONS if key in changed}
        | {key: changed[key] for key in _AS_THEY_ARE if key in changed}
        | ({"snapshot": False} if job.in_place else {})
    )


def as_file(job: Job) -> str:
    """Return the text of a job file for the job's folder."""
    keys = {"name": job.name} | as_keys(job)
    return "".join(f"{key}: {as_yaml([value])[1:-1]}\n" for key, value in keys.items())


def as_command_line(job: Job, options: Sequence[str] = ()) -> str:
    """Return a line for bash that runs the job without its file, with these options of `launch`."""
    keys, words = as_keys(job), ["launch", *options]
    command = keys.pop("command")
    command = command.strip() if isinstance(command, str) else command
    if isinstance(command, str) or "=" in command[0] or len(command) == 1 or job.args:
        keys["command"] = command
        rest = job.args
    else:
        rest = command
    keys.pop("name", None)
    keys |= {"pip": list(map(requirements.masked, keys["pip"]))} if "pip" in keys else {}
    words += [f"--name={job.name}"]
    for key, value in keys.items():
        # `--set` would read `[ -f x ] && …` as YAML. This prefix changes neither a path nor a command.
        is_bracketed = isinstance(value, str) and value.startswith(("[", "{"))
        prefix = "" if not is_bracketed else "./" if key == "metrics" else " "
        words += ["--set", f"{key}={prefix}{_as_text(value)}"]
    line = " ".join(map(quote, [*words, *(["--", *rest] if rest else [])]))
    return f"cd {quote(os.path.dirname(job.file))} && {line}"


def _as_text(value: object) -> str:
    if isinstance(value, dict | list | tuple):
        return as_yaml(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_yaml(value: object) -> str:
    """Write a list or a mapping in brackets."""
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": math.inf}
    return str(yaml.dump(value, Dumper=_Dumper, default_flow_style=True, **options)).strip()


def _set_fields(value: Any) -> dict[str, Any]:
    return {key: each for key, each in asdict(value).items() if each}


def _path(path: str, folder: Path) -> str:
    """Return a path as relative if it lies in the folder or above it, so that the project can be moved."""
    if not Path(path).is_relative_to(folder) and not (folder.is_relative_to(path) and path != "/"):
        return path
    relative = os.path.relpath(path, folder)
    return relative if relative.split("/")[0] in (".", "..") else f"./{relative}"


def _size(mib: int) -> str:
    return f"{mib}MiB" if mib % 1024 else f"{mib // 1024}GiB"


def _duration(seconds: float) -> str:
    unit, length = next((each for each in (("h", 3600), ("m", 60)) if seconds and not seconds % each[1]), ("s", 1))
    return f"{seconds / length:.6f}".rstrip("0").rstrip(".") + unit


def _build(build: Build, folder: Path) -> dict[str, Any]:
    file = os.path.relpath(build.dockerfile, build.context)
    keys = {"build": _path(build.context, folder), "dockerfile": file != "Dockerfile" and file, "args": build.args}
    return {key: value for key, value in keys.items() if value}


def _env_file(file: EnvFile, folder: Path) -> str | dict[str, Any]:
    path = _path(file.path, folder)
    return path if file == EnvFile(file.path) else _set_fields(file) | {"path": path, "required": file.required}


def _gpus(gpus: Gpus) -> dict[str, Any]:
    keys = {"count": gpus.count} if gpus.count != (len(gpus.ids) or 1) else {}
    more = {
        "memory": _size(gpus.memory_mib) if isinstance(gpus.memory_mib, int) else gpus.memory_mib,
        "exclusive": gpus.exclusive,
        "ids": gpus.ids,
        "model": gpus.model,
        "order": gpus.order != ("ids" if gpus.ids else "pci") and gpus.order,
    }
    return keys | {key: value for key, value in more.items() if value}


def _pip(job: Job, folder: Path) -> Iterator[str]:
    for line in (line.strip().replace("\t", " ") for line in job.pip):
        if (local := requirements.local_line(line)) and local.path.startswith("./"):
            yield str(local._replace(path=_path(os.path.normpath(os.path.join(job.code, local.path)), folder)))
        elif line and not line.startswith("#"):
            yield line


def _sweep(job: Job) -> dict[str, Any]:
    sweep: dict[str, Any] = {}
    for name, values in job.sweep.items():
        if name in job.ranges:
            span = job.ranges[name]
            choice = span.values and {"distribution": "categorical", "values": span.values}
            sweep[name] = choice or {"min": span.min, "max": span.max} | _set_fields(span)
        elif name in job.stepped:
            step = int(values[1]) - int(values[0]) if values[1:] else 1
            sweep[name] = {"from": values[0], "to": values[-1]} | ({"step": step} if step > 1 else {})
        elif name == job.key_of(name):
            sweep[name] = list(values)
        else:
            key, *inner, last = name.split(".")
            for entry, value in zip(sweep.setdefault(key, [{} for _ in values]), values, strict=True):
                for part in inner:
                    entry = entry.setdefault(part, {})
                entry[last] = value
    return sweep
