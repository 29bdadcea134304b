"""What a container has left word of: how its command ended, that it had no GPU, and which files it used."""

import re
from collections.abc import Iterable

from msgspec import Struct, field


class Ending(Struct, frozen=True):
    """How a job's command ended, as its container has recorded it."""

    code: int
    was_stopped: bool
    """It had been sent a signal that asks for its end."""
    at: float


class FileUse(Struct):
    """What a run's Python processes have done to the project's files, by their relative paths."""

    is_reported: bool = False
    """Whether any Python has reported at all."""
    overwritten: set[str] = field(default_factory=set)
    links: set[str] = field(default_factory=set)
    """The links to shared datasets that the guard has made, by their paths in the container."""
    appended: dict[str, int] = field(default_factory=dict)
    """Each with its size before the first append."""
    read: set[str] = field(default_factory=set)
    """Only those that had changed since the attempt began."""

    @property
    def written(self) -> set[str]:
        """Those that were overwritten or appended to."""
        return self.overwritten.union(self.appended)


def parse_ending(text: str, at: float) -> Ending | None:
    """Read the line that `entrypoint.sh` writes. A power cut or a full disk may have cut it short."""
    match = re.fullmatch(r"(\d{1,3}) (stopped)?\n", text)
    return Ending(int(match[1]), bool(match[2]), at) if match else None


def parse_file_use(texts: Iterable[str]) -> FileUse:
    """Read the reports of `file_use.py` and `datasets.py`."""
    use = FileUse()
    for text in texts:
        use.is_reported = True
        for kind, size, name in re.findall(r"(?m)^(appended|written|read|linked) (\d{1,18}) (.+)\n", text):
            if kind == "appended":
                use.appended[name] = min(int(size), use.appended.get(name, int(size)))
            else:
                {"written": use.overwritten, "read": use.read, "linked": use.links}[kind].add(name)
    return use
