"""Dotted numbers: drivers, CUDA versions, compute capabilities."""

import re

Version = tuple[int, ...]


def parse_version(text: str | None) -> Version | None:
    """Parse up to four dotted numbers, as in `CUDA_VERSION=12.3.2.001`; return None for anything else."""
    if text is None or not re.fullmatch(r"[0-9]{1,9}(?:\.[0-9]{1,9}){0,3}", text):
        return None
    return tuple(int(part) for part in text.split("."))


def dotted(version: Version) -> str:
    """Format a version as in `12.3`."""
    return ".".join(map(str, version))
