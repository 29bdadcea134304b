"""Reads NVIDIA's CDI specifications, to learn which card each name in them stands for.

A specification is a copy of how the host once was. After a reboot, a name in it can lead to another card.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.host import Gpu

KIND = "nvidia.com/gpu"
FOLDERS = ("/etc/cdi", "/var/run/cdi")

_CARD_NODE = re.compile(r"/dev/nvidia(?:-caps/nvidia-cap)?[0-9]+")
_VALUE = r"""["']?([^"'\s]+)"""


class Entry(Struct, frozen=True):
    """What a specification gives for one name."""

    nodes: frozenset[str] = frozenset()
    """The device nodes of cards and MIG instances. Empty where they are not known."""
    file: str = ""


class Specs(Struct, frozen=True):
    """The specifications that an engine or NVIDIA's runtime uses. Each call reads them again."""

    folders: tuple[str, ...] = ()
    listed: tuple[str, ...] = ()
    """The names that the engine reports, which is all that we learn where we cannot read its folders."""

    def exist(self) -> bool:
        """Tell whether there is any for NVIDIA's GPUs."""
        return bool(self.listed) or any(self._texts())

    def names(self, cards: Sequence[Gpu]) -> tuple[str, ...]:
        """Return for each card the name that leads to its device nodes. That is its UUID, unless those have changed."""
        entries = self._entries()
        has_uuids = not entries or any(name.startswith(("GPU-", "MIG-")) for name in entries)
        names = []
        for card in cards:
            usual = card.uuid if has_uuids else card.number
            fitting = [name for name, entry in entries.items() if entry.nodes and entry.nodes == set(card.device_nodes)]
            names.append(fitting[0] if fitting and usual not in fitting else usual)
            _check(entries, names[-1], card)
        return tuple(names)

    def check_uuids(self, cards: Sequence[Gpu]) -> None:
        """Raise if the UUID of one of these cards would give another card."""
        entries = self._entries()
        for card in cards:
            _check(entries, card.uuid, card)

    def _entries(self) -> dict[str, Entry]:
        """A later folder wins: https://github.com/cncf-tags/container-device-interface, pkg/cdi/cache.go."""
        entries = dict.fromkeys(self.listed, Entry())
        for file, text in self._texts():
            entries |= _parse(file, text)
        return entries

    def _texts(self) -> Iterator[tuple[str, str]]:
        for folder in self.folders:
            for file in sorted(file for end in ("yaml", "json") for file in Path(folder).glob(f"*.{end}")):
                with suppress_and_log(f"read {file}", OSError):
                    if KIND in (text := file.read_text(errors="replace")):
                        yield str(file), text


def _check(entries: Mapping[str, Entry], name: str, card: Gpu) -> None:
    """A name that they lack is harmless, since the engine refuses it."""
    entry = entries.get(name, Entry())
    if entry.nodes and not entry.nodes.issuperset(card.device_nodes):
        message = (
            f"{entry.file} is out of date: for GPU {card.number} it gives {' '.join(sorted(entry.nodes))}, "
            f"and that card is now {' '.join(card.device_nodes)}"
        )
        hint = f"sudo nvidia-ctk cdi generate --output={entry.file}"
        raise LaunchError(Exit.UNAVAILABLE, "cdi_outdated", message, hint)


@functools.lru_cache(maxsize=16)
def _parse(file: str, text: str) -> dict[str, Entry]:
    devices = _read_generated(text) or _read_any(file, text)
    return {name: Entry(frozenset(filter(_CARD_NODE.fullmatch, paths)), file) for name, paths in devices.items()}


def _read_generated(text: str) -> dict[str, list[str]]:
    """Return the paths by name from the plain YAML that nvidia-ctk writes. PyYAML would add 20 ms to a launch."""
    block = re.search(r"(?m)^devices:\n( *- )((?:.*\n)(?:[ -].*\n)*)(?=\w|\Z)", text)
    if not block or re.search(r"[]#*{}]", block[2]) or f"\nkind: {KIND}\n" not in f"\n{text}":
        return {}
    devices = {}
    for item in block[2].split(f"\n{block[1]}"):
        if len(names := re.findall(rf"(?m)^ *name: +{_VALUE}", item)) != 1:
            return {}
        devices[names[0]] = re.findall(rf"(?m)^[ -]*path: +{_VALUE}", item)
    return devices


def _read_any(file: str, text: str) -> dict[str, list[str]]:
    import yaml

    with suppress_and_log(f"parse {file}", yaml.YAMLError, LookupError, TypeError, AttributeError):
        spec = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        return {
            str(device["name"]): [str(node["path"]) for node in device["containerEdits"].get("deviceNodes", ())]
            for device in (spec["devices"] if spec["kind"] == KIND else ())
        }
    return {}
