"""YAML files read as trees of text that remember where each value stands.

YAML's own typing is never applied: it would turn `23.10` into 23.1 and `off` into False.
"""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from launcher.errors import Exit, LaunchError
from launcher.values import replace

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000
MAX_DEPTH = 16

_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"


class DocumentError(LaunchError):
    """A fault at a place in a job's file. It carries `where`, so that CI can point at the line."""

    def __init__(self, where: str, cause: str, hint: str = "") -> None:
        super().__init__(Exit.JOB_FILE, "job_file", f"{where}: {cause}", hint)
        self.where = where


@dataclass(frozen=True)
class Node:
    """A YAML value as text, with the place where it stands."""

    value: str | list[Node] | dict[str, Node]
    where: str
    """`file:line`; for a mapping's value, the line of its key."""
    null: bool = False
    """YAML would read it as nothing: left empty, `~` or `null`."""
    weight: int = 1
    """How many values it holds, counting each KiB of text as one, once every alias is expanded."""

    def error(self, cause: str, hint: str = "") -> DocumentError:
        """Build an error that points at this value."""
        return DocumentError(self.where, cause, hint)


def read(path: Path) -> Node | None:
    """Read a file's one YAML document; return None if it holds none."""
    return parse(read_text(path), str(path))


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Read a file of limited size as UTF-8, or as UTF-16 if it starts with that byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise DocumentError(str(path), f"cannot be read: {error.strerror}") from None
    return decode(data, str(path), max_bytes)


def decode(data: bytes, source: str, max_bytes: int) -> str:
    """Turn what was read from `source` into text, as `read_text` does."""
    if len(data) > max_bytes:
        raise DocumentError(source, f"is larger than the limit of {max_bytes // 1024} KiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DocumentError(f"{source}:{line}", "is not UTF-8 text", "Save the file as UTF-8.") from None


def parse(text: str, source: str) -> Node | None:
    """Parse one YAML document. `source` names the text in errors."""
    # libyaml, unlike the pure parser, takes a tab where YAML allows one: after a value, or before a comment.
    events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    try:
        documents = [node for node in _Composer(events, source).documents() if not node.null]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from None
    except (yaml.YAMLError, UnicodeError):
        stray = re.search(r"[^\t\r\n -~\x85\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]", text)
        line = text.count("\n", 0, stray.start() if stray else 0) + 1
        raise DocumentError(f"{source}:{line}", "holds a character that is not text") from None
    if len(documents) > 1:
        raise documents[1].error("a second YAML document starts here", "Keep one to a file.")
    return documents[0] if documents else None


def from_value(value: object, source: str, depth: int = 0) -> Node:
    """Make the nodes that a file with these Python values would give. `source` names them in errors."""
    if depth > MAX_DEPTH:
        raise DocumentError(source, _TOO_DEEP)
    if isinstance(value, Mapping):
        return Node({str(key): from_value(each, source, depth + 1) for key, each in value.items()}, source)
    if isinstance(value, list | tuple | range):
        if len(value) > MAX_VALUES:
            raise DocumentError(source, f"has more than the limit of {MAX_VALUES:,} values")
        return Node([from_value(each, source, depth + 1) for each in value], source)
    if value is None or isinstance(value, bool):
        return Node("" if value is None else str(value).lower(), source, null=value is None)
    if isinstance(value, str | os.PathLike) or (hasattr(value, "__float__") and not getattr(value, "shape", ())):
        return Node(str(value), source)
    raise TypeError(f"a job's values are texts, numbers, paths, lists and dicts, not {type(value).__name__}")


def _syntax_error(error: yaml.MarkedYAMLError, text: str, source: str) -> DocumentError:
    unclosed = "end of stream" in str(error.problem) or "simple key" in str(error.context)
    mark = (error.context_mark if unclosed else None) or error.problem_mark
    number = mark.line if mark else 0
    line = "".join(text.splitlines()[number : number + 1])
    where = f"{source}:{number + 1}"
    if "nesting depth" in str(error.problem):
        return DocumentError(where, _TOO_DEEP)
    if re.match(r" *\t", line):
        return DocumentError(where, "a tab is used for indentation", "Indent with spaces.")
    if line.startswith("```"):
        return DocumentError(where, "this is a Markdown fence, and not YAML", "Remove the ``` lines.")
    if pasted := re.search(r"(?m)(:|^ *-?)\xa0", text):
        where = f"{source}:{len(text[: pasted.end()].splitlines())}"
        return DocumentError(where, "a no-break space stands for a space", "Type it again; web pages have them.")
    if "${{" in line and "flow" in str(error.context):
        return DocumentError(where, "${{ … }} inside [ ] or { } needs quotes", 'Quote it: "${{ lr }}".')
    hint = "Check the indentation, and quote a value that holds ': ' or starts with a bracket or quote."
    return DocumentError(where, f"not valid YAML: {error.problem}", hint)


class _Composer:
    """Builds nodes from the parser's events, so that limits apply before anything is expanded."""

    def __init__(self, events: Iterator[yaml.Event], source: str) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str, Node] = {}

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._node(event, depth=0)

    def _children(self, depth: int) -> Iterator[Node]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield self._node(event, depth + 1)

    def _node(self, event: yaml.NodeEvent, depth: int) -> Node:
        where = f"{self._source}:{event.start_mark.line + 1 if event.start_mark else 1}"
        if depth > MAX_DEPTH:
            raise DocumentError(where, _TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise DocumentError(where, f"*{event.anchor} names no anchor", "If it is text, quote it.")
            return replace(self._anchors[event.anchor], where=where)
        if (tag := getattr(event, "tag", None)) and not tag.startswith("tag:yaml.org,2002:"):
            raise DocumentError(where, f"YAML reads {tag} as a tag", "Quote the value.")

        if isinstance(event, yaml.ScalarEvent):
            null = not event.style and event.value in ("", "~", "null")
            node = Node(event.value, where, null, weight=1 + len(event.value) // 1024)
        else:
            children = list(self._children(depth))
            weight = 1 + sum(child.weight for child in children)
            if weight > MAX_VALUES:
                raise DocumentError(where, f"expands to more than the limit of {MAX_VALUES:,} values")
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = Node(children if is_list else _mapping(children), where, weight=weight)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node


def _mapping(children: list[Node]) -> dict[str, Node]:
    merged: dict[str, Node] = {}
    own: dict[str, Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.value, str):
            raise key.error("a key must be plain text", "Quote a value that starts with { or [.")
        if key.value in own:
            first = own[key.value].where.rpartition(":")[2]
            raise key.error(f"`{key.value}` is written twice, first on line {first}", "Keep one of them.")
        if key.value != "<<":
            own[key.value] = replace(value, where=key.where)
            continue
        for base in value.value if isinstance(value.value, list) else [value]:
            if not isinstance(base.value, dict):
                raise key.error("<< merges mappings only")
            merged = base.value | merged
    return merged | own
