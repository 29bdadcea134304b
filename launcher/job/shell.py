"""Just enough of the shell's grammar to know how each character of a script is quoted."""

import os
import re
import shlex
from enum import Enum, auto


class Quoting(Enum):
    """The context in which a character of a shell script stands."""

    BARE = auto()
    NESTED = auto()
    """Bare, inside $( ), ( ) or backticks."""
    PARAMETER = auto()
    """Bare, inside ${ }, where neither `#` nor `|` is special."""
    DOUBLE = auto()
    SINGLE = auto()
    ANSI = auto()
    ARITHMETIC = auto()
    ESCAPED = auto()
    COMMENT = auto()
    DOCUMENT = auto()
    """The body of a here-document that expands variables."""
    VERBATIM = auto()
    """The body of one that does not."""


_CODE = (Quoting.BARE, Quoting.NESTED)
_EXPANSIONS = (
    ("$((", "))", Quoting.ARITHMETIC),
    ("$[", "]", Quoting.ARITHMETIC),
    ("$(", ")", Quoting.NESTED),
    ("`", "`", Quoting.NESTED),
)
_IN_A_WORD = (
    *_EXPANSIONS,
    ("${", "}", Quoting.PARAMETER),
    ("$'", "'", Quoting.ANSI),
    ("'", "'", Quoting.SINGLE),
    ('"', '"', Quoting.DOUBLE),
)
_IN_CODE = (*_IN_A_WORD, ("((", "))", Quoting.ARITHMETIC), ("(", ")", Quoting.NESTED))
_OPENERS = {
    Quoting.BARE: _IN_CODE,
    Quoting.NESTED: _IN_CODE,
    Quoting.PARAMETER: _IN_A_WORD,
    Quoting.DOUBLE: (*_EXPANSIONS, ("${", "}", Quoting.DOUBLE), ('"', '"', Quoting.DOUBLE)),
    Quoting.ARITHMETIC: (("(", ")", Quoting.ARITHMETIC),),
}
PLACEHOLDER = re.compile(r"\$\{\{([^{}]*)\}\}")
_PLAIN = re.compile(r"[\w ./=:,+@%-]+")
_CASE = re.compile(r"case\s.*?\sin\s", re.DOTALL)
_ESAC = re.compile(r"esac(?![^\s;&|)<>`])")
_BEFORE_A_COMMAND = re.compile(r"(?:[;&|()\n`]|(?<![^\s;&|(])(?:[{!]|if|then|elif|else|do|while|until|time)\s)\s*\Z")
_FUNCTION = re.compile(r"(?<![^\s;&|(])(?:function\s+([\w:.-]+)(?:\s*\(\s*\))?|([\w:.-]+)\s*\(\s*\))\s*[{(]")
_HERE_DOCUMENT = re.compile(r"""<<(?!<)-?[ \t]*(['"\\]?)([\w.-]+)['"]?""")


def quote(word: str) -> str:
    """Quote a word for bash, on one line and without control characters, so that it survives a terminal."""
    return shlex.quote(word) if word.isprintable() else f"$'{''.join(map(_escaped, word))}'"


def _escaped(letter: str) -> str:
    plain = letter if letter.isprintable() else "".join(rf"\x{byte:02x}" for byte in os.fsencode(letter))
    return {"\n": r"\n", "\t": r"\t", "'": r"\'", "\\": r"\\"}.get(letter, plain)


