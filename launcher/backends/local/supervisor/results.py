"""Works out what an attempt's exit means: what ended it, why it failed, and what it used."""

from dataclasses import replace
from typing import Any

from msgspec import Struct, structs

from launcher.backends.local.lock import LOCK_HEARTBEAT_S
from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.gpu_usage import GpuUsage
from launcher.diagnosis import Evidence, diagnose, oom_needed_mib
from launcher.errors import LaunchError, suppress_and_log
from launcher.placement import Demand
from launcher.placement.capacity import describe_process
from launcher.placement.learning import after_out_of_memory, share_for
from launcher.runs.events import EndedBy, Event, Exited
from launcher.runs.lifecycle import step, was_told_to_stop
from launcher.runs.record import Record, RecoveryInfo, names_of
from launcher.runtime.interface import ContainerExit

_KILLED_BY_THE_ENGINE = (137, 143, 255)
_SHUTDOWN_TAKES_S = 2 * LOCK_HEARTBEAT_S
"""From a supervisor's last heartbeat to the engine's SIGTERM, when both go down with the host."""


class Absence(Struct, frozen=True):
    """The time without a supervisor in which a container exited."""

    since: float
    host_rebooted: bool


class AttemptReport(Struct, frozen=True):
    """The event that ends an attempt, with the fields and warnings that its run's record gets."""

    event: Event
    changes: dict[str, Any]
    warnings: list[str]


def what_ended(ended: ContainerExit, absence: Absence | None, grace: float) -> EndedBy:
    """Decide what ended a container, from the engine's events or else from the circumstances."""
    rebooted = absence is not None and absence.host_rebooted
    if ended.signalled is False and not rebooted:
        return EndedBy.PROGRAM
    if not ended.engine_restarted and not rebooted:
        return EndedBy.SIGNAL if ended.signalled else EndedBy.UNKNOWN
    if ended.signalled or absence is None or ended.code in _KILLED_BY_THE_ENGINE:
        return EndedBy.ENGINE
    ended_with_its_supervisor = ended.finished_at <= absence.since + _SHUTDOWN_TAKES_S + grace
    return EndedBy.PROGRAM_OR_ENGINE if ended_with_its_supervisor else EndedBy.UNKNOWN


def report(
    context: Context,
    run: Record,
    recovery: RecoveryInfo | None,
    event: Exited,
    oom_killed: bool,
    usage: GpuUsage,
    output: str,
) -> AttemptReport:
    """In a thread: add the diagnosis and a larger demand to an exit, and read what the run has written and used."""
    peak = 0 if usage.was_idle(event.started_at, event.finished_at) else usage.peak_mib
    changes: dict[str, Any] = {"peak_gpu_memory_mib": peak, "metrics": context.workspace.read_metrics(run)}
    if run.stopping and was_told_to_stop(run, event):
        return AttemptReport(event, changes, [])

    neighbours: list[str] = []
    # The cards have no names yet if the last supervisor ended before it had saved the start.
    if usage.uuids and (event.code or run.stop_reason or not (run.gpus or usage.gpus)):
        with suppress_and_log("read the job's GPUs and who else is on them", LaunchError):
            occupancy = context.allocator.snapshot()
            usage.last = usage.last if usage.gpus else occupancy.host
            for gpu in occupancy.host.cards(usage.uuids):
                neighbours += [*map(str, occupancy.holders(gpu)), *map(describe_process, occupancy.outsiders(gpu))]
    evidence = Evidence(
        output=output,
        exit_code=event.code,
        oom_killed=oom_killed,
        gpus=usage.gpus,
        neighbours=tuple(dict.fromkeys(neighbours)),
        share_mib=run.gpu_memory_mib,
        peak_mib=usage.peak_mib,
        ram_mib=run.job.ram_mib,
        ipc=run.job.ipc,
        data_dir=(recovery.settings if recovery else context.allocator.settings()).data_dir,
        image=run.image,
        host=usage.last,
    )
    larger = _larger_demand(run, run.retry_demand or recovery.demand, usage, output) if recovery else None
    is_success = step(run, event, event.finished_at)[0].state == "succeeded"
    changes["gpus"] = run.gpus or names_of(usage.gpus)
    changes["suggested_gpu_memory_mib"] = _smaller_share(run, peak, usage) if is_success else None
    warnings = ["the job held a GPU and never used it"] if is_success and peak == 0 else []
    return AttemptReport(structs.replace(event, diagnosis=diagnose(evidence), larger_demand=larger), changes, warnings)


def _larger_demand(run: Record, demand: Demand, usage: GpuUsage, output: str) -> Demand | None:
    if not demand.count or not usage.gpus:
        return None
    needed = max(oom_needed_mib(output) or 0, usage.peak_mib or 0)
    card = min(gpu.total_mib or 0 for gpu in usage.gpus)
    return after_out_of_memory(replace(demand, share_mib=run.gpu_memory_mib), usage.last, card, needed)


def _smaller_share(run: Record, peak_mib: int | None, usage: GpuUsage) -> int | None:
    """Return a share that would have done, if the run held far more."""
    if not peak_mib or run.job.gpus.memory_mib == "auto":
        return None
    held = run.gpu_memory_mib or min((gpu.total_mib or 0 for gpu in usage.gpus), default=0)
    enough = share_for(peak_mib)
    return enough if held > max(2 * enough, enough + 2048) else None
