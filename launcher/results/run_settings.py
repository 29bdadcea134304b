"""What tells one experiment from another: its parameters, arguments, variables, image and data, by name."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

from launcher.errors import suppress_and_log
from launcher.job import Job, Mount
from launcher.values import replace

RunSettings = dict[str, str]
Experiment = frozenset[tuple[str, str]]
"""What a rerun must share with a run to stand in for it."""

_PLACEHOLDER = re.compile(r"\$\{\{\s*([^{}\s]*)\s*\}\}")
_OPTION = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"\+{0,2}([A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)
"""As Hydra takes them."""
_DOTTED_KEY = re.compile(r"(?!.*\.(?:py|sh|ya?ml|json|toml|txt|csv|pt|pth|ckpt)$)[a-z_]\w*(?:\.[a-z_]\w*)+")
"""As GraphGym takes them, with the value in the next word."""
_TO_A_LOG = re.compile(r"""(?:\s+(?:[12&]?>>?|\|&?\s*tee(?: -a)?)\s*(?:"[^"\s]*"|[^\s'"])+)+$""")
_NUMBER = re.compile(r"[-+]?[0-9.]+(?:e[-+]?[0-9]+)?")


def settings_of(job: Job) -> RunSettings:
    """Return the parameters, arguments and variables of one run."""
    job = job.without_sent_variables()
    typed = _named(_words(job), "command") | _named(job.args, "arguments")
    settings = dict(job.parameters)
    for prefix, found in (("--", typed), ("env.", job.env)):
        for name, value in found.items():
            settings[prefix + name if name in settings else name] = _PLACEHOLDER.sub(r"${{\1}}", value)
    return settings


def _all_settings_of(job: Job) -> RunSettings:
    """Return the settings of one run, after its name and what it runs with: image, code and data."""
    project = job.origin.project if job.origin else job.code  # Each host has its copy in another place.
    found = {
        "name": job.name,
        "image": job.build.dockerfile if job.build else job.image,
        "build_args": job.build and " ".join(sorted(map("=".join, job.build.args.items()))),
        "code": job.code,
        "pip": " ".join(word for line in job.pip if not line.lstrip().startswith("#") for word in line.split()),
        "workdir": job.workdir,
        "entrypoint": " ".join(job.entrypoint or ()),
        "env_file": " ".join(file.path for file in (job.env_file or (job.origin.env_file if job.origin else ()))),
        "mounts": _mounts(job.mounts),
        "inputs": _mounts(job.inputs),
    }
    settings = settings_of(job)
    found = {name: value.replace(job.code, project) for name, value in found.items() if value}
    return {f"job.{name}" if name in settings else name: str(value) for name, value in found.items()} | settings


def experiment_of(job: Job) -> Experiment:
    """Return all settings of one run but its name."""
    return frozenset(_all_settings_of(replace(job, name="")).items())


def shown_settings(jobs: Sequence[Job]) -> list[RunSettings]:
    """Return all settings of each run, but for options that pass a parameter on in every run that has it."""
    jobs = [_by_its_arguments(job) for job in jobs]
    settings = [_all_settings_of(job) for job in jobs]
    having = Counter(name for job in jobs for name in job.sweep)
    redundant = {
        (name, value)
        for (name, value), count in Counter(item for each in settings for item in each.items()).items()
        if name != "command" and (found := _PLACEHOLDER.fullmatch(value)) and count == having[found[1]]
    }
    return [dict(item for item in each.items() if item not in redundant) for each in settings]


def _by_its_arguments(job: Job) -> Job:
    """Let a run of `--commands` be told by its program and arguments, and not by its whole line or its log file."""
    if not isinstance(job.command, str) or job.parameters.get("command") != job.command:
        return job
    sweep = {name: values for name, values in job.sweep.items() if name != "command"}
    return replace(job, command=_TO_A_LOG.sub("", job.command), sweep=sweep)


def differing(settings: Sequence[RunSettings]) -> list[str]:
    """Return the names whose values are not the same everywhere."""
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if any(each.get(name) != settings[0].get(name) for each in settings)]


def parse_number(text: str) -> float | None:
    """Return the number that a text is, or None."""
    return float(text) if re.fullmatch(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?", text) else None


def _mounts(mounts: Sequence[Mount]) -> str:
    return " ".join(sorted(f"{mount.source}:{mount.target}" for mount in mounts))


def _words(job: Job) -> Sequence[str]:
    if not isinstance(job.command, str):
        return job.command
    script = _PLACEHOLDER.sub(r"${{\1}}", job.command).replace("\\\n", " ")
    with suppress_and_log("split a command into words", ValueError):
        return shlex.split(script)
    return script.split()


def _named(words: Sequence[str], rest: str) -> RunSettings:
    """Name each value after its option, as in `--lr 0.1`, `--lr=0.1` or `lr=0.1`. Other words go under `rest`."""
    values: dict[str, list[list[str]]] = {}
    waiting: list[str] | None = None  # The values of the option that the next word may belong to.
    for before, word, after in zip(["", *words], words, [*words[1:], None], strict=False):
        is_pythons = re.fullmatch(r"(?:.*/)?python[0-9.]*", before) and word in ("-u", "-m", "-c")
        option = None if is_pythons else _OPTION.fullmatch(word)
        if not option and waiting is not None and (not waiting or _NUMBER.fullmatch(word)):
            waiting.append(word)
        elif found := option or _ASSIGNMENT.fullmatch(word):
            waiting = [] if found[2] is None else [found[2]]
            values.setdefault(found[1], []).append(waiting)
            waiting = None if waiting else waiting
        elif _DOTTED_KEY.fullmatch(word) and before != "-m" and after is not None:
            values.setdefault(word, []).append(waiting := [])
        else:
            values.setdefault(rest, []).append([word])
            waiting = None
    return {name: " ".join(" ".join(each) if each else "true" for each in uses) for name, uses in values.items()}
