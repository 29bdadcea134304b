"""`${{ args }}` and `${{ overrides }}`: all of a run's parameters, as argparse and as Hydra take them.

Both are written out as placeholders of single parameters, so no shell reads a value.
"""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from launcher.errors import suppress_and_log
from launcher.job.definition import Command, Job
from launcher.job.shell import CODE, PLACEHOLDER, Quoting, quoting, spans

_MAX_FILES = 200
# From Hydra's OverrideLexer.g4: what needs no quotes, and how a list, a mapping, a quotation and a reference start.
_HYDRA_READS = re.compile(r"[\w/+.$%*@:-]*|(?:[\[{'\"]|\$\{).*", re.ASCII | re.DOTALL)
_PASSED = re.compile(rf"""(?<![^\s="']){PLACEHOLDER.pattern}(?![^\s"'])|{PLACEHOLDER.pattern}\.(?:py|sh)\b""")


def written_out(job: Job, kinds: set[str]) -> Command:
    """Return a run's command, with words in place of the placeholders of these names."""
    if isinstance(job.command, tuple):
        words: list[str] = []
        for word in job.command:
            if not (found := next((each for each in PLACEHOLDER.finditer(word) if each[1].strip() in kinds), None)):
                words.append(word)
            elif found[0] == word and words:
                words += _words(job, found[1].strip(), " ".join(job.command), escape="")
            else:
                raise ValueError(f"{found[0]} is several arguments, so it must be an item of its own")
        return tuple(words)
    script, marks = job.command, quoting(job.command)

    def text(found: re.Match[str]) -> str:
        if found[1].strip() not in kinds:
            return found[0]
        if marks[found.start()] is Quoting.COMMENT:
            return ""
        is_word = re.search(r"\s\Z", script[: found.start()]) and re.match(r"[\s;&|)]|\Z", script[found.end() :])
        if not is_word or marks[found.start()] not in CODE:
            raise ValueError(f"{found[0]} is several arguments, so it must stand after the program, without quotes")
        own = next(script[part] for part in spans(script) if found.start() < part.stop)
        return " ".join(_words(job, found[1].strip(), own, escape="\\"))

    return PLACEHOLDER.sub(text, script)


def _words(job: Job, kind: str, command: str, escape: str) -> Iterator[str]:
    """Yield the words for each parameter that the simple command does not already get as an argument."""
    passed = {(whole or script).strip() for whole, script in _PASSED.findall(re.split(r"\s[0-9&]?>", command)[0])}
    options: dict[str, str] = {}
    for name, value in job.parameters.items():
        if name in passed:
            continue
        placeholder = f"${{{{ {name} }}}}"
        option = _option(job, name) if name in job.underscored else _option(job, name).replace("_", "-")
        if kind == "args" and options.setdefault(option, name) != name:
            raise ValueError(f"${{{{ args }}}} would pass both {options[option]} and {name} as {option}; rename one")
        # Of all values, so that a sweep is refused as a whole and not at one of its runs.
        marks = {each: _hydra_quote(each) for each in job.sweep[name]} if kind == "overrides" else {}
        if not value and job.key_of(name) != name:  # This run's mapping lacks the key.
            continue
        if kind == "overrides":
            mark = marks[value] and escape + marks[value]
            yield f"{name}={mark}{placeholder}{mark}"
        elif value.lower() in ("true", "false"):
            yield from [option] if value.lower() == "true" else []
        else:  # argparse takes -1e-5 for an option, unless it follows `=`.
            yield from [f"{option}={placeholder}"] if value.startswith("-") else [option, placeholder]


def _hydra_quote(value: str) -> str:
    """Return the quotation mark that Hydra needs around a value, if any."""
    if _HYDRA_READS.fullmatch(value):
        return ""
    if value.endswith("\\") or {"'", '"'} <= set(value):
        raise ValueError(f"${{{{ overrides }}}} cannot quote {value} for Hydra; put Hydra's quotes into the value")
    return '"' if "'" in value else "'"


def _option(job: Job, name: str) -> str:
    """Return `--lr` for `lr`, and for the key `lr` of a list of mappings."""
    return "--" + name.removeprefix(f"{job.key_of(name)}.")


def underscored(job: Job) -> tuple[str, ...]:
    """Return the parameters whose options the project's code spells with underscores, like `--weight_decay`."""
    undecided = {name: _option(job, name) for name in job.sweep if "_" in _option(job, name)}
    found = set()
    for file in islice(_sources(job), _MAX_FILES if undecided else 0):
        with suppress_and_log(f"read {file}", OSError):
            declared = set(re.findall(r"""["'](--[\w.-]+)["']""", file.read_text(errors="replace")))
            found |= {name for name, option in undecided.items() if option in declared}
            undecided = {k: v for k, v in undecided.items() if not {v, v.replace("_", "-")} & declared}
    return tuple(name for name in job.sweep if name in found)


def _sources(job: Job) -> Iterator[Path]:
    """Yield the scripts that the job names, and then the Python files beside them and one folder down."""
    if not (workdir := job.on_host(job.workdir)):
        return
    command = job.command if isinstance(job.command, str) else " ".join(job.command)
    texts: Sequence[str] = [command, *(value for values in job.sweep.values() for value in values)]
    names = [name for text in texts for name in re.findall(r"[\w./-]+\.py\b", text)]
    names += [module.replace(".", "/") + ".py" for module in re.findall(r"\s-m\s+([\w.]+)", command)]
    starts = [workdir, *(workdir / folder for folder in re.findall(r"\bcd +([\w./-]+)", command))]
    scripts = [start / name for start in starts for name in dict.fromkeys(names) if os.path.isfile(start / name)]
    yield from scripts
    for pattern in ("*.py", "*/*.py"):
        for folder in dict.fromkeys([*(script.parent for script in scripts), *starts]):
            yield from filter(os.path.isfile, sorted(folder.glob(pattern)))
