"""The project's shell scripts that a command runs, and what their text says about how to run them."""

import codecs
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from launcher.errors import suppress_and_log
from launcher.job.command import SCRIPT_SUFFIXES, script_file, words_of
from launcher.job.definition import Command, Job
from launcher.job.shell import FOR_A_SHELL, SHELL, quote

_MAX_BYTES = 2**20
_MAX_ARGUMENT_BYTES = 128 * 1024
_MAX_SCRIPTS = 50
_CALL = re.compile(
    r"""(?mx) (?: (?:^|[;&|(]) [ \t]* (?:\w+=\S*[ \t]+)* (?:(?:exec|time|nohup|srun|then|do|else)[ \t]+)? )"""
    rf"""(?: (?P<shell>{SHELL}|source|\.) (?P<options>(?:[ \t]+(?:-\w*o[ \t]+\w+|-\w+))*) [ \t]+ )?"""
    r"""(?P<name>'[^'\n]+'|"[^"\n]+"|[\w./+-]+)"""
)


class Script(NamedTuple):
    """A shell script, under the name by which it is called."""

    name: str
    path: Path
    text: str
    shell: str
    """The shell that it is handed to, with its options, as in `bash -x`. Empty if it is run as a program."""


def read_script(path: Path) -> str | None:
    """Return the text of a file if it is a shell script, by its suffix or its first line."""
    if path.suffix in (*SCRIPT_SUFFIXES, "") and os.path.isfile(path):
        with suppress_and_log(f"read {path}", OSError), path.open("rb") as file:
            text = os.fsdecode(file.read(_MAX_BYTES))
            return text if path.suffix or FOR_A_SHELL.match(text) else None
    return None


def scripts_called(command: Command, job: Job) -> Iterator[Script]:
    """Yield the scripts of the project that a command, or the text of a script, runs or sources."""
    text = command if isinstance(command, str) else " ".join(map(quote, command))
    folders = [job.workdir, *re.findall(r"""\bcd[ \t]+["']?([\w./-]+)""", text)]
    for call in _CALL.finditer(text):
        name = call["name"].strip("'\"")
        for folder in folders:
            path = job.on_host(posixpath.normpath(posixpath.join(job.workdir, folder, name)))
            if path and (source := read_script(path)) is not None:
                yield Script(name, path, source, call["shell"] + call["options"] if call["shell"] else "")
                break


def all_scripts(job: Job) -> list[Script]:
    """Return the scripts that the job's command calls, and those that they call, each once."""
    found = {script.path: script for script in scripts_called(job.command, job)}
    to_search = list(found.values())
    for caller in to_search:
        for script in scripts_called(caller.text, job):
            if script.path not in found and len(found) < _MAX_SCRIPTS:
                found[script.path] = script
                to_search.append(script)
    return to_search


def check_format(command: Command, job: Job) -> None:
    """Raise ValueError if a command calls a script that was saved for Windows, and does not convert it."""
    converts = re.search(r"dos2unix|\\r", " ".join(words_of(command)))
    for script in () if converts else scripts_called(command, job):
        if problem := format_problem(script, command):
            raise ValueError(problem)


def format_problem(script: Script, command: Command) -> str | None:
    """Say why a shell would misread a script under that command, and how to convert it."""
    file, text = quote(str(script.path)), script.text
    if os.fsencode(text[:2]).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return f"{script.name} is saved as UTF-16, which no shell reads; save it as UTF-8, with LF line ends"
    if text.startswith("\ufeff"):
        problem = "starts with a byte order mark, which hides its first line"
    elif "\r\n" in text and "\0" not in text and not _is_converted(script, command):  # Installers carry an archive.
        problem = "has Windows line ends (CRLF), and a shell adds the CR to each line's last word"
    else:
        return None
    return rf"{script.name} {problem}; convert it with sed -i '1s/^\xef\xbb\xbf//;s/\r$//' {file}"


def _is_converted(script: Script, command: Command) -> bool:
    """Tell whether the script's shell will get its text without CRLF, and can run that as it would the file."""
    is_whole = len(os.fsencode(script.text)) < _MAX_ARGUMENT_BYTES and "BASH_SOURCE" not in script.text
    return script_file(command) == script.name and is_whole and bool(re.match(r".*\r\n", script.text))


def lost_options(script: Script) -> str | None:
    """Return the options on a script's first line, if it has `-e` there and is handed to a shell without that."""
    has_e = r"[ \t](?:-[a-z]*e|errexit)"
    if re.search(rf"(?m)^\s*set\b.*{has_e}", script.text):
        return None
    first = re.match(rf"#!.*?sh(?=\s)(.*{has_e}.*)", script.text)
    is_handed = script.shell and script.shell not in ("source", ".") and not re.search(has_e, script.shell)
    return first[1].strip() if first and is_handed else None
