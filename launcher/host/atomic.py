"""Writes a file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

DRAFT_PREFIX = ".pyg-launch-draft-"


@contextmanager
def atomic_write(file: Path, mode: int = 0o666, replace: bool = True) -> Iterator[BinaryIO]:
    """Yield a draft that becomes the file if the block succeeds. Without `replace`, raise if the file exists.

    The umask applies to `mode`.
    """
    draft = file.with_name(DRAFT_PREFIX + os.urandom(4).hex())
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:
            yield stream
        (os.replace if replace else os.link)(draft, file)
    finally:
        draft.unlink(missing_ok=True)
