"""What the end of an attempt means for its run: the record, the diagnosis, and whether to try again."""

from contextlib import suppress
from dataclasses import dataclass, replace

from launcher.diagnosis import RETRYABLE, Evidence, diagnose, oom_needed_mib
from launcher.engine.container import Ending
from launcher.errors import Exit, LaunchError
from launcher.placement import Demand
from launcher.placement.capacity import describe_process
from launcher.placement.learning import after_out_of_memory, share_for
from launcher.runs import outcome
from launcher.runs.record import Finding, Record
from launcher.scheduling.allocator import Allocator
from launcher.supervisor.attempt import Attempt
from launcher.units import format_size

_UNKNOWN_END = "its container was removed, or the engine lost track of it"


@dataclass(frozen=True)
class Conclusion:
    record: Record
    """As it stands if there is no further attempt."""
    warnings: tuple[str, ...] = ()
    again: Demand | None = None


def conclude(record: Record, attempt: Attempt, desk: Allocator) -> Conclusion:
    ending = attempt.ending
    if attempt.error:
        failed = outcome.refused(record, attempt.error)
        known = attempt.error.kind != "engine"
        return Conclusion(replace(failed, diagnosis=Finding(attempt.error.kind, attempt.error.hint) if known else None))
    if ending is None or ending.started_at is None:
        if record.stopping:
            return Conclusion(outcome.stopped(record, record.stopping))
        return Conclusion(outcome.lost(record, "its container never started" if ending else _UNKNOWN_END))

    peak = 0 if attempt.usage.was_idle(ending.started_at, ending.finished_at) else attempt.usage.peak_mib
    record = replace(
        record,
        started_at=ending.started_at,
        finished_at=ending.finished_at,
        peak_gpu_memory_mib=peak,
        stopping=None if ending.finished_at < attempt.cancel_asked_at else record.stopping,
    )
    warnings = _warnings(attempt, ending, peak)
    # Without its supervisor, a job runs on until another launcher finds it past its deadline.
    overdue = record.job.timeout and ending.finished_at - ending.started_at >= record.job.timeout and ending.code
    if record.stopping or overdue:
        return Conclusion(outcome.stopped(record, record.stopping or Exit.TIME_LIMIT), warnings)

    code = ending.code or int(attempt.overgrown)
    record, doubts = outcome.diagnosed(record, code, _finding(record, attempt, ending, desk))
    warnings += tuple(doubts)
    if record.exit_code:
        return Conclusion(record, warnings, _next_demand(record, attempt))
    return Conclusion(replace(record, suggested_gpu_memory_mib=_smaller_share(record, attempt)), warnings)


def _smaller_share(record: Record, attempt: Attempt) -> int | None:
    if not record.peak_gpu_memory_mib or record.job.gpus.memory_mib == "auto":
        return None
    held = attempt.placement.share_mib or min((gpu.total_mib or 0 for gpu in attempt.usage.gpus), default=0)
    enough = share_for(record.peak_gpu_memory_mib)
    return enough if held > max(2 * enough, enough + 2048) else None


def _warnings(attempt: Attempt, ending: Ending, peak_mib: int | None) -> tuple[str, ...]:
    found = [
        peak_mib == 0 and ending.code == 0 and "the job held a GPU and never used it",
        attempt.log.loss,
        ending.engine_was_away and ending.code == 0 and "the engine went down as the job ended; check its results",
    ]
    return tuple(warning for warning in found if warning)


def _finding(record: Record, attempt: Attempt, ending: Ending, desk: Allocator) -> Finding | None:
    usage = attempt.usage
    if attempt.overgrown:
        needed = format_size(share_for(usage.peak_mib or 0))
        return Finding("over_share", f"This site stops jobs that outgrow their share. Ask for {needed} or more.")
    if ending.engine_was_away and ending.code:
        return Finding(
            "engine_restart", "Docker was stopped under the job. `launch rerun --resume` goes on from there."
        )
    evidence = Evidence(
        output=str(attempt.excerpt),
        exit_code=ending.code,
        oom_killed=ending.oom_killed,
        gpus=usage.gpus,
        neighbours=_neighbours(attempt, desk) if ending.code and usage.gpus else (),
        share_mib=attempt.placement.share_mib,
        peak_mib=usage.peak_mib,
        ram_mib=record.job.ram_mib,
        ipc=record.job.ipc,
        data_dir=desk.settings.data_dir,
        image=record.image,
        host=usage.last,
    )
    found = diagnose(evidence)
    return Finding(found.cause, found.hint) if found else None


def _neighbours(attempt: Attempt, desk: Allocator) -> tuple[str, ...]:
    names: list[str] = []
    with suppress(LaunchError):
        occupancy = desk.snapshot()
        for gpu in occupancy.host.gpus:
            if gpu.uuid in attempt.placement.gpus:
                names += [*map(str, occupancy.holders(gpu)), *map(describe_process, occupancy.outsiders(gpu))]
    return tuple(dict.fromkeys(names))


def _next_demand(record: Record, attempt: Attempt) -> Demand | None:
    cause = record.diagnosis.cause if record.diagnosis else None
    retries_left = record.attempts <= record.job.retries
    if cause not in ("cuda_oom", "over_share"):
        return attempt.demand if cause in RETRYABLE and retries_left else None
    if not attempt.demand.count or not (retries_left or record.job.gpus.memory_mib == "auto"):
        return None
    usage = attempt.usage
    needed = max(oom_needed_mib(str(attempt.excerpt)) or 0, usage.peak_mib or 0)
    card = min((gpu.total_mib or 0 for gpu in usage.gpus), default=0)
    return after_out_of_memory(attempt.demand, usage.last, card, needed)
