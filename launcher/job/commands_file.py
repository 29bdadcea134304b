"""Reads the file of `--commands` as a shell would, and makes a whole command line for each run. Nothing is executed.

A line that only sets things up, such as `cd` or `export`, goes before each later command. `for` loops over plain words
are written out. What depends on a run's outcome, or on the order of the runs, is refused.
"""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from launcher import document
from launcher.document import DocumentError
from launcher.job.command import SHELL
from launcher.job.definition import MAX_RUNS, Job
from launcher.job.shell import Quoting, commands, is_compound, quoting
from launcher.units import describe_names

_MAX_BYTES = 8 * 2**20
_MAX_STEPS = 20 * MAX_RUNS
_PLAIN = r"[\w./:=,+@%-]+"
"""A word that means the same with and without quotes."""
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
    end: str
    """What follows it: `;`, `&` or a line end."""


def read(path: str | os.PathLike[str]) -> str:
    """Return the text of a file, or with `-` of stdin, with LF as its line end."""
    if path == "-":
        text = document.decode(sys.stdin.buffer.read(_MAX_BYTES + 1), "stdin", _MAX_BYTES)
    else:
        text = document.read_text(Path(path), _MAX_BYTES)
    return re.sub(r"\r+\n|\r", "\n", text)


def parse(text: str, source: str, independent: bool) -> list[Line]:
    """Return the runs of a file. `independent` says that no line needs what another one makes."""
    if source.lower().endswith((".py", ".yaml", ".yml")) or re.match(rf"#!(?!\s*(?:\S*/env .*?)?{SHELL}\s)", text):
        raise DocumentError(source, "is not a file of shell commands", "Write one to a line, like `python train.py`.")
    statements = list(_statements(text, source))
    for skipped in (_SKIPPED, _ONLY_FOR_THE_SHELL):  # In a file with nothing else, `echo` and `sleep` are the commands.
        reader = _Reader(text, skipped)
        reader.follow(statements)
        if reader.lines:
            break
    if not reader.lines:
        raise DocumentError(source, "holds no command to run", "Write one to a line, like `python train.py --lr 0.1`.")
    programs = list(dict.fromkeys(line.programs for line in reader.lines))
    if programs[1:] and not independent:
        raise DocumentError(
            next(line.where for line in reader.lines if line.programs != programs[0]),
            f"the lines run different programs ({describe_names(programs)}), so one may need what another makes",
            f"If they can all run side by side, add --independent. {_AS_ONE_JOB}",
        )
    return reader.lines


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
    """Split a script at `;`, `&` and line ends, without its comments, and with continued lines joined."""
    pending, first = "", 1
    for number, line in enumerate(text.split("\n"), 1):
        first = first if pending else number
        where, pending = f"{source}:{first}", f"{pending}{line}\n"
        marks = quoting(pending)
        code = "".join(letter for letter, mark in zip(pending, marks, strict=True) if mark is not Quoting.COMMENT)
        if any(marks[found.start()] is Quoting.BARE for found in re.finditer(r"(?<!<)<<(?!<)", pending)):
            raise DocumentError(where, "a here-document is no single command", _AS_ONE_JOB)
        if marks[-1] is Quoting.ESCAPED:
            pending = code[:-2]
        elif marks[-1] is not Quoting.BARE:
            pending = code
        elif re.search(r"(?<!\\)(?:&&|\|)\s*\Z", code):
            pending = f"{code.rstrip()} "
        else:
            pending, start, marks = "", 0, quoting(code)
            for end in re.finditer(r"[;\n]|(?<![<>&|])&(?![>&])", code):
                if marks[end.start()] is Quoting.BARE:
                    statement, start = code[start : end.start()].strip(), end.end()
                    if found := re.fullmatch(r"do\s+(.*)", statement, re.DOTALL):
                        yield _Statement("do", where, "\n")
                    if statement:
                        ending = "\n" if end[0] == ";" and not code[start:].strip() else end[0]
                        yield _Statement(found[1] if found else statement, where, ending)
    if pending.strip():
        raise DocumentError(f"{source}:{first}", "this command does not end", "Close its quote or bracket.")


def _words(text: str) -> list[str]:
    """Split at unquoted blanks. The words keep their quotes."""
    marks = quoting(text)
    blanks = [found.start() for found in re.finditer(r"[ \t]", text) if marks[found.start()] is Quoting.BARE]
    words = (text[start + 1 : end] for start, end in zip([-1, *blanks], [*blanks, len(text)], strict=True))
    return [word for word in words if word]


def _unquoted(word: str) -> str:
    return word[1:-1] if re.fullmatch(r"'[^']*'|\"[^\"]*\"", word) else word


