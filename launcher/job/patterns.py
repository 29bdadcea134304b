"""The patterns of the `metrics` key. They are RE2's, whose time is linear in the text whatever the pattern."""

import re
from typing import Any

MAX_PATTERNS = 32

_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\b(?i:nan|inf(?:inity)?)\b)"
_GROUP_OF_DIGITS = re.compile(
    r"\{number\}|(?<!\\)\((?:\?P<\w+>)?(?=[^()]*(?:\\d|0-9))(?:\\d|\\?\.|\[(?:\\[d.+-]|0-9|[-+.eE])+\]|[-+*?])+\)"
)
_NUMBER_BEFORE = re.compile(rb"(?:(?<![\w.])[-+]?|(?<![\d.]))(?:\d+\.?\d*|\.\d*)(?:[eE][-+]?\d*)?$|(?<![\w.])[-+]$")
_ASKED = "number_at_"
_LONGEST_NUMBER = 40
_MAX_PROGRAM_SIZE = 2000
_NO_MATCH_SIZE = 1
"""RE2 compiles a pattern that cannot match to one instruction, which fails."""


def asks_for_a_number(text: str) -> bool:
    r"""Tell whether a pattern has `{number}`, or a group of digits such as `([\d.]+)`."""
    return bool(_GROUP_OF_DIGITS.search(text))


def value_group(pattern: Any, match: Any) -> int | None:
    """Return the number of the group that has a match's value: a `{number}`, or else the first that is not empty."""
    asked = [group for name, group in pattern.groupindex.items() if name.startswith(_ASKED.encode())]
    return next((group for group in asked or range(1, pattern.groups + 1) if match[group]), None)


def _number_group(typed: re.Match[str]) -> str:
    return f"(?P<{_ASKED}{typed.start()}>{_NUMBER})" if typed[0] == "{number}" else f"({_NUMBER})"


def whole_number(before: bytes, matched: bytes) -> bytes:
    """Return a matched number with any start of it that the pattern has passed over, as `.*` and `\\D+` do."""
    start = _NUMBER_BEFORE.search(before[-_LONGEST_NUMBER:])
    whole = start[0] + matched if start else matched
    return whole if re.fullmatch(_NUMBER.encode(), whole) else matched


def compile_pattern(text: str) -> Any:
    """Compile a pattern that matches bytes within one line. Raise ValueError, with the reason, for a wrong one.

    A group that asks for a number takes all of it: sign, exponent, `nan` and `inf`.
    """
    import re2

    whole, options = _GROUP_OF_DIGITS.sub(_number_group, text), re2.Options()
    options.never_nl, options.log_errors = True, False
    try:
        pattern = re2.compile(b"(?m)" + whole.encode(errors="replace"), options)
    except re2.error as error:
        why = error.args[0].decode(errors="replace").replace("(?m)", "", 1)
        if why.startswith(("invalid perl operator", "invalid named capture", "invalid escape")):
            why += "; there are no lookarounds or backreferences, so put ( ) around the value"
        raise ValueError(f"is not a pattern: {why}") from None
    if not pattern.groups:
        raise ValueError(r"needs ( ) around the value, or {number}, like 'Test: {number}'")
    if pattern.programsize == _NO_MATCH_SIZE:
        raise ValueError(r"can never match; a pattern sees one line at a time, so leave out \n")
    if pattern.programsize > _MAX_PROGRAM_SIZE:
        raise ValueError("is too large a pattern; use * or + in place of a count such as {500}")
    return pattern
