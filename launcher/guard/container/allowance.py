"""Works out how much of a job's limit on one card goes to one of its processes. Sizes are in MiB."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

USUAL_CONTEXT_MIB = 512
"""Stands for a process's CUDA context until the supervisor has measured that."""


def allowance(
    card: Mapping[str, Any], limit_mib: float, own: Mapping[str, Any], others: Sequence[Mapping[str, Any]]
) -> float:
    """Return what this process's allocator may reserve, given a `CardLimit` and the processes' `CardReport`s.

    Each process keeps what it has needed, and the rest is divided equally. But none is refused what the others leave
    of the job's share, so one that does all the work is not held to a half because a helper has opened the card.
    """
    count = 1 + len(others)
    overhead = card["overhead_mib"] + USUAL_CONTEXT_MIB * max(count - card["measured_processes"], 0)
    budget = limit_mib - overhead

    def kept(process: Mapping[str, Any]) -> float:
        return float(max(process["tensors_mib"], min(process["peak_reserved_mib"], budget / count)))

    divided = kept(own) + (budget - kept(own) - sum(map(kept, others))) / count
    held_by_others = sum(min(kept(other), other["reserved_mib"]) for other in others)
    return float(max(divided, card["share_mib"] - overhead - held_by_others, 0))
