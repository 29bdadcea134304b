"""The recipe of a `prepare` step: its command, the files that it runs, and the variables that those name.

Patterns, not a parser: they serve the shell as well, and the image's Python may be newer than ours.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from launcher.errors import suppress_and_log
from launcher.job import DATA_DIR, PROJECT_DIR, Job, Prepare
from launcher.job.command import words_of

_SCRIPTS = (".py", ".sh", ".bash", ".R", ".pl", ".jl")
_CONFIGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", "/Makefile")
_MAX_BYTES = 4 * 2**20
_PROSE = r'''(?s:""".*?""")|(?<!\S)#.*|\bprint\(f?(?:"[^"\n]*"|'[^'\n]*')|\becho\b[^;&|\n(`]*'''
"""Comments and messages, in which a file is only mentioned."""
_NO_NAME = r">\s*[^\s;&|]+|\$\{?\w+\}?"
"""Where output is sent, and variables."""
_IMPORT = r"\b(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*|[\w.,* \t]+)"


def recipe_of(step: Prepare, job: Job, code_dir: str) -> str:
    """Return a key that is the same for equal recipes, whichever project has them. `code_dir` holds the job's code."""
    variables = step.variables(job.env)
    files = _read_scripts(" ".join([*words_of(step.command), *variables.values()]), job, code_dir)
    words = {word for text in files.values() for word in re.findall(r"\w+", text)}
    variables |= {name: value for name, value in job.env.items() if name in words}
    contents = sorted((os.path.basename(path), text) for path, text in files.items())
    recipe = json.dumps([step.command, step.creates, variables, contents], sort_keys=True)
    return hashlib.sha256(recipe.encode()).hexdigest()[:16]


def _read_scripts(command: str, job: Job, code_dir: str) -> dict[str, str]:
    """Read the scripts and configuration files that a command names, and those that the scripts name or import.

    They are returned by their paths in the container.
    """
    sources = {PROJECT_DIR: code_dir} | {mount.target: mount.source for mount in job.mounts}
    search_path = [job.workdir, *job.env.get("PYTHONPATH", "").split(":")]
    files: dict[str, str] = {}
    # A JSON file that a script names is as often one that it writes.
    to_search: list[tuple[str, str, tuple[str, ...]]] = [(command, job.workdir, (*_CONFIGS, ".json"))]
    for text, own_folder, configs in to_search:
        search_path += re.findall(r"""(?:\bcd|\s-C)\s+["']?([\w./-]+)""", text)
        folders = {os.path.join(job.workdir, folder) for folder in (own_folder, *search_path)}
        paths = {os.path.normpath(os.path.join(folder, name)) for name in set(_names(text)) for folder in folders}
        for path in sorted(paths - files.keys()):
            if (content := _read(path, sources, (DATA_DIR, *job.data_at))) is None:
                continue
            if path.endswith(_SCRIPTS) or content.startswith("#!"):
                files[path] = content
                to_search.append((re.sub(_PROSE, " ", content), os.path.dirname(path), _CONFIGS))
            elif path.endswith(configs):
                files[path] = content
    return files


def _names(text: str) -> Iterator[str]:
    """Yield each path that a command or a script may mean."""
    text = text.replace("\\\n", " ")
    for word in re.findall(r"[\w./+-]+", re.sub(_NO_NAME, " ", text)):
        yield from ("Makefile",) if word == "make" else (word, word.lstrip("/"))  # As in `$(dirname $0)/lib.sh`.
    for module in re.findall(r"\s-m\s*([\w.]+)", text):
        yield from _module_files(f"{module}.__main__")
    for package, names in re.findall(_IMPORT, text):
        for name in re.findall(r"[\w.*]+", names):
            yield from _module_files(f"{package}.{name}" if package.strip(".") else package + name)


def _module_files(module: str) -> Iterator[str]:
    """Yield the files that importing a module may run."""
    path = "../" * (len(module) - len(module.lstrip(".")) - 1)
    for part in module.lstrip(".").split("."):
        yield from (f"{path}{part}.py", f"{path}{part}/__init__.py")
        path += f"{part}/"


def _read(path: str, sources: dict[str, str], data_places: tuple[str, ...]) -> str | None:
    """Read a small file by its path in the container. Those of the image and of the dataset cache are left out."""
    target = max((each for each in (*sources, *data_places) if f"{path}/".startswith(f"{each}/")), key=len, default="")
    if not target or target in data_places:
        return None
    file = sources[target] + path.removeprefix(target)
    with suppress_and_log("read a file of `prepare`", OSError):
        if os.path.isfile(file) and os.path.getsize(file) <= _MAX_BYTES:
            return os.fsdecode(Path(file).read_bytes())
    return None
