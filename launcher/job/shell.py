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


CODE = (Quoting.BARE, Quoting.NESTED)
EXPANDED = (*CODE, Quoting.PARAMETER, Quoting.DOUBLE, Quoting.DOCUMENT, Quoting.ARITHMETIC)
"""Where the shell puts in the value of a variable."""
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
SHELL = r"(?:[\w./-]*/)?(?:ba|da|a|k|z)?sh"
FOR_A_SHELL = re.compile(rf"#!\s*(?:\S*/env .*?)?{SHELL}\s")
"""The first line of a shell script."""
PLACEHOLDER = re.compile(r"\$\{\{([^{}]*)\}\}")
_PLAIN = re.compile(r"[\w ./=:,+@%-]+")
_CASE = re.compile(r"case\s.*?\sin\s", re.DOTALL)
_ESAC = re.compile(r"esac(?![^\s;&|)<>`])")
_BEFORE_A_COMMAND = re.compile(r"(?:[;&|()\n`]|(?<![^\s;&|(])(?:[{!]|if|then|elif|else|do|while|until|time)\s)\s*\Z")
_ENDS_A_COMMAND = r"[;|\n]|(?<![<>])&(?!>)"  # The `&` of `2>&1` and `&>` is part of a redirection.
_FUNCTION = r"(?<![^\s;&|(])(?:function\s+([\w:.-]+)(?:\s*\(\s*\))?|([\w:.-]+)\s*\(\s*\))\s*[{(]"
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
        elif state not in CODE:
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


def find(pattern: str, script: str, *contexts: Quoting) -> list[re.Match[str]]:
    """Return the matches of a pattern that start in one of these contexts."""
    matches = list(re.finditer(pattern, script))
    marks = quoting(script) if matches else []
    return [match for match in matches if marks[match.start()] in contexts]


def without_comments(script: str) -> str:
    """Return a script without its comments."""
    return "".join(letter for letter, mark in zip(script, quoting(script), strict=True) if mark is not Quoting.COMMENT)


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
    return bool(find(r"[;&|<>(\n]", script[: code_end(script)].lstrip(), *CODE))


def spans(script: str, separator: str = _ENDS_A_COMMAND) -> list[slice]:
    """Return where the parts between unquoted separators lie. By default, those are the simple commands."""
    found = find(separator, script, Quoting.BARE)
    starts, stops = [0, *(each.end() for each in found)], [*(each.start() for each in found), len(script)]
    return list(map(slice, starts, stops))


def split(script: str, separator: str = _ENDS_A_COMMAND) -> list[str]:
    """Return the parts of `spans` that are not blank. They keep their quotes."""
    return [part for span in spans(script, separator) if (part := script[span].strip())]


def function_bodies(script: str) -> dict[str, range]:
    """Return the functions that a script defines, each with where its body lies."""
    return {
        head[1] or head[2]: range(head.end() - 1, _body_end(script, head.end() - 1))
        for head in find(_FUNCTION, script, *CODE)
    }


def _body_end(script: str, start: int) -> int:
    """Find the end of the `{ }` or `( )` that opens at `start`."""
    brackets = r"[()]" if script[start] == "(" else r"(?<![^\s;&|()])\{(?=\s)|(?<=[;&\n)}])[ \t]*\}"
    depth, marks = 0, quoting(script)
    for match in re.compile(brackets).finditer(script, start):
        if marks[match.end() - 1] in CODE:
            depth += 1 if match[0] in ("(", "{") else -1
            if depth == 0:
                return match.end()
    return len(script)
