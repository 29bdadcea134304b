"""The figures in torch's out-of-memory message: up to 2.0, from 2.1 on, and under cudaMallocAsync."""

import math
import re

from msgspec import Struct

_OPENINGS = ("CUDA out of memory. Tried to allocate", "would exceed allowed memory. (out of memory)")
_LONGEST = 8192
_SIZE = r"(?<![0-9.])([0-9]{1,20}(?:\.[0-9]{1,6})?) ?(bytes|[KMGT]iB|EB)"
_MIB_PER = {"bytes": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10, "TiB": 2**20, "EB": 2**40}


class Oom(Struct, frozen=True):
    """The figures of one out-of-memory message."""

    asked_mib: float
    held_mib: float
    """Without torch's cache of freed blocks, which it could have done without. 0 if not stated."""
    free_mib: float | None
    total_mib: float | None

    @property
    def needed_mib(self) -> int:
        """What the process held plus what it asked for."""
        return math.ceil(self.held_mib + self.asked_mib)


def oom_needed_mib(output: str) -> int | None:
    """Return a lower bound of what the process needed when it last ran out of memory."""
    oom = last_oom(output)
    return oom.needed_mib if oom else None


def last_oom(output: str) -> Oom | None:
    """Parse the last out-of-memory message in the output."""
    start = max(output.rfind(opening) for opening in _OPENINGS)
    if start < 0:
        return None
    message = output[start : start + _LONGEST]

    def size(*wordings: str) -> float | None:
        for wording in wordings:
            if match := re.search(wording.replace("#", _SIZE), message):
                return float(match[1]) * _MIB_PER[match[2]]
        return None

    asked = size("Tried to allocate (?:more than )?#", "Requested *: #")
    if asked is None:
        return None
    total = size("# total capacity", "total capaci?ty of #", "Device limit *: #")
    held = size("# already allocated", "# is allocated by PyTorch", "Currently allocated *: #") or 0
    process = size("this process has # memory in use")
    # Where NVML does not know, as under WSL, torch prints 2**64 bytes.
    if process and total and process <= total:
        held = max(held, process - (size("# is reserved by PyTorch but unallocated") or 0))
    return Oom(asked, held, size("# free;", "# is free", r"according to CUDA\): #"), total)