def _parts(text: str) -> list[str]:
    """Return the simple commands of a pipe or of a list with `&&`."""
    return [part for span in commands(text) if (part := text[span.start : span.stop].strip())]


def _sets_up(command: str) -> bool:
    words = _words(command)
    return words[0] in _SETS_UP or all(re.match(r"\w+\+?=", word) for word in words)


def _programs(command: str) -> Iterator[str]:
    """Yield what a command runs: the script or module where there is one, as for Python, and else the program."""
    for part in _parts(command):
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
        self.lines: list[Line] = []
        self._skipped = re.compile(skipped, re.DOTALL)
        self._used = set(re.findall(r"\$\{?(\w+)", text)) - set(re.findall(r"\bexport\s+(\w+)", text))
        self._variables: dict[str, str] = {}
        """Those that only the file itself reads, with their values as typed."""
        self._setup: list[str] = []
        self._cards: int | None = None
        self._steps = 0

    def follow(self, statements: Sequence[_Statement]) -> None:
        """Add the runs of these statements to `lines`."""
        at, continues = 0, False
        while at < len(statements):
            statement, count = statements[at], len(self.lines)
            self._steps += 1
            if count > MAX_RUNS or self._steps > _MAX_STEPS:
                raise DocumentError(statement.where, f"the file has more runs than the limit of {MAX_RUNS:,}")
            if loop := re.fullmatch(r"for\s+(\w+)\s+in\s(.*)", statement.text, re.DOTALL):
                end = _end_of_loop(statements, at)
                for value in self._loop_values(loop[2], statement.where):
                    self._take(_Statement(f"{loop[1]}={value}", statement.where, "\n"), False)
                    self.follow(statements[at + 2 : end])
                at, continues = end, False
            elif not (re.fullmatch(r"exit(?: 0)?", statement.text) and at == len(statements) - 1):
                self._take(statement, continues)
                continues = statement.end == ";" and (continues or len(self.lines) > count)
            at += 1

    def _take(self, statement: _Statement, continues: bool) -> None:
        """Take in one statement. With `continues`, it follows a command on the same line, and so is part of its run."""
        text, where = self._filled(statement.text), statement.where
        text = re.sub(r"^((?:\w+=\S*\s+)*)nohup\s+", r"\1", text)
        text = re.sub(r"\s*\|\|\s*exit(?: +(?:[1-9]\d*|\$\?))?$", "", text)  # A run ends at its first failure anyway.
        parts = _parts(text)
        if parts and all(map(self._skipped.fullmatch, parts)) and not _has_effect(text):
            return
        _check(text, where)
        text, cards = _without_cards(text)
        if cards and any("CUDA_VISIBLE_DEVICES=" in each for each in self._setup):
            hint = "Put the lines for the CPU in a file of their own, and run that with --gpus 0."
            raise DocumentError(where, "this line asks for a card, and an earlier one has hidden all cards", hint)
        parts = _parts(text)
        if all(map(_sets_up, parts)) and not continues and statement.end != "&":
            if statement.end == ";" and text.startswith(("cd ", "pushd ")):
                raise _unclear_reach(text, where)
            self._cards = cards or self._cards
            for part in parts if "|" not in text else [text]:
                self._set_up(self._filled(part), where)
            return
        lasting = [part for part in parts if _sets_up(part) and not part.startswith("mkdir")]
        if lasting and (statement.end != "&" or continues):
            raise _unclear_reach(lasting[0], where)
        steps, programs = [*self._setup, *self._assignments_for(text), text], list(_programs(text))
        if continues:
            before = self.lines.pop()
            steps, cards = [before.text, *self._assignments_for(text), text], cards or before.cards
            programs.insert(0, before.programs)
        else:
            programs = [*(each for each in self._setup if each.startswith(("cd ", "pushd ", "popd"))), *programs]
        self.lines.append(Line(" ; ".join(steps), where, " ".join(programs) or text.split()[0], cards or self._cards))

    def _set_up(self, text: str, where: str) -> None:
        if re.search(r"\$\((?!\(|pwd\))|`(?!pwd`|\s|$)|\$\{?RANDOM|\$\$", text):
            message = f"`{text}` would be worked out anew in each run"
            raise DocumentError(where, message, f"Write its value. {_AS_ONE_JOB}")
        name, _, value = text.partition("=")
        if name in self._used and len(_words(text)) == 1 and not re.search(r"[$`~]", value):
            self._variables[name] = value
            return
        if text.startswith(("source ", ". ")):  # That file may read, change or export any variable.
            self._setup += map("=".join, self._variables.items())
            self._variables.clear()
        self._setup += [*self._assignments_for(text), f"mkdir -p{text[5:]}" if re.match(r"mkdir +[^-]", text) else text]
        for changed in (
            re.findall(r"(?<!\S)(\w+)(?=\+?=|\s|$)", text) if re.match(r"export|unset|\w+\+?=", text) else ()
        ):
            self._variables.pop(changed, None)
            self._used.discard(changed)

    def _filled(self, text: str) -> str:
        """Put in the variables whose values are plain words, so that tables show the values."""
        marks = quoting(text) if "$" in text else []

        def value(found: re.Match[str]) -> str:
            known = _unquoted(self._variables.get(found[1] or found[2], ""))
            is_expanded = marks[found.start()] in (Quoting.BARE, Quoting.DOUBLE, Quoting.PARAMETER, Quoting.NESTED)
            if is_expanded and re.fullmatch(_PLAIN, known):
                return known
            # In `$a$b`, the value of b must not become a part of the name a.
            return f"${{{found[1]}}}" if is_expanded and found[1] and text.startswith("$", found.end()) else found[0]

        return re.sub(r"\$([A-Za-z_]\w*)|\$\{(\w+)\}", value, text)

    def _assignments_for(self, text: str) -> list[str]:
        """Return the assignments of the variables that a command may still read."""
        reads = re.findall(r"\w+", text) if re.search(r"\$[({\[]|\+=|^export", text) else re.findall(r"\$(\w+)", text)
        return [f"{name}={value}" for name, value in self._variables.items() if name in reads]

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


