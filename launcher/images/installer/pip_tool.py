"""Calls the image's pip, and reads the lines of requirements files."""

from __future__ import annotations

import json
import re
import site
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

UNDECIDED = "undecided://"
"""The start of a URL that pip cannot fetch. As a constraint, it stops pip as soon as something needs that package."""


class Outcome(NamedTuple):
    """How a call of pip has ended."""

    ok: bool
    output: str

    @property
    def installed(self) -> dict[str, str]:
        """The versions that it has installed, by name."""
        words = " ".join(re.findall(r"(?m)^Successfully installed (.*)", self.output)).split()
        return {canonical(name): version for name, _, version in (word.rpartition("-") for word in words)}


def canonical(name: str) -> str:
    """Return the one spelling of a package's name."""
    return re.sub(r"[-_.]+", "-", name).lower()


def name_in(line: str) -> str:
    """Return the package that a line names. It is empty for an option, a path or a bare URL."""
    found = re.match(r"([A-Za-z0-9][\w.-]*)\s*(?:$|[\[(<>=!~;@]|--)", line)
    return canonical(found[1]) if found else ""


def options_in(lines: Sequence[str]) -> list[str]:
    """Return the lines that say where and how to look for packages, and ask for none."""
    return [line for line in lines if line.startswith("-") and not re.match(r"-[er]|--(?:edit|requirem)", line)]


def run(*arguments: str, quiet: bool = False) -> Outcome:
    """Call pip, and pass its output on unless it is to be quiet."""
    command, lines = [sys.executable, "-m", "pip", *arguments], []
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as pip:
        assert pip.stdout
        for line in pip.stdout:
            lines.append(line.decode(errors="replace"))
            quiet = quiet or UNDECIDED in lines[-1]
            if not quiet:
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()
    return Outcome(pip.returncode == 0, "".join(lines))


def install(lines: Sequence[str], pins: Sequence[str], *options: str, quiet: bool = False) -> Outcome:
    """Install these lines. pip adds the pins to the constraints of the image's PIP_CONSTRAINT and pip.conf."""
    Path("lines.txt").write_text("\n".join(lines), "utf-8")
    Path("pins.txt").write_text("\n".join(pins), "utf-8")
    return run("install", "--requirement=lines.txt", "--constraint=pins.txt", *options, quiet=quiet)


def versions() -> dict[str, str]:
    """Return the versions that are installed, by name."""
    listed = subprocess.check_output([sys.executable, "-m", "pip", "list", "--format=json"])
    return {canonical(each["name"]): each["version"] for each in json.loads(listed)}


def forget_logins(folders: Sequence[Path]) -> None:
    """Take the logins out of the clones that pip keeps of editable URLs, under `src` of one of these folders."""
    for config in (each for folder in folders for each in folder.glob("src/*/.git/config")):
        text, count = re.subn(rb"(https?://)[^/\s]*@", rb"\1", config.read_bytes())
        if count:
            config.write_bytes(text)


def forget_logins_of_dependencies(since: float) -> None:
    """Take the logins out of the metadata that was written since then, which repeats a project's dependencies."""
    for folder in map(Path, (*site.getsitepackages(), site.getusersitepackages())):
        for file in folder.glob("*-info/*"):
            if file.name in ("METADATA", "PKG-INFO", "requires.txt") and file.stat().st_ctime >= since:
                file.write_bytes(re.sub(rb"(?<=://)(?<!ssh://)[^/\s]+@", b"", file.read_bytes()))
