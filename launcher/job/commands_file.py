"""Reads the file of `--commands` as a shell would, and makes a whole command line for each run. Nothing is executed.

A line that only sets things up, such as `cd` or `export`, goes before each later command. `for` loops over plain words
are written out. What depends on a run's outcome, or on the order of the runs, is refused.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from launcher import document
from launcher.document import DocumentError
from launcher.job.definition import MAX_RUNS, Job
from launcher.job.shell import CODE, EXPANDED, FOR_A_SHELL, Quoting, find, quoting, spans, split, without_comments
from launcher.units import describe_names

_MAX_BYTES = 8 * 2**20
_MAX_STEPS = 20 * MAX_RUNS
_PLAIN = r"[\w./:=,+@%-]+"
"""A word that means the same with and without quotes."""
_BETWEEN_STATEMENTS = r"(?<![<>&|])&(?![>&])|;(?=\s*(?:for|do|done)(?![^\s;&|]))"
_CARDS = r"""(?<![^\s(;&|])CUDA_VISIBLE_DEVICES=((?:\$\(+[^()]*\)+|"[^"]*"|'[^']*'|[^\s;&|()])*)(?![^\s;&|)])"""
_ONLY_FOR_THE_SHELL = r"wait(?:\s.*)?|set(?:\s+(?:[-+][euxvo]+|pipefail|errexit|nounset))+"
_SKIPPED = rf"(?:echo|printf|sleep|date|clear|true|:)(?:\s.*)?|{_ONLY_FOR_THE_SHELL}"
_SETS_UP = ("cd", "pushd", "popd", "export", "unset", "source", ".", "ulimit", "umask", "shopt", "mkdir")
_NEEDS_A_SHELL = (
    *("if", "then", "elif", "else", "fi", "while", "until", "case", "esac", "select", "function", "{", "}", "for"),
    *("do", "done", "break", "continue", "exit", "return", "let", "shift", "read", "mapfile"),
    *("set", "declare", "typeset", "readonly", "local", "alias", "trap", "eval", "exec"),
)
_OF_THE_HOST = r"(?:module|ml|srun|sbatch|launch|(?:conda|mamba|micromamba|source) +(?:de)?activate)(?:\s.*)?"
_SECRET = r"\b(\w*(?:_KEY|_TOKEN|SECRET|PASSWORD))=['\"]?[\w+/-]{16}"
_AS_ONE_JOB = "Or run the file as one job, line after line: `launch -- bash FILE`."
_OWN_LINE = "If so, give it a line of its own. If not, put the whole line in brackets: (cd gcn && python train.py)."
_BY_ECHO = f"Let the shell print the commands, with `echo`, and pipe them to `launch --commands -`. {_AS_ONE_JOB}"


class Line(NamedTuple):
    """The command of one run."""

    text: str
    where: str
    programs: str
    """The scripts or programs that it runs, and in which folder."""
    cards: int | None
    """How many cards its CUDA_VISIBLE_DEVICES named."""


class _Statement(NamedTuple):
    text: str
    where: str
    in_background: bool = False


def read(path: str | os.PathLike[str]) -> str:
    """Return the text of a file, or with `-` of stdin, with LF as its line end."""
    if path == "-":
        text = document.decode(sys.stdin.buffer.read(_MAX_BYTES + 1), "stdin", _MAX_BYTES)
    else:
        text = document.read_text(Path(path), _MAX_BYTES)
    return re.sub(r"\r+\n|\r", "\n", text)


def parse(text: str, source: str, independent: bool) -> list[Line]:
    """Return the runs of a file. `independent` says that no line needs what another one makes."""
    if source.lower().endswith((".py", ".yaml", ".yml")) or (text.startswith("#!") and not FOR_A_SHELL.match(text)):
        raise DocumentError(source, "is not a file of shell commands", "Write one to a line, like `python train.py`.")
    statements = list(_statements(text, source))
    if statements and re.fullmatch(r"exit(?: 0)?;?", statements[-1].text):
        statements.pop()
    # In a file with nothing else, `echo` and `sleep` are the commands.
    lines = _Reader(text, _SKIPPED).runs(statements) or _Reader(text, _ONLY_FOR_THE_SHELL).runs(statements)
    if not lines:
        raise DocumentError(source, "holds no command to run", "Write one to a line, like `python train.py --lr 0.1`.")
    programs = list(dict.fromkeys(line.programs for line in lines))
    if programs[1:] and not independent:
        raise DocumentError(
            next(line.where for line in lines if line.programs != programs[0]),
            f"the lines run different programs ({describe_names(programs)}), so one may need what another makes",
            f"If they can all run side by side, add --independent. {_AS_ONE_JOB}",
        )
    return lines


def check_cards(lines: Sequence[Line], job: Job) -> None:
    """Raise if a line chose another number of cards than each run gets."""
    for line in lines:
        if line.cards and job.gpus.count not in (0, line.cards):
            raise DocumentError(
                line.where,
                f"CUDA_VISIBLE_DEVICES names {line.cards} of the cards, and each run gets {job.gpus.count}",
                f"Add --gpus {line.cards}. Lines that need another number go in a file of their own.",
            )


def _statements(text: str, source: str) -> Iterator[_Statement]:
    """Yield the lines of a script, continued and without comments. An `&` and a loop's keywords also end a line."""
    pending, where = "", source
    for number, line in enumerate(text.split("\n"), 1):
        where = where if pending else f"{source}:{number}"
        if find(r"(?<!<)<<(?!<)", pending + line, Quoting.BARE):
            raise DocumentError(where, "a here-document is no single command", _AS_ONE_JOB)
        pending = without_comments(f"{pending}{line}\n")
        if (at_end := quoting(pending)[-1]) is Quoting.ESCAPED:
            pending = pending[:-2]
        elif at_end is Quoting.BARE and re.search(r"(?<!\\)(?:&&|\|)\s*\Z", pending):
            pending = f"{pending.rstrip()} "
        elif at_end is Quoting.BARE:
            for span in spans(pending, _BETWEEN_STATEMENTS):
                for statement in re.split(r"^do(?:\s+|$)|(?<=^done)\s*;\s*", pending[span].strip()):
                    if statement:
                        yield _Statement(statement, where, in_background=pending.startswith("&", span.stop))
            pending = ""
    if pending.strip():
        raise DocumentError(where, "this command does not end", "Close its quote or bracket.")


def _words(text: str) -> list[str]:
    return split(text, r"[ \t]")


def _unquoted(word: str) -> str:
    return word[1:-1] if re.fullmatch(r"'[^']*'|\"[^\"]*\"", word) else word


def _sets_up(command: str) -> bool:
    words = _words(command)
    return words[0] in _SETS_UP or all(re.match(r"\w+\+?=", word) for word in words)


def _programs(command: str) -> Iterator[str]:
    """Yield what a command runs: the script or module where there is one, as for Python, and else the program."""
    for part in split(command):
        if part.startswith("("):
            yield from _programs(part[1:].rpartition(")")[0])
        elif part.startswith("cd "):
            yield part
        elif not _sets_up(part) and not re.fullmatch(rf"{_SKIPPED}|tee\s.*", part, re.DOTALL):
            words = [_unquoted(word) for word in _words(part) if not re.match(r"\w+=", word)]
            scripts = (word for word in words if word.endswith((".py", ".sh")))
            modules = re.findall(r"(?:python[\d.]*|torchrun)(?: -\S+)* -m (?!torch\.distributed)(\S+)", " ".join(words))
            yield os.path.normpath(next(iter(modules), None) or next(scripts, words[0]))


class _Reader:
    """Follows a file's statements, and keeps what a shell would know at each."""

    def __init__(self, text: str, skipped: str) -> None:
        self._skipped = re.compile(skipped, re.DOTALL)
        exported = re.findall(r"(?<!\S)\w+", " ".join(re.findall(r"\bexport\s[^;&|#\n]*", text)))
        self._private = set(re.findall(r"\$\{?(\w+)", text)) - set(exported)
        """The variables that only the file itself reads."""
        self._variables: dict[str, str] = {}
        """Their values as typed, where no shell is needed to work them out."""
        self._setup: list[str] = []
        self._cards: int | None = None

    def runs(self, statements: Iterable[_Statement]) -> list[Line]:
        """Return the runs of a file's statements."""
        lines: list[Line] = []
        for number, statement in enumerate(self._without_loops(statements)):
            if len(lines) > MAX_RUNS or number > _MAX_STEPS:
                raise DocumentError(statement.where, f"the file has more runs than the limit of {MAX_RUNS:,}")
            if line := self._take(statement):
                lines.append(line)
        return lines

    def _without_loops(self, statements: Iterable[_Statement]) -> Iterator[_Statement]:
        rest = iter(statements)
        for statement in rest:
            if loop := re.fullmatch(r"for\s+(\w+)\s+in\s(.*?);?", statement.text, re.DOTALL):
                body = _loop_body(rest, statement.where)
                for value in self._loop_values(loop[2], statement.where):
                    yield _Statement(f"{loop[1]}={value}", statement.where)
                    yield from self._without_loops(body)
            else:
                yield statement

    def _take(self, statement: _Statement) -> Line | None:
        """Return the run of a statement, if it has one. Its commands between `;` are steps of that one run."""
        steps: list[str] = []
        cards, typed, where = None, split(statement.text, ";"), statement.where
        for text in map(self._filled, typed):
            text = re.sub(r"^((?:\w+=\S*\s+)*)nohup\s+", r"\1", text)
            text = re.sub(r"\s*\|\|\s*exit(?: +(?:[1-9]\d*|\$\?))?$", "", text)  # A run ends at a failure anyway.
            if split(text) and all(map(self._skipped.fullmatch, split(text))) and not _has_effect(text):
                continue
            _check(text, where)
            text, named = _without_cards(text)
            if named and any("CUDA_VISIBLE_DEVICES=" in each for each in self._setup):
                hint = "Put the lines for the CPU in a file of their own, and run that with --gpus 0."
                raise DocumentError(where, "this line asks for a card, and an earlier one has hidden all cards", hint)
            parts = split(text)
            lasting = [part for part in parts if _sets_up(part) and not part.startswith("mkdir")]
            if all(map(_sets_up, parts)) and not steps and not (typed[1:] and text.startswith(("cd ", "pushd "))):
                self._cards = named or self._cards
                for part in parts if "|" not in text else [text]:
                    self._set_up(self._filled(part), where)
            elif lasting and (typed[1:] or not statement.in_background):
                raise DocumentError(where, f"`{lasting[0]}` shares a line, and may be meant for later lines", _OWN_LINE)
            else:
                steps, cards = [*steps, text], named or cards
        if not (command := " ; ".join(filter(None, steps))):
            return None
        folders = [each for each in self._setup if each.startswith(("cd ", "pushd ", "popd"))]
        programs = " ".join([*folders, *_programs(command)]) or command.split()[0]
        assignments = map("=".join, self._read_by(command).items())
        return Line(" ; ".join([*self._setup, *assignments, command]), where, programs, cards or self._cards)

    def _set_up(self, text: str, where: str) -> None:
        if re.search(r"\$\((?!\(|pwd\))|`(?!pwd`|\s|$)|\$\{?RANDOM|\$\$", text):
            message = f"`{text}` would be worked out anew in each run"
            raise DocumentError(where, message, f"Write its value. {_AS_ONE_JOB}")
        name, _, value = text.partition("=")
        if name in self._private and len(_words(text)) == 1 and not re.search(r"[$`~]", value):
            self._variables[name] = value
            return
        # The runs' own shells keep the variables that this command reads or changes. A sourced file may use any.
        changed = _words(text) if text.startswith("unset ") else re.findall(r"(?<!\S)(\w+)\+?=", text)
        used = self._variables if text.startswith(("source ", ". ")) else {*changed, *self._read_by(text)}
        for each in [each for each in self._variables if each in used]:
            self._setup.append(f"{each}={self._variables.pop(each)}")
        self._setup.append(f"mkdir -p{text[5:]}" if re.match(r"mkdir +[^-]", text) else text)

    def _read_by(self, text: str) -> dict[str, str]:
        """Return the variables that a command may still read."""
        names = re.findall(r"\w+" if re.search(r"\$[({\[]|\+=", text) else r"\$(\w+)", text)
        return {name: value for name, value in self._variables.items() if name in names}

    def _filled(self, text: str) -> str:
        """Put in the variables whose values are plain words, so that tables show the values."""
        marks = quoting(text) if "$" in text else []

        def value(found: re.Match[str]) -> str:
            known = _unquoted(self._variables.get(found[1] or found[2], ""))
            is_expanded = marks[found.start()] in (*CODE, Quoting.DOUBLE, Quoting.PARAMETER)
            if is_expanded and re.fullmatch(_PLAIN, known):
                return known
            # In `$a$b`, the value of b must not become a part of the name a.
            return f"${{{found[1]}}}" if is_expanded and found[1] and text.startswith("$", found.end()) else found[0]

        return re.sub(r"\$([A-Za-z_]\w*)|\$\{(\w+)\}", value, text)

    def _loop_values(self, text: str, where: str) -> Iterator[str]:
        for word in _words(self._filled(text.strip())):
            variable = re.fullmatch(r"\"\$\{(\w+)\[@\]\}\"|\$\{?(\w+)(?:\[@\])?\}?", word)
            known = self._variables.get(variable[1] or variable[2], "") if variable else ""
            numbers = re.fullmatch(r"\{(0|[1-9]\d*)\.\.(0|[1-9]\d*)\}|(?:\$\(|`)seq +(\d+) +(\d+) *[)`]", word)
            if known.startswith("(") and "[@]" in word:
                for item in self._loop_values(known[1:-1].replace("\n", " "), where):
                    yield from [item] if word.startswith('"') else self._loop_values(_unquoted(item), where)
            elif not word.startswith('"') and re.fullmatch(r"[\w\s./:=,+@%-]+", _unquoted(known)):
                yield from _unquoted(known).split()
            elif numbers and (first := int(numbers[1] or numbers[3])) <= (last := int(numbers[2] or numbers[4])):
                yield from map(str, range(first, last + 1))
            elif re.fullmatch(rf"{_PLAIN}|'[^']*'|\"[^\"$`\\]*\"", word):
                yield word
            else:
                raise DocumentError(where, f"only a shell can tell what the loop over {word} runs", _BY_ECHO)


def _loop_body(rest: Iterator[_Statement], where: str) -> list[_Statement]:
    """Take the statements up to the `done` of the loop that has begun."""
    body, depth = list[_Statement](), 1
    for statement in rest:
        depth += bool(re.match(r"(?:for|while|until)\b", statement.text)) - (statement.text == "done")
        if not depth:
            return body
        body.append(statement)
    raise DocumentError(where, "this loop needs a `done` with nothing after it", _BY_ECHO)


def _has_effect(text: str) -> bool:
    """Tell whether a command such as `echo` writes a file, or runs a script for its output."""
    return bool(find(r">(?!&)", text, Quoting.BARE) or re.search(r"(?:\$\(|`)[^)`]*(?:python|\.py\b|\.sh\b)", text))


def _check(text: str, where: str) -> None:
    """Raise for a statement that would not do the same in a run of its own."""
    if secret := re.search(_SECRET, text):
        hint = f"Export it in your own shell instead, and add --set secrets={secret[1]}."
        raise DocumentError(where, f"the value of {secret[1]} would be stored with the runs", hint)
    if stray := next((letter for letter in text if not letter.isprintable() and letter not in "\t\n"), None):
        raise DocumentError(where, f"holds the invisible character U+{ord(stray):04X}", "Type that place again.")
    if text.startswith(("-", "&", "|")):
        hint = "To continue a line, end it in a backslash, with no blank or comment after that."
        raise DocumentError(where, f"`{text.split()[0]}` is no command", hint)
    for part in split(text):
        word = part.split()[0]
        if re.fullmatch(_OF_THE_HOST, part):
            hint = "Drop it: each run is a job in a container, with the packages of its `image` and `pip`."
            raise DocumentError(where, f"`{word}` is for the host", hint)
        if word in _NEEDS_A_SHELL or re.match(r"\(\(|[\w-]+\s*\(\s*\)", part):
            raise DocumentError(where, f"`{word}` needs one shell for the whole file", _BY_ECHO)
    if found := find(r"\$\{?(?:[0?]|BASH_SOURCE|SLURM_ARRAY_TASK_ID)|\$!", text, *EXPANDED):
        hint = f"Write its value; paths start at the current folder. {_AS_ONE_JOB}"
        raise DocumentError(where, f"{found[0][0].replace('{', '')} means something else in a run of its own", hint)


def _without_cards(text: str) -> tuple[str, int | None]:
    """Take out the choice of cards, which is the launcher's, and return how many it named. A choice of none stays."""
    count = None
    for found in reversed(find(_CARDS, text, *CODE)):
        if (value := _unquoted(found[1])) not in ("", "-1"):
            before, after = text[: found.start()], text[found.end() :].lstrip()
            if not after or after[0] in ";&|)":  # It was a command of its own.
                before, after = re.sub(r"export\s+$", "", before), re.sub(r"^(?:&&|;)\s*", "", after)
                before = before if after else re.sub(r"\s*&&\s*$", "", before)
            text, count = f"{before}{after}".strip(), len(value.strip(",").split(","))
    return text, count