def _end_of_loop(statements: Sequence[_Statement], start: int) -> int:
    depth = 0
    for at, statement in enumerate(statements[start:], start):
        word = statement.text.split()[0]
        depth += (word in ("for", "while", "until")) - (word == "done")
        if not depth and statement.text == "done" and statements[start + 1].text == "do":
            return at
        if not depth:
            break
    raise DocumentError(statements[start].where, "this loop needs a `do`, and a `done` with nothing after it", _BY_ECHO)


def _has_effect(text: str) -> bool:
    """Tell whether a command such as `echo` writes a file, or runs a script for its output."""
    if re.search(r"(?:\$\(|`)[^)`]*(?:python|\.py\b|\.sh\b)", text):
        return True
    marks = quoting(text)
    return any(marks[found.start()] is Quoting.BARE for found in re.finditer(r">(?!&)", text))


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
    for part in _parts(text):
        word = part.split()[0]
        if re.fullmatch(_OF_THE_HOST, part):
            hint = "Drop it: each run is a job in a container, with the packages of its `image` and `pip`."
            raise DocumentError(where, f"`{word}` is for the host", hint)
        if word in _NEEDS_A_SHELL or re.match(r"\(\(|[\w-]+\s*\(\s*\)", part):
            raise DocumentError(where, f"`{word}` needs one shell for the whole file", _BY_ECHO)
    marks = quoting(text)
    for found in re.finditer(r"\$\{?(?:[0?]|BASH_SOURCE|SLURM_ARRAY_TASK_ID)|\$!", text):
        if marks[found.start()] not in (Quoting.SINGLE, Quoting.ESCAPED):
            hint = f"Write its value; paths start at the current folder. {_AS_ONE_JOB}"
            raise DocumentError(where, f"{found[0].replace('{', '')} means something else in a run of its own", hint)


def _without_cards(text: str) -> tuple[str, int | None]:
    """Take out the choice of cards, which is the launcher's, and return how many it named. A choice of none stays."""
    marks, count = quoting(text), None
    for found in reversed(list(re.finditer(r"(?<![^\s(;&|])CUDA_VISIBLE_DEVICES=", text))):
        word = _words(text[found.start() :])[0]
        word = word if not is_compound(word) or "$(" in word else re.split(r"[;&|)]", word)[0]
        value = _unquoted(word.partition("=")[2])
        if marks[found.start()] in (Quoting.BARE, Quoting.NESTED) and value not in ("", "-1"):
            before, after = text[: found.start()], text[found.start() + len(word) :].lstrip()
            if not after or after[0] in ";&|)":  # It was a command of its own.
                before = re.sub(r"export\s+$", "", before)
                after = re.sub(r"^(?:&&|;)\s*", "", after) if after else ""
                before = before if after else re.sub(r"\s*&&\s*$", "", before)
            text, count = f"{before}{after}".strip(), len(value.strip(",").split(","))
    return text, count


def _unclear_reach(command: str, where: str) -> DocumentError:
    hint = "If it does, give it a line of its own. If not, put the whole line in brackets: (cd gcn && python train.py)."
    return DocumentError(where, f"`{command}` shares a line, so it is unclear whether it holds for later lines", hint)
