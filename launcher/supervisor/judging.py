"""Works out what an attempt's exit means: what ended it, why it failed, and what it used."""

from typing import Any

from msgspec import Struct

from launcher.backends.local.admission import admit_again, resources_of
from launcher.diagnosis import (
    Diagnosis,
    Evidence,
    Progress,
    describe_observed,
    diagnose,
    diagnose_timeout,
    find_failure,
    last_oom,
)
from launcher.errors import LaunchError, suppress_and_log
from launcher.guard import Ending
from launcher.placement import Demand
from launcher.placement.capacity import describe_holder, describe_process
from launcher.placement.estimates import after_out_of_memory, share_for
from launcher.placement.pool import with_exclusions
from launcher.runs.events import EndedBy, Exited
from launcher.runs.lifecycle import step, was_told_to_stop
from launcher.runs.record import Record, StopReason, names_of
from launcher.runtime.interface import ContainerExit
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.postings import Activity
from launcher.shares.limits import outgrown_warning
from launcher.shares.memory_failure import explain_oom, explain_stop, needed_mib
from launcher.shares.usage import GpuUsage
from launcher.supervisor.monitor import Monitor
from launcher.supervisor.workspace import Workspace
from launcher.values import replace

_NEVER_USED = "the job held a GPU and never used it"
_COMPUTING_CORES = 0.1
_ENDED_BY_A_SIGNAL = (137, 143)


class Verdict(Struct, frozen=True):
    """The event that ends an attempt, with the fields and warnings that its run's record gets."""

    event: Exited
    changes: dict[str, Any]
    warnings: list[str]


def what_ended(ended: ContainerExit, recorded: Ending | None) -> EndedBy:
    """Decide what ended a container. One that has recorded nothing was killed, or had no room on the disk."""
    if recorded and not recorded.was_stopped:
        return EndedBy.PROGRAM
    if ended.engine_restarted:
        return EndedBy.ENGINE
    return (
        EndedBy.SIGNAL if recorded or (ended.code in _ENDED_BY_A_SIGNAL and not ended.oom_killed) else EndedBy.PROGRAM
    )


def judge_exit(
    run: Record,
    root: Record,
    event: Exited,
    oom_killed: bool,
    output: str,
    monitor: Monitor,
    workspace: Workspace,
    allocator: Allocator,
) -> Verdict:
    """In a thread: add the diagnosis and a larger demand to an exit, and read what the run has used."""
    monitor.usage.finish(monitor.read_reports(), allocator.clock.time())
    usage, span = monitor.usage, (event.started_at, event.finished_at)
    changes = usage.figures()
    if usage.was_unused(*span):
        changes["peak_gpu_memory_mib"] = 0
    if was_told_to_stop(run, event) and run.stop_reason is not StopReason.OVER_SHARE:
        return Verdict(replace(event, diagnosis=_hang(run, event, monitor)), changes, [])

    holders, outsiders = list[str](), list[str]()
    # The cards have no names yet if the last supervisor ended before it had saved the start.
    if usage.uuids and (event.code or run.stop_reason or not (run.gpus or usage.gpus)):
        holders, outsiders = _others_on_its_cards(monitor, allocator)
    evidence = Evidence(
        output=output,
        exit_code=event.code,
        oom_killed=oom_killed,
        gpus=usage.gpus_before_exit,
        neighbours=tuple(dict.fromkeys([*holders, *outsiders])),
        share_mib=run.gpu_memory_mib,
        peak_mib=usage.peak_mib,
        ram_mib=run.job.ram_mib,
        ipc=run.job.ipc,
        data_dir=(root.recovery.settings if root.recovery else allocator.settings()).data_dir,
        image=run.image,
        host=usage.last,
        job=run.job,
        code_files=workspace.files.code_files(),
    )
    guard = workspace.guard_folder(run.id)
    event = replace(event, why_no_gpu=guard.why_no_gpu())
    is_success = step(run, event, event.finished_at)[0].state == "succeeded"
    changes["gpus"] = run.gpus or names_of(usage.gpus)
    changes["suggested_gpu_memory_mib"] = _smaller_share(run, usage) if is_success else None
    event = replace(event, diagnosis=diagnose(evidence))
    if event.code:
        observed = describe_observed(evidence, guard.packages(), run.output_dir)
        event = replace(event, failure=find_failure(output, event.code), observed=observed)
    event = _with_memory_failure(run, root, event, output, outsiders, monitor, allocator)
    warnings = _unused_gpu_warnings(monitor, *span) if is_success else []
    if usage.share_mib and (usage.needed_mib or usage.peak_mib or 0) > usage.share_mib:  # A spike, or a short job.
        warnings.append(outgrown_warning(usage.share_mib, allocator.settings()))
    return Verdict(event, changes, warnings)