def quoting(script: str) -> list[Quoting]:
    """Return the quoting of each character. Quotes and brackets count as part of what they enclose."""
    marks: list[Quoting] = []
    stack = [("", Quoting.BARE)]
    documents: list[tuple[str, str]] = []
    while (at := len(marks)) < len(script):
        closer, state = stack[-1]
        if state is not Quoting.NESTED and (plain := _PLAIN.match(script, at)):  # For speed: 10,000 commands may come.
            marks += [state] * len(plain[0])
            continue
        opener = next((each for each in _OPENERS.get(state, ()) if script.startswith(each[0], at)), None)
        if script[at] == "\\" and state is not Quoting.SINGLE:
            marks += [Quoting.ESCAPED] * 2
        elif placeholder := PLACEHOLDER.match(script, at):
            marks += [state] * len(placeholder[0])
        elif closer and (_is_keyword(_ESAC, script, at) if closer == "esac" else script.startswith(closer, at)):
            marks += [stack.pop()[1]] * len(closer)
        elif opener:
            stack.append(opener[1:])
            marks += [opener[2]] * len(opener[0])
        elif state not in _CODE:
            marks.append(state)
        elif state is Quoting.NESTED and _is_keyword(_CASE, script, at):
            stack.append(("esac", state))  # Until then, a `)` ends a pattern.
            marks.append(state)
        elif script[at] == "#" and (at == 0 or script[at - 1] in " \t\n;&|("):
            marks += [Quoting.COMMENT] * len(script[at:].partition("\n")[0])
        elif script[at - 1 : at] != "<" and (document := _HERE_DOCUMENT.match(script, at)):
            documents.append((document[1], document[2]))
            marks += [state] * len(document[0])
        else:
            marks.append(state)
            while script[at] == "\n" and documents:
                marks += _document(script[len(marks) :], *documents.pop(0))
    return marks[: len(script)]


def _is_keyword(pattern: re.Pattern[str], script: str, at: int) -> bool:
    return bool(pattern.match(script, at) and _BEFORE_A_COMMAND.search(script, 0, at))


def _document(rest: str, quote: str, delimiter: str) -> list[Quoting]:
    end = re.search(rf"^\t*{re.escape(delimiter)}$\n?", rest, re.MULTILINE)
    return [Quoting.VERBATIM if quote else Quoting.DOCUMENT] * (end.end() if end else len(rest))


def code_end(script: str) -> int:
    """Return where the last command ends: before trailing blanks, semicolons, comments and here-documents."""
    marks = quoting(script)
    end = len(script)
    while end and (
        marks[end - 1] in (Quoting.COMMENT, Quoting.DOCUMENT, Quoting.VERBATIM)
        or (marks[end - 1] is Quoting.BARE and script[end - 1] in " \t\n;")
    ):
        end -= 1
    return end


def is_compound(script: str) -> bool:
    """Tell whether the shell stays around the command, rather than becoming it."""
    code = script[: code_end(script)].lstrip()
    return any(mark in _CODE and character in ";&|<>(\n" for character, mark in zip(code, quoting(code), strict=True))


def commands(script: str) -> list[range]:
    """Split a script at its unquoted `;`, `&`, `|` and line ends, and return where each part lies."""
    marks = quoting(script)
    # The `&` of `2>&1` and `&>` is part of a redirection.
    separators = re.finditer(r"[;|\n]|(?<![<>])&(?!>)", script)
    ends = [match.start() for match in separators if marks[match.start()] is Quoting.BARE]
    return [range(start + 1, end) for start, end in zip([-1, *ends], [*ends, len(script)], strict=True)]


def function_bodies(script: str) -> dict[str, range]:
    """Return the functions that a script defines, each with where its body lies."""
    marks = quoting(script)
    return {
        match[1] or match[2]: range(match.end() - 1, _body_end(script, marks, match.end() - 1))
        for match in _FUNCTION.finditer(script)
        if marks[match.start()] in _CODE
    }


def _body_end(script: str, marks: list[Quoting], start: int) -> int:
    """Find the end of the `{ }` or `( )` that opens at `start`."""
    brackets = r"[()]" if script[start] == "(" else r"(?<![^\s;&|()])\{(?=\s)|(?<=[;&\n)}])[ \t]*\}"
    depth = 0
    for match in re.compile(brackets).finditer(script, start):
        if marks[match.end() - 1] in _CODE:
            depth += 1 if match[0] in ("(", "{") else -1
            if depth == 0:
                return match.end()
    return len(script)
