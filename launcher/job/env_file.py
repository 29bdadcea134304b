"""Reads the files of `env_file`. Their values are secrets, so no message quotes anything from a line.

The format is Compose's: https://github.com/compose-spec/compose-spec/blob/main/05-services.md#env_file-format
"""

import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dotenv.parser import parse_stream

from launcher import document
from launcher.document import DocumentError
from launcher.job.definition import SET_BY_LAUNCHER, VARIABLE_NAME, EnvFile, Job
from launcher.job.paths import expand

_MAX_VALUE_BYTES = 120 * 1024
"""Linux starts no program with a variable of more than 128 KiB."""
_DIGEST_ROUNDS = 100_000
_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'((?:\\.|[^'\\])*)'", re.DOTALL)
_DOUBLE_QUOTED = re.compile(r'[^=]*=\s*"')


@dataclass
class FileVariables:
    """What a job's env files hold."""

    values: dict[str, str] = field(default_factory=dict, repr=False)
    paths: list[str] = field(default_factory=list)
    """The files that exist."""
    suits_docker: bool = True
    """Whether `docker run --env-file`, which knows neither quotes nor `export`, would find the same values."""
    warnings: list[str] = field(default_factory=list)

    def digest(self, job_id: str) -> str:
        """Return a text that changes with the values. It is stored, so it is salted and slow, as a password's is."""
        values = ascii(sorted(self.values.items())).encode()
        return hashlib.pbkdf2_hmac("sha256", values, job_id.encode(), _DIGEST_ROUNDS).hex()


class _Line(NamedTuple):
    number: int
    name: str
    value: str | None
    """None takes the value from the caller's environment."""
    is_literal: bool = True


def read_for_run(job: Job) -> FileVariables:
    """Read a job's env files as they are now, without the variables that its other keys or the launcher set."""
    found = FileVariables()
    for file in job.env_file:
        if file.required or os.path.exists(file.path):
            _add(file, found)
    taken = {*job.env, *job.secrets, "LAUNCH_JOB_ID", "LAUNCH_ATTEMPT", "LAUNCH_OUTPUT_DIR"}
    found.values = {k: v for k, v in found.values.items() if k not in taken and not k.startswith("LAUNCH_PARAM_")}
    return found


def _add(file: EnvFile, found: FileVariables) -> None:
    if not os.path.isfile(file.path):
        cause = "is not a plain file" if os.path.exists(file.path) else "does not exist, or you may not see it"
        raise DocumentError(file.path, cause, "A file that may be absent is written [{path: .env, required: false}].")
    text = document.read_text(Path(file.path)).replace("\r\n", "\n")
    lines = list(_raw_lines(text) if file.format == "raw" else _lines(text, file.path))
    read_as = []
    for line in lines:
        where = f"{file.path}:{line.number}"
        value = line.value
        if value and not line.is_literal:
            value = _expanded(value, os.environ | found.values, where, found.warnings)
        read_as.append((line.name, value))
        if (value := os.environ.get(line.name) if value is None else value) is not None:
            _check(line.name, value, where)
            found.values[line.name] = value
    found.paths.append(file.path)
    is_utf8 = b"\0" not in Path(file.path).read_bytes()
    found.suits_docker &= is_utf8 and read_as == [(line.name, line.value) for line in _raw_lines(text)]


def _raw_lines(text: str) -> Iterator[_Line]:
    for number, line in enumerate(text.split("\n"), 1):
        name, equals, value = line.lstrip().partition("=")
        if (name or equals) and not name.startswith("#"):
            yield _Line(number, name, value if equals else None)


def _lines(text: str, path: str) -> Iterator[_Line]:
    for name, value, (typed, first_line), is_wrong in parse_stream(io.StringIO(text)):
        number = first_line + typed.removesuffix(typed.lstrip()).count("\n")
        if is_wrong:
            hint = "Close its quotes, and put a value of several lines into quotes."
            raise DocumentError(f"{path}:{number}", "is not NAME=value", hint)
        if name is None:
            continue
        if value and (quoted := _SINGLE_QUOTED.match(typed)):
            # The library would halve its backslashes, and Compose does not.
            yield _Line(number, name, quoted[1].replace("\\'", "'"))
        elif value and _DOUBLE_QUOTED.match(typed):
            yield _Line(number, name, value.replace("\\$", "$$"), is_literal=False)
        else:
            yield _Line(number, name, value, is_literal=False)


def _expanded(value: str, known: Mapping[str, str], where: str, warnings: list[str]) -> str:
    def if_unset(reference: str) -> str:
        if not reference.startswith("${"):
            return reference  # It is more likely a part of a password than a variable.
        warnings.append(f"{where} uses a variable that is not set, so that part is empty; single quotes keep a $")
        return ""

    try:
        return expand(value, known, if_unset)
    except KeyError:
        raise DocumentError(where, "requires a variable that is not set", "Export it first.") from None


def _check(name: str, value: str, where: str) -> None:
    if not re.fullmatch(VARIABLE_NAME, name):
        raise DocumentError(where, "a variable's name has only letters, digits and underscores")
    if name in SET_BY_LAUNCHER:
        raise DocumentError(where, f"{name} is set by the launcher", f"Remove that line, and {SET_BY_LAUNCHER[name]}.")
    if "\0" in value:
        raise DocumentError(where, "holds a NUL character")
    if len(os.fsencode(value)) > _MAX_VALUE_BYTES:
        raise DocumentError(where, f"has a value larger than the limit of {_MAX_VALUE_BYTES // 1024} KiB")
