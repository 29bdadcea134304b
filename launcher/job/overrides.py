"""Changes a job's keys from the command line."""

from launcher import document
from launcher.document import Node
from launcher.errors import usage_error
from launcher.job.keys import JOB, env_as_mapping
from launcher.job.model import Option

_SHORT_FOR = {"gpus": "count", "prepare": "command"}


Override = str | Option
"""A string is `KEY=VALUE`, as for `--set`."""


def apply_override(nodes: dict[str, Node], override: Override) -> None:
    """Change the keys of a job file in place."""
    dotted, value = (
        _parse(override) if isinstance(override, str) else (override.key, Node(override.text, override.flag))
    )
    grid = nodes["sweep"].value if "sweep" in nodes else ()
    if isinstance(grid, dict) and dotted in grid and dotted not in JOB.schema["properties"]:
        raise value.error(f"unknown key `{dotted}`", f"Did you mean `sweep.{dotted}`?")
    key, dot, inner = dotted.partition(".")
    if not dot:
        nodes[key] = value
        return
    entries = _entries(key, nodes.get(key), value) | {inner: value}
    if key in ("sweep", "metrics") and value.null:
        del entries[inner]
    nodes[key] = Node(entries, value.where)


def _parse(override: str) -> tuple[str, Node]:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted:
        raise usage_error(f"--set {dotted} is not KEY=VALUE", "Like --set gpus.memory=10GiB.")
    where = f"--set {dotted}"
    is_structured = text.startswith(("[", "{")) and not dotted.startswith(("env.", "metrics."))
    return dotted, (document.parse(text, where) if is_structured else None) or Node(text, where, null=not text)


def _entries(key: str, old: Node | None, new: Node) -> dict[str, Node]:
    """Return the keys inside a key, whose short form may have been written."""
    if old is None or old.null:
        return {}
    if isinstance(current := (env_as_mapping(old) if key == "env" else old).value, dict):
        return current
    if key in _SHORT_FOR:
        return {_SHORT_FOR[key]: old}
    raise new.error(f"{key} has no keys inside it")
