"""Keeps a writer's SIGPIPE from failing its pipe under `pipefail`.

No option or trap of the shell can do that for `a | b && c`, so each writer is wrapped in the script's text.
"""

import re
from dataclasses import dataclass

from launcher.job.shell import CODE, Quoting, quoting

# The outer subshell turns 141 into 0, and waits for the writer after SIGTERM. `|| …` would switch off `set -e` inside.
_BEFORE, _AFTER = " ( trap : TERM; trap '[ $? != 141 ] || exit 0' EXIT; ( ", " ) ) "
_READS_SHELL_STATE = re.compile(r"\$\{?(?:\?|PIPESTATUS)|^jobs\b")
"""A writer that would see other values inside the subshell."""

_CLOSERS = {
    "(": ")",
    "`": "`",
    "{": "}",
    "if": "fi",
    "case": "esac",
    **dict.fromkeys(("for", "select", "while", "until"), "done"),
}
_BEFORE_A_COMMAND = ("then", "elif", "else", "do", "!")
_TOKEN = re.compile(r"\|[|&]?|(?:[<>][&|]|&>|[^\s;&|()`])+|[;&\n()`]")
_PATTERN = r"(?:[^\s;&|()]|\$\([^()]*\))+"
_CASE_PATTERNS = rf"(?:\(\s*)?(?!esac\b){_PATTERN}(?:\s*\|\s*{_PATTERN})*\s*\)"
_NOT_COMMANDS = (
    (r"(?<![^\s;&|(])\[\[\s.*?\s\]\]", "( _)"),
    (r"[?*+@!]\([^()]*\)", "_"),
    (r"(?<![^\s;&|(])(?:function +[\w:.-]+(?: *\( *\))?|[\w:.-]+ *\( *\))(?=\s*[{(])", " "),
    (r"(?<=\bfor)\s*\w+(?=\s+do\s)", " "),
    (rf"(?<=\bcase )[^\n;]*?\sin\s+{_CASE_PATTERNS}|;[;&]&?\s*{_CASE_PATTERNS}", ";"),
)
"""Tests, extended globs, heads of functions and loops, and patterns of `case`, each with what it is read as."""


@dataclass
class _Block:
    """A compound command or a substitution that is open."""

    closer: str
    is_command: bool
    start: int | None = None
    """Of the command in it that is being read."""


def allow_sigpipe(script: str) -> str:
    """Return a script in which a command before a `|` counts as successful if it ends by SIGPIPE."""
    writers = [each for each in _writers(script) if not _READS_SHELL_STATE.search(script[each])]
    insertions = [*((each.start, _BEFORE) for each in writers), *((each.stop, _AFTER) for each in writers)]
    for at, text in sorted(insertions, reverse=True):
        script = script[:at] + text + script[at:]
    return script


def _writers(script: str) -> list[slice]:
    """Return where each command before a `|` lies. Return none for a script whose blocks do not match up."""
    found, blocks, takes_keyword = [], [_Block("", True)], True
    for token in _TOKEN.finditer(_commands_only(script)):
        word, block = token[0], blocks[-1]
        is_syntax = takes_keyword or word in ("(", ")", "`")
        if word in ("|", "|&") and block.start is not None:
            found.append(slice(block.start, token.start()))
        if word in ("|", "|&", "||", "&", ";", "\n") or (takes_keyword and word in _BEFORE_A_COMMAND):
            block.start, takes_keyword = None, True
        elif is_syntax and word == block.closer:
            takes_keyword = blocks.pop().is_command
        elif is_syntax and word not in _CLOSERS and word in _CLOSERS.values():
            return []
        else:
            block.start = token.start() if block.start is None else block.start
            if opens := is_syntax and word in _CLOSERS:
                blocks.append(_Block(_CLOSERS[word], takes_keyword and word != "`"))
            takes_keyword = opens or (takes_keyword and word == "time")
    return found if len(blocks) == 1 else []


def _commands_only(script: str) -> str:
    """Return a text of the same length in which only the syntax of commands is left."""
    marks = quoting(script)
    blank = (Quoting.COMMENT, Quoting.DOCUMENT, Quoting.VERBATIM)
    letters = [
        letter if mark in CODE else " " if mark in blank else "_" for letter, mark in zip(script, marks, strict=True)
    ]
    for match in re.finditer(r"(?<![^ \t\n;&|])\\\n", script):
        if marks[match.start()] is Quoting.ESCAPED:
            letters[slice(*match.span())] = "  "
    text = "".join(letters)
    for pattern, read_as in _NOT_COMMANDS:
        for match in re.finditer(pattern, text, re.DOTALL):
            text = text[: match.start()] + read_as.ljust(len(match[0])) + text[match.end() :]
    return text
