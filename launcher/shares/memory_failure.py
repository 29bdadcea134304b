"""Explains a failure for lack of GPU memory by the job's share: it reached its limit, or another job took its room."""

import math

from msgspec import Struct

from launcher.diagnosis import Diagnosis, Oom
from launcher.guard import CardReport
from launcher.placement.estimates import share_for
from launcher.shares.conflicts import TOLERANCE_MIB
from launcher.shares.limits import Neighbour, ShareWatch
from launcher.shares.usage import GpuUsage
from launcher.units import format_size
from launcher.values import replace

_ROUNDING_MIB = 6
"""torch gives what it asked for to a hundredth of a GiB."""


class MemoryFailure(Struct, frozen=True):
    """Why an attempt lacked GPU memory."""

    diagnosis: Diagnosis
    would_more_help: bool = True
    was_crowded_out: bool = False
    culprit: Neighbour | None = None
    """The job that must be stopped for it."""


def needed_mib(usage: GpuUsage, oom: Oom | None) -> int:
    """Return the least that the attempt is known to have needed."""
    overhead = max((card.overhead_at_last_report for card in usage.tensors.values()), default=0)
    oom = oom and _completed(oom, usage)
    at_failure = max(oom.needed_mib, oom.tensors_mib + oom.asked_mib + overhead) if oom else 0
    return math.ceil(max(at_failure, usage.needed_mib or usage.peak_mib or 0))


def explain_stop(usage: GpuUsage, shares: ShareWatch, is_strict: bool) -> MemoryFailure:
    """Explain why the launcher stopped an attempt that had outgrown its share."""
    held_mib, needed = shares.held_when_stopped_mib or usage.peak_mib or 0, needed_mib(usage, None)
    advice = _advice(needed if needed > (usage.share_mib or 0) else held_mib)  # It could not give its cache back.
    held = f"It held {format_size(held_mib)} with a share of {format_size(usage.share_mib or 0)}"
    others = _names(shares.recent_neighbours()) or "another job"
    why = "this site stops jobs that outgrow their share" if is_strict else f"so took what was promised to {others}"
    return MemoryFailure(Diagnosis("over_share", f"{held}, and {why}.\n{advice}"))


def explain_oom(
    found: Diagnosis, oom: Oom | None, usage: GpuUsage, shares: ShareWatch, outsiders: list[str], is_strict: bool
) -> MemoryFailure:
    """Improve on the diagnosis `cuda_oom`, which knows only the job's output and the cards."""
    neighbours = shares.recent_neighbours()
    oom = oom and _completed(oom, usage)
    if oom and oom.total_mib and oom.needed_mib > oom.total_mib:
        return MemoryFailure(found)
    if oom and (refused := _refused_by_cap(oom, usage)):
        if refused.is_capped:
            return _at_limit(oom, usage, shares, is_strict)
        hint = (
            f"torch was allowed {format_size(refused.cap_mib or 0)} by the job's own `set_per_process_memory_fraction` "
            f"or PYTORCH_CUDA_ALLOC_CONF, and another {format_size(oom.asked_mib)} did not fit into that.\n"
            "Raise that limit, or use smaller batches."
        )
        return MemoryFailure(Diagnosis(found.cause, hint), would_more_help=False)

    growers = [each for each in neighbours if each.growth_mib > TOLERANCE_MIB]
    culprits = growers or [each for each in neighbours if each.excess_mib and not outsiders]
    if not usage.share_mib or not _was_within_share(usage, oom) or not (oom or culprits):
        return MemoryFailure(found)
    within = f"The job ran out of GPU memory within its share of {format_size(usage.share_mib)}, so it is not at fault."
    if culprits:
        hint = f"{within}\nThe memory was taken by {_names(culprits)}."
        return MemoryFailure(
            Diagnosis(found.cause, hint), was_crowded_out=True, culprit=growers[0] if growers else None
        )
    if neighbours and not outsiders:
        hint = f"{within}\nAnother job must have outgrown its own for a moment. Also on the card: {_names(neighbours)}."
        return MemoryFailure(Diagnosis(found.cause, hint), was_crowded_out=True)
    if outsiders:
        hint = f"{within}\nProcesses that were not started through launch hold the card: {', '.join(outsiders)}."
        return MemoryFailure(Diagnosis(found.cause, hint))
    return MemoryFailure(found)


def _completed(oom: Oom, usage: GpuUsage) -> Oom:
    """Add the guard's figures to a message that says only what was asked for, as that of torch 2.3 does."""
    reports = [each for card in usage.tensors.values() for each in card.at_oom]
    if oom.total_mib or not reports:
        return oom
    fullest = max(reports, key=lambda each: each.reserved_mib)
    return replace(
        oom,
        held_mib=fullest.tensors_mib,
        tensors_mib=fullest.tensors_mib,
        reserved_mib=fullest.reserved_mib,
        total_mib=max((gpu.total_mib or 0 for gpu in usage.gpus), default=None),
    )


def _refused_by_cap(oom: Oom, usage: GpuUsage) -> CardReport | None:
    """Return the figures of a process whose cap had no room for what was asked. torch checks that before the card."""
    for card in usage.tensors.values():
        for each in card.at_oom:
            if each.cap_mib is not None and each.reserved_mib + oom.asked_mib > each.cap_mib - _ROUNDING_MIB:
                return each
    return None


def _at_limit(oom: Oom, usage: GpuUsage, shares: ShareWatch, is_strict: bool) -> MemoryFailure:
    share_mib = usage.share_mib or 0
    limit_mib = min((card.limit_mib for card in shares.limits if card.limit_mib), default=share_mib)
    needed = max(needed_mib(usage, oom), limit_mib)
    if is_strict:
        why = "this site holds jobs to their share"
    elif not any(card.limit_mib for card in shares.limits):
        why = "a limit falls to the share while no supervisor renews it"
    else:
        others = _names(shares.recent_neighbours()) or "a waiting job"
        why = f"its share is {format_size(share_mib)}, and the rest of the card is kept for {others}"
    hint = f"torch asked for another {format_size(oom.asked_mib)}, which did not fit into the job's limit"
    return MemoryFailure(Diagnosis("over_share", f"{hint} of {format_size(limit_mib)}: {why}.\n{_advice(needed)}"))


def _was_within_share(usage: GpuUsage, oom: Oom | None) -> bool:
    """Tell whether all of the job's processes would have fitted into its share with what was refused."""
    sampled = usage.last_held_mib
    if oom is None:
        return sampled <= (usage.share_mib or 0)
    overhead = max(card.overhead_at_last_report for card in usage.tensors.values())
    held = oom.process_mib or (oom.reserved_mib + overhead if overhead else max(oom.reserved_mib, sampled))
    has_several = any(
        sum(each.container == usage.container for each in gpu.processes) > 1 for gpu in usage.gpus_before_exit
    )
    return max(held, sampled * has_several) + oom.asked_mib <= (usage.share_mib or 0)


def _advice(needed: int) -> str:
    return f"Ask for `gpus: {{memory: {share_for(needed)}MiB}}` or more, or for `memory: auto`."


def _names(neighbours: list[Neighbour]) -> str:
    return ", ".join(each.description for each in neighbours)
