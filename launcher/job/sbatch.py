"""Reads a script's `#SBATCH` lines as a job's keys. The forms are those of https://slurm.schedmd.com/sbatch.html."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from launcher.job.definition import Option

_SHORT_FOR = {
    "A": "account",
    "C": "constraint",
    "G": "gpus",
    "J": "job-name",
    "N": "nodes",
    "a": "array",
    "c": "cpus-per-task",
    "e": "error",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "t": "time",
}
_KEYS = {
    "job-name": "name",
    "cpus-per-task": "cpus",
    **{name: f"slurm.{name}" for name in ("partition", "account", "qos", "constraint")},
}
_OPTION = re.compile(r"""(?:--([\w-]+)=?|-(\w))[ \t]*("[^"]*"|'[^']*'|(?!-)\S*)""")
_AS_WITHOUT_IT = re.compile(r"--(?:nodes|ntasks|ntasks-per-node)=1")


class Directive(NamedTuple):
    """One option of sbatch, by its long name."""

    name: str
    value: str

    def __str__(self) -> str:
        return f"{'--' if self.name[1:] else '-'}{self.name}={self.value}".removesuffix("=")


def directives(script: str) -> Iterator[Directive]:
    """Yield the options that sbatch would read: those before the first command. What is our default is left out."""
    for line in script.splitlines():
        if line.strip() and not line.lstrip().startswith("#"):
            return
        if line.startswith("#SBATCH"):
            for long, short, value in _OPTION.findall(line.removeprefix("#SBATCH").partition("#")[0]):
                directive = Directive(long or _SHORT_FOR.get(short, short), value.strip("'\""))
                if not _AS_WITHOUT_IT.fullmatch(str(directive)):
                    yield directive


def options(script: str) -> list[Option]:
    """Return the changes to a job that a script's `#SBATCH` lines ask for."""
    return [Option(f"#SBATCH {each}", key, text) for each in directives(script) for key, text in keys(each).items()]


def keys(directive: Directive) -> dict[str, str]:
    """Return the keys that mean the same as a directive, or none if no key does."""
    name, value = directive
    if name in _KEYS:
        return {_KEYS[name]: value}
    if name == "gres":
        found = re.fullmatch(r"gpu(?::([^,]+?))??(?::([0-9]+))?", value)
        return _gpus(found[1], found[2] or "1") if found else {}
    if name in ("gpus", "gpus-per-node") and (found := re.fullmatch(r"(?:([^,]+):)?([0-9]+)", value)):
        return _gpus(found[1], found[2])
    if name == "mem" and (found := re.fullmatch(r"([1-9][0-9]*)([KMGT]?)B?", value.upper())):
        return {"ram": f"{found[1]}{found[2] or 'M'}iB"}
    if name == "time" and re.fullmatch(r"(?:[0-9]+-)?[0-9]+(?::[0-9]+){0,2}", value):
        units = "dhms" if "-" in value else "hms" if value.count(":") == 2 else "ms"
        return {"timeout": "".join(map("".join, zip(re.split("[-:]", value), units, strict=False)))}
    return {}


def _gpus(model: str | None, count: str) -> dict[str, str]:
    return {"gpus.count": count} | ({"gpus.model": model} if model else {})
