"""Passes the arguments after `--` to a job's command, and refuses them where they would be ignored."""

import re
import shlex
from collections.abc import Sequence
from itertools import takewhile

from launcher.job.shell import EXPANDED, SHELL, code_end, function_bodies, quoting, spans, split, without_comments

_ALL_ARGUMENTS = r"\$\{?[@*]"
_ANY_ARGUMENT = r"\$\{?[@*1-9]"
_ENDS_IN_A_BLOCK = r"(?:(?:^|[;\n&])\s*(?:done|fi|esac|\})|(?:^|[;\n&|])\s*\([^\n]*\))(?:\s*[0-9&]?[<>]\S*\s*\S*)*$|&$"
_PRINTS = ("echo", "printf")
_HELPERS = (
    *("true", "false", ":", "exit", "wait", "sync", "cd", "sleep", "date", "yes", "seq"),
    *("tee", "cat", "zcat", "grep", "egrep", "sed", "awk", "head", "tail"),
    *("sort", "uniq", "cut", "tr", "wc", "ts", "jq"),
    *("cp", "mv", "rm", "ls", "mkdir", "touch", "tar", "gzip", "rsync"),
)
"""Commands that stand beside a job's program, and that its arguments are not meant for."""
_ADVICE = 'put "$@" where they belong'


def with_arguments(script: str) -> str:
    """Return the script with `"$@"` after its last command or that pipe's program, unless it uses them itself.

    Raises ValueError where no program would get them.
    """
    functions = function_bodies(script)
    bodies = list(functions.values())
    _check_not_replaced(script, bodies)
    if _uses(_ALL_ARGUMENTS, script, outside=bodies):
        return script
    end = code_end(script)
    if not re.search(_ENDS_IN_A_BLOCK, script[:end]):
        end = _end_of_program(script[:end])
    if re.search(_ENDS_IN_A_BLOCK, script[:end]):
        raise ValueError(f"it does not end in a command that could take arguments; {_ADVICE}")
    if not _uses(_ANY_ARGUMENT, script, outside=bodies):
        _check_last_command(script[:end], functions)
    return f'{script[:end]} "$@"{script[end:]}'


def _end_of_program(script: str) -> int:
    """Return where the program of a script's last pipe ends: Python's, in `yes | python train.py | grep loss`."""
    stages: list[slice] = []
    for part in (part for part in spans(script) if script[part].strip()):
        is_piped = stages and re.fullmatch(r"\|&?\s*", script[stages[-1].stop : part.start])
        stages = [*stages, part] if is_piped else [part]
    programs = [stage for stage in stages if not _only_helps(script[stage].strip())]
    if len(programs) > 1:
        found = " and ".join(f"`{script[stage].strip()}`" for stage in programs)
        raise ValueError(f"its last pipe has {found}, and either could be meant to get the arguments; {_ADVICE}")
    printing = [stage for stage in stages if _program(script[stage]) in _PRINTS]
    return code_end(script[: (programs or printing or stages)[0].stop]) if stages else 0


def _only_helps(command: str) -> bool:
    """Tell whether a command, or each one in a subshell, is a standard tool."""
    inner = command.removeprefix("(").removesuffix(")") if command.startswith("(") else command
    return all(_program(part) in (*_HELPERS, *_PRINTS, "") for part in split(inner))


def _program(command: str) -> str:
    """Return the name of a simple command's program, or nothing for an assignment."""
    return next((word for word in _words(command) if not re.match(r"\w+=", word)), "").rpartition("/bin/")[2]


def only_prints_arguments(script: str) -> bool:
    """Tell whether the arguments reach only `echo` or `printf`, although the script runs other commands too."""
    others = [part for part in split(with_arguments(script)) if _words(part) and _program(part) not in _PRINTS]
    return bool(others) and not any(_uses(_ANY_ARGUMENT, part) for part in others)


def check_inner_shell(words: Sequence[str]) -> None:
    """Raise ValueError if the words are `sh -c SCRIPT`, and that script would not see what is appended."""
    shell = next((at for at, word in enumerate(words) if re.fullmatch(SHELL, word)), len(words))
    options = list(takewhile(lambda word: word.startswith("-") or word == "pipefail", words[shell + 1 :]))
    operands = words[shell + 1 + len(options) :]
    if not operands or not any(re.fullmatch(r"-[a-z]*c[a-z]*", option) for option in options):
        return
    script, *rest = operands
    # The first word after the script becomes its $0.
    loses_first = not rest and not _uses(r"\$\{?0", script)
    if loses_first or not _uses(r"\$\{?[@*0-9]", script):
        raise ValueError("""`sh -c` would drop the arguments; write it like sh -c 'python train.py "$@"' sh""")


def _uses(pattern: str, script: str, outside: Sequence[range] = ()) -> bool:
    """Tell whether the shell expands a match of the pattern, other than in the given parts of the script."""
    marks = quoting(script)

    def is_expanded(at: int) -> bool:
        return marks[at] in EXPANDED or bool(re.search(r"\beval\s+'[^']*\Z", script[:at]))

    places = (match.start() for match in re.finditer(pattern, script))
    return any(is_expanded(at) and not any(at in part for part in outside) for at in places)


def _check_not_replaced(script: str, bodies: Sequence[range]) -> None:
    for part in spans(script):
        replaces = re.match(r"\s*set\s+(?:[-+]\w+\s+)*--(?:\s|$)", script[part])
        if replaces and not any(part.start in body for body in bodies):
            was_read = _uses(_ANY_ARGUMENT, script[: part.start], bodies)
            if not was_read and not _uses(_ALL_ARGUMENTS, script[part]):
                raise ValueError('`set --` would replace the arguments; add "$@" to it')


def _check_last_command(script: str, functions: dict[str, range]) -> None:
    *before, last = (script[part] for part in spans(script))
    earlier, program = list(map(_words, before)), _program(last)
    readers = {name for name, body in functions.items() if _uses(_ANY_ARGUMENT, script[body.start : body.stop])}
    if earlier and not program:
        raise ValueError(f"it ends in an assignment, so the arguments would be run as a command; {_ADVICE}")
    if program in functions.keys() - readers or (any(earlier) and program in _HELPERS):
        raise ValueError(f"its last command, `{program}`, is not what the arguments are for; {_ADVICE}")
    for words in earlier if program not in readers else ():
        if len(words) == 1 and words[0] in readers:
            raise ValueError(f'it calls `{words[0]}` without the arguments; write {words[0]} "$@"')
    check_inner_shell(_words(last))


def _words(command: str) -> list[str]:
    """Split a simple command into its words, without its redirections."""
    code = re.sub(r"(?:\s+[0-9&]?[<>]+&?\s*[^\s'\"]+)+\s*$", "", without_comments(command))
    try:
        return shlex.split(code)
    except ValueError:  # Quoting that only a real shell knows, such as $'it\'s'.
        return code.split()
