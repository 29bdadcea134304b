"""Makes a job from a file, a command line or a mapping, with the changes from the command line."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from string import Template
from typing import Any

from launcher import document
from launcher.chosen_host import is_elsewhere
from launcher.document import DocumentError, Node
from launcher.document.shapes import UnknownKeyError
from launcher.errors import suppress_and_log, usage_error
from launcher.job import sbatch, sweep
from launcher.job.checks import InvalidKeyError, check, check_files, checking
from launcher.job.command import for_all_parameters, placeholders, program_name, words_of
from launcher.job.definition import BUILT_IMAGE, EACH_COMMAND, PROJECT_DIR, Build, Job, Option, Override, Range, is_seed
from launcher.job.keys import JOB, env_as_mapping
from launcher.job.paths import locate, locate_expanded
from launcher.job.scripts import read_script
from launcher.spelling import closest
from launcher.values import replace

_SHORT_FOR = {"gpus": "count", "prepare": "command"}
_OF_DRAWS = ("samples", "search", "prune")


def load(
    path: str | os.PathLike[str] | Mapping[str, object],
    overrides: Iterable[Override] = (),
    args: Sequence[str] = (),
    *,
    commands: str | os.PathLike[str] | None = None,
    independent: bool = False,
) -> Job:
    """Read a job file, or take a mapping of its keys, whose paths count from the current folder.

    `overrides` are `KEY=VALUE` as for `--set`; `args` are appended to the command. `commands` is a file whose lines
    take the place of the job's command and sweep, and `independent` lets them run different programs.
    """
    if isinstance(args, str):
        raise TypeError('args is a list of strings, like ["--epochs", "5"]')
    if isinstance(path, Mapping):
        root, file, has_file = document.from_value(path, "the job"), Path.cwd(), False
    else:
        root, file, has_file = _read_job_file(Path(path)), Path(os.path.abspath(path)), True
        if _is_pipe(file):
            file = Path.cwd() / file.name  # A pipe has no folder.
    if commands is None or not isinstance(root.value, dict):
        return _job(root, file, overrides, args, has_file)

    from launcher.job import commands_file

    source, text = "stdin" if commands == "-" else str(commands), commands_file.read(commands)
    lines = commands_file.parse(text, source, independent)
    grid = Node({"command": Node([Node(line.text, line.where) for line in lines], source)}, source)
    nodes = {key: node for key, node in root.value.items() if key not in _OF_DRAWS}
    nodes |= {"command": Node(EACH_COMMAND, source), "sweep": grid}
    if not has_file:
        is_named = commands != "-" and not _is_pipe(Path(commands))
        nodes.setdefault("name", Node(Path(commands).stem if is_named else program_name(lines[0].text), source))
        overrides = [*sbatch.options(text), *overrides]
    job = _job(Node(nodes, root.where), file, overrides, args, has_file)
    commands_file.check_cards(lines, job)
    return job


def _is_pipe(file: Path) -> bool:
    return file.is_relative_to("/dev/fd") or file.is_relative_to("/proc") or file.parent == Path("/dev")


def from_command_line(words: Sequence[str], overrides: Sequence[Override] = ()) -> Job:
    """Make the job for `launch -- WORDS`. Where an override gives the command, the words are its arguments.

    As in a shell, leading `NAME=value` words are variables. A single word with spaces in it is a shell's command line.
    Where the program is a script, its `#SBATCH` lines give keys, which the overrides can change.
    """
    keys: dict[str, object] = {}
    args: Sequence[str] = ()
    if any(isinstance(each, str) and each.startswith("command=") for each in overrides):
        args = words
    else:
        variables = list(takewhile(re.compile(r"[A-Za-z_]\w*=").match, words[:-1]))
        first, *rest = words[len(variables) :] or [""]
        is_script = not rest and re.search(r"[\s=]", first) and not os.path.isfile(first)
        keys = {"command": first if is_script else [first, *rest], "env": variables}
        overrides = [*sbatch.options(read_script(Path(first)) or ""), *overrides]
    return _job(document.from_value(keys, "the command line"), Path.cwd(), overrides, args, has_file=False)


def from_file_or_script(path: str, overrides: Sequence[Override], args: Sequence[str]) -> Job:
    """Make the job for `launch FILE -- ARGS`, where the file is a job file or a shell script."""
    if read_script(Path(path)) is None:
        return load(path, overrides, args)
    if (inside := os.path.relpath(path)).startswith("../"):
        hint = f"The job sees only the current folder. Change to one that holds {os.path.basename(path)}."
        raise DocumentError(path, "lies outside the current folder", hint)
    return from_command_line([f"./{inside}", *args], overrides)


def with_overrides(job: Job, overrides: Iterable[Override]) -> Job:
    """Return a job with some keys changed, and checked anew."""
    from launcher.job.export import as_keys

    root = document.from_value(as_keys(job.without_sent_variables()) | {"name": job.name}, "the recorded job")
    changed = replace(_job(root, Path(job.file), overrides, job.args), inputs=job.inputs, has_file=job.has_file)
    if job.origin and changed.env_file:
        changed = replace(changed, origin=replace(job.origin, env_file=(), from_files=()))
    elif job.origin:  # As on one machine, the job's own keys go before its env files.
        sent = tuple(name for name in job.origin.from_files if name not in (*changed.env, *changed.secrets))
        env = changed.env | {name: job.env[name] for name in sent if name in job.env}
        secrets = (*changed.secrets, *(name for name in sent if name in job.secrets))
        changed = replace(changed, env=env, secrets=secrets, origin=replace(job.origin, from_files=sent))
    # The draws of a search's winners do not follow from their ranges.
    kept = [
        name for name, span in job.ranges.items() if (span, job.samples) == (changed.ranges.get(name), changed.samples)
    ]
    return replace(changed, sweep=changed.sweep | {name: job.sweep[name] for name in kept})


def check_again(job: Job) -> None:
    """Check a job that was loaded some time ago, or to which the settings have added mounts."""
    try:
        check_files(job)
    except InvalidKeyError as error:
        hint = "Check `code` and `mounts`, in the settings too." if error.key in ("code", "mounts") else ""
        raise DocumentError(job.source, str(error), hint) from None


def _read_job_file(path: Path) -> Node:
    if os.path.isdir(path):
        inside = _yaml_files(path)
        hint = f"Did you mean {inside[0]}?" if inside else f"`launch init {path}` writes one there."
        raise DocumentError(str(path), "is a folder, not a job file", hint)
    if path.suffix == ".py" or read_script(path) is not None:
        typed = f"-- python {path}" if path.suffix == ".py" else path
        command = f"python {path.name}" if path.suffix == ".py" else f"./{path.name}"
        hint = f"Type `launch {typed}`, or put `command: {command}` in a job.yaml beside it."
        raise DocumentError(str(path), "is a script, not a job file", hint)
    try:
        root = document.read(path)
    except DocumentError as error:
        if not os.path.lexists(path):
            error.hint = _hint_for_absent(path)
        raise
    if root is None:
        raise DocumentError(f"{path}:1", "the file is empty", "It needs at least `command: python train.py`.")
    return root


def _hint_for_absent(path: Path) -> str:
    beside = {file.stem: file for file in _yaml_files(path.parent)}
    if guess := closest(path.stem, beside):
        return f"Did you mean {beside[guess]}?"
    return "Check the path. `launch init` writes a job file, and `launch -- COMMAND` needs none."


def _yaml_files(folder: Path) -> list[Path]:
    """Return the YAML files in a folder, job.yaml first."""
    with suppress_and_log(f"list {folder}", OSError):
        return sorted(folder.glob("*.y*ml"), key=lambda file: (file.stem != "job", file))
    return []


def _job(root: Node, path: Path, overrides: Iterable[Override], args: Sequence[str], has_file: bool = True) -> Job:
    """Build and check a job. `path` is its file, or without one its folder."""
    if isinstance(overrides, str | dict | Option):
        raise TypeError('overrides is a list of strings, like ["gpus.memory=4GiB"]')
    if not isinstance(root.value, dict):
        found = "a list" if isinstance(root.value, list) else "plain text"
        raise root.error(f"the file holds {found}", "Write `key: value` lines, like `command: python train.py`.")
    nodes = dict(root.value)
    if "parameters" in nodes and nodes.keys() & {"method", "program"}:
        from launcher.job import wandb_sweep

        raise root.error("this is a W&B sweep", wandb_sweep.advice(nodes))
    for override in overrides:
        _apply_override(nodes, override)
    values = _read_keys(Node(nodes, root.where))
    forms = (Range, sweep.Choices) if "search" in values else Range
    has_draws = any(isinstance(each, forms) for each in values.get("sweep", {}).values())
    if nodes.get("sweep") is not root.value.get("sweep") and not has_draws:  # An override has replaced the last range.
        values = {
            key: each for key, each in values.items() if key not in _OF_DRAWS or nodes[key] is not root.value.get(key)
        }
    file = path if has_file else path / program_name(values["command"])
    values = {"file": str(file), "name": file.stem if has_file else file.name, "has_file": has_file} | values
    try:
        return _from_values(values | {"args": tuple(map(str, args))}, file.parent)
    except InvalidKeyError as error:
        raise nodes.get(error.key, root).error(f"{error.key}: {error}", error.hint) from None


def _read_keys(root: Node) -> dict[str, Any]:
    try:
        return dict(JOB.read(root, ""))
    except UnknownKeyError as error:
        from launcher.job.foreign_keys import answer_for

        error.hint = answer_for(error.key, or_misspelt=not error.guess) or error.hint
        raise


def _from_values(values: dict[str, Any], folder: Path) -> Job:
    """Make a checked job of the values of its keys, whose paths count from that folder."""
    values["in_place"] = values.get("snapshot") is False
    with checking("code"):
        values["code"] = locate_expanded(values.get("code", "."), folder)
    with checking("mounts"):
        mounts = values.get("mounts", ())
        values["mounts"] = tuple(replace(each, source=_source(each.source, folder, values["code"])) for each in mounts)
    with checking("env_file"):
        files = values.get("env_file", ())
        values["env_file"] = tuple(replace(each, path=locate_expanded(each.path, folder)) for each in files)
    values |= {f"{key}_mib": values.pop(key, None) for key in ("ram", "shm_size", "log_limit")}
    with checking("sweep"):
        values |= _expanded_sweep(values)
    if isinstance(values.get("image"), dict):
        with checking("image"):
            values |= _built_image(values["image"], folder)
    if "pip" in values:
        from launcher.job import requirements

        is_no_file = isinstance(values["pip"], str) and not os.path.exists(locate(values["pip"], folder))
        hint = "For packages, write a list: pip: [ogb==1.3.6]." if is_no_file else ""
        with checking("pip", hint):
            values["pip"] = requirements.resolve(values["pip"], folder, Path(values["code"]))

    job = Job(**values)
    if "args" in for_all_parameters(job):
        from launcher.job.all_parameters import underscored

        job = replace(job, underscored=underscored(job))
    check(job)
    return job


def _source(path: str, folder: Path, project: str) -> str:
    """Locate a mount. For another machine, one that lies outside the project stays as it was typed."""
    if not is_elsewhere():
        return locate_expanded(path, folder)
    with suppress_and_log(f"locate {path} here", ValueError):
        if Path(found := locate_expanded(path, folder)).is_relative_to(project):
            return found
    return path


def _expanded_sweep(values: dict[str, Any]) -> dict[str, Any]:
    typed, command, metrics = values.get("sweep", {}), values["command"], values.get("metrics")
    texts = [values["name"], *words_of(command), *values.get("env", {}).values()]
    used = placeholders(" ".join([*texts, metrics if isinstance(metrics, str) else ""]))
    for name, each in typed.items():
        if isinstance(each, sweep.Choices) and "search" in values and not is_seed(name):
            typed[name] = each.as_range()
    ranges = {name: each for name, each in typed.items() if isinstance(each, Range)}
    stepped = tuple(name for name, each in typed.items() if isinstance(each, sweep.Steps))
    folders = {PROJECT_DIR: values["code"]} | {mount.target: mount.source for mount in values["mounts"]}
    for name, each in typed.items():
        if isinstance(each, sweep.Glob):
            typed[name] = sweep.matches(each.pattern, values.get("workdir", PROJECT_DIR), folders)
    return {
        "sweep": sweep.expand(typed, values.get("samples") if ranges else None, used),
        "ranges": ranges,
        "stepped": stepped,
        "dotted_keys": tuple(name for name in typed if "." in name),
    }


def _built_image(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    context = locate_expanded(values["build"], folder)
    if not os.path.isdir(context):
        raise ValueError(f"{context} is not a folder; `build` names the folder, and `dockerfile` a file in it")
    file = os.path.normpath(os.path.join(context, values.get("dockerfile", "Dockerfile")))
    if not os.path.isfile(file):
        raise ValueError(f"{file} does not exist")
    label = re.sub(r"[^\w.-]+", "-", os.path.basename(context), flags=re.ASCII).strip("-.")[:60] or "image"
    args = values.get("args", {})
    base = _base_image(document.read_text(Path(file)), args)
    return {"image": f"{BUILT_IMAGE}:{label}", "build": Build(context, file, args, base)}


def _base_image(dockerfile: str, args: Mapping[str, str]) -> str | None:
    """Return the image of the last FROM line, so that it can be judged before it is pulled. None where in doubt."""
    arguments = {**dict(reversed(re.findall(r'(?im)^ *ARG +(\w+)="?([^\s"]*)', dockerfile))), **args}
    base, stages = "", dict[str, str]()
    for image, stage in re.findall(r"(?im)^ *FROM +(?:--\S+ +)*(\S+)(?: +AS +(\S+))?\s*$", dockerfile):
        name = Template(image).safe_substitute(arguments)
        base = stages[stage.lower()] = stages.get(name.lower(), name)
    return base if re.fullmatch(r"[\w./:@-]+", base) and base != "scratch" else None


def _apply_override(nodes: dict[str, Node], override: Override) -> None:
    """Change the keys of a job file in place."""
    dotted, value = _parse_override(override)
    grid = nodes["sweep"].value if "sweep" in nodes else ()
    if isinstance(grid, dict) and dotted in grid and dotted not in JOB.schema["properties"]:
        raise value.error(f"unknown key `{dotted}`", f"Did you mean `sweep.{dotted}`?")
    key, dot, inner = dotted.partition(".")
    if not dot:
        nodes[key] = value
        return
    entries = _entries(key, nodes.get(key), value) | {inner: value}
    if key in ("sweep", "metrics") and value.null:
        del entries[inner]
    nodes[key] = Node(entries, value.where)


def _parse_override(override: Override) -> tuple[str, Node]:
    if isinstance(override, Option):
        return override.key, Node(override.text, override.flag)
    dotted, equals, text = override.partition("=")
    if not equals or not dotted:
        raise usage_error(f"--set {dotted} is not KEY=VALUE", "Like --set gpus.memory=10GiB.")
    where = f"--set {dotted}"
    is_structured = text.startswith(("[", "{")) and not dotted.startswith(("env.", "metrics."))
    return dotted, (document.parse(text, where) if is_structured else None) or Node(text, where, null=not text)


def _entries(key: str, old: Node | None, new: Node) -> dict[str, Node]:
    """Return the keys inside a key, whose short form may have been written."""
    if old is None or old.null:
        return {}
    if isinstance(current := (env_as_mapping(old) if key == "env" else old).value, dict):
        return current
    if key in _SHORT_FOR:
        return {_SHORT_FOR[key]: old}
    raise new.error(f"{key} has no keys inside it")