def _hang(run: Record, event: Exited, monitor: Monitor) -> Diagnosis | None:
    """Diagnose an attempt that was stopped at its time limit, if it seems to have hung."""
    if run.stop_reason is not StopReason.TIME_LIMIT or run.job.session:
        return None
    usage, until = monitor.usage, run.stop_requested_at
    progress = Progress(
        ran_s=until - event.started_at,
        silent_s=until - monitor.idle.silent_since,
        working_s=usage.compute.working_s,
        opened_cards=not usage.was_never_seen,
        cores=monitor.idle.mean_cores,
    )
    return diagnose_timeout(Evidence(gpus=usage.gpus, job=run.job), progress)


def _others_on_its_cards(monitor: Monitor, allocator: Allocator) -> tuple[list[str], list[str]]:
    """Describe the jobs, and the processes of no job, that are on an attempt's cards now."""
    usage, holders, outsiders = monitor.usage, list[str](), list[str]()
    with suppress_and_log("read the job's GPUs and who else is on them", LaunchError):
        occupancy = allocator.snapshot()
        usage.last = usage.last if usage.gpus else occupancy.host
        if usage.share_mib:
            monitor.shares.sample(occupancy, allocator.clock.time())
        if usage.share_mib and not monitor.shares.limits and not usage.is_resumed:  # It ended before the first sample.
            monitor.shares.set_limits(occupancy, {})
        for gpu in occupancy.host.cards(usage.uuids):
            holders += [describe_holder(each, gpu) for each in occupancy.holders(gpu)]
            outsiders += map(describe_process, occupancy.outsiders(gpu))
    return holders, outsiders


def _with_memory_failure(
    run: Record, root: Record, event: Exited, output: str, outsiders: list[str], monitor: Monitor, allocator: Allocator
) -> Exited:
    """If the attempt lacked GPU memory, add whose fault that was and what the next one should ask for."""
    usage, settings, oom = monitor.usage, allocator.settings(), last_oom(output)
    is_strict = settings.stop_overgrown
    if was_told_to_stop(run, event):
        failure = explain_stop(usage, monitor.shares, is_strict)
    elif event.diagnosis and event.diagnosis.cause == "cuda_oom":
        failure = explain_oom(event.diagnosis, oom, usage, monitor.shares, outsiders, is_strict)
    else:
        return event
    if failure.culprit:  # Our promise has ended with our container, so its supervisor may see no conflict any more.
        complaint = Activity(usage.container, crowded_out_by=failure.culprit.reservation.container)
        allocator.queue_dir.activity.post(f"{run.id}-crowded-out", complaint)
    larger = None
    if root.recovery and usage.gpus and failure.would_more_help:
        with suppress_and_log("work out a larger demand", LaunchError):
            demand = replace(run.retry_demand or _demand_of(run, root, allocator), share_mib=run.gpu_memory_mib)
            host, card_mib = with_exclusions(usage.last, settings), min(gpu.total_mib or 0 for gpu in usage.gpus)
            larger = after_out_of_memory(demand, host, card_mib, needed_mib(usage, oom))
    return replace(event, diagnosis=failure.diagnosis, larger_demand=larger, was_crowded_out=failure.was_crowded_out)


def _demand_of(run: Record, root: Record, allocator: Allocator) -> Demand:
    assert root.recovery
    if resources_of(run.job) == resources_of(root.job):
        return root.recovery.demand
    return admit_again(replace(root, job=run.job), allocator).demand


def _unused_gpu_warnings(monitor: Monitor, started_at: float, finished_at: float) -> list[str]:
    if monitor.usage.was_unused(started_at, finished_at):
        return [_NEVER_USED]
    if monitor.usage.had_only_a_context(started_at, finished_at) and (monitor.idle.mean_cores or 0) >= _COMPUTING_CORES:
        return [f"{_NEVER_USED}: it opened a CUDA context, and computed on the CPU. Is `.to(device)` missing?"]
    return []


def _smaller_share(run: Record, usage: GpuUsage) -> int | None:
    """Return a share that would have done, if the run held far more."""
    if not usage.peak_mib or run.job.gpus.memory_mib == "auto":
        return None
    held = run.gpu_memory_mib or min((gpu.total_mib or 0 for gpu in usage.gpus), default=0)
    enough = share_for(usage.needed_mib or usage.peak_mib)
    return enough if held > max(2 * enough, enough + 2048) else None
