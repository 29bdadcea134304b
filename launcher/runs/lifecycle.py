"""The life cycle of a run, as a pure function. Both back ends use it, and nothing else changes a phase.

docs/architecture.md has the diagram.
"""

import math
import re
from collections.abc import Callable
from typing import Any

from launcher.diagnosis import RETRYABLE, Diagnosis, Failure
from launcher.errors import Exit, LaunchError
from launcher.plan.cache import PrepareError
from launcher.runs import events as ev
from launcher.runs.events import EndedBy
from launcher.runs.record import (
    ATTEMPT_PHASES,
    STOP_EXIT_CODES,
    WAITING_PHASES,
    AttemptResult,
    HoldReason,
    Phase,
    Record,
    RecordedError,
    State,
    StopReason,
    group_by_failure,
)
from launcher.units import format_duration
from launcher.values import replace

MAX_FALSE_STARTS = 5
MAX_FREE_RETRIES = 5

Transition = tuple[Record, list[ev.Message]]

_NEED_MORE_MEMORY = ("cuda_oom", "over_share")
_NOT_MEASURED_YET: dict[str, Any] = dict.fromkeys(
    ("peak_gpu_memory_mib", "peak_tensor_memory_mib", "needed_gpu_memory_mib", "gpu_busy_percent", "samples")
)
_CAUSES = {
    EndedBy.ENGINE: ("engine_restart", "Docker or the host went down under the job."),
    EndedBy.SIGNAL: ("stopped_outside", "Somebody stopped its container, as with `docker stop`."),
}
_CAUSES_OF_NO_GPU = ("driver", "gpu_access_lost", "gpu_fault")
_NO_GPU_HINT = (
    "`launch doctor` shows whether a GPU arrives in a container. The image needs a CUDA build of torch, and the script "
    "must leave CUDA_VISIBLE_DEVICES alone. To run on the CPU, set `gpus: 0`."
)
_PRUNED = Diagnosis("pruned", "Its trial was behind the median of the complete ones, so the search stopped it.")
_DRIVER_FAILURE = "the image's entrypoint reported a driver failure, so the job may have run on the CPU"


def step(run: Record, event: ev.Event, now: float) -> Transition:
    """Apply an event to a run or a sweep. Return its new record, and the messages for its log.

    An event that does not apply in the run's phase changes nothing, so events may come late or twice.
    """
    phases, transition = (_SWEEP_TRANSITIONS if run.is_sweep else _RUN_TRANSITIONS).get(type(event), ((), None))
    return transition(run, event, now) if transition and run.phase in phases else (run, [])


def grace_for(run: Record) -> float:
    """Return the time that a run gets to stop. A suspended one could not save anything: its CUDA calls would block."""
    return 0 if run.is_stop_forced or (run.suspension and run.suspension.is_complete) else run.job.stop_grace


def was_told_to_stop(run: Record, event: ev.Exited) -> bool:
    """Tell whether the launcher had asked for a container's end before that came."""
    return run.stop_reason is not None and event.finished_at >= run.stop_requested_at


def _prepared(run: Record, event: ev.Prepared, now: float) -> Transition:
    if run.phase is Phase.HELD:
        return replace(run, queued_at=run.queued_at or now), []
    return _enter(run, Phase.QUEUED, queued_at=now), []


def _held(run: Record, event: ev.Held, now: float) -> Transition:
    return _enter(run, Phase.HELD, hold_reason=event.reason, waiting_for=event.waiting_for), []


def _released(run: Record, event: ev.Released, now: float) -> Transition:
    if run.queued_at is None:
        return _enter(run, Phase.PREPARING), []
    return _enter(run, Phase.QUEUED), []


def _allocated(run: Record, event: ev.Allocated, now: float) -> Transition:
    run = _begin_attempt(run, run.attempts + 1, event.container, event.share_mib, now)
    return replace(run, gpus=event.gpus, boot_id=event.boot_id), []


def _adopted(run: Record, event: ev.Adopted, now: float) -> Transition:
    if run.phase in ATTEMPT_PHASES and run.container in (None, event.container) and run.attempts >= event.attempt:
        run = replace(run, container=event.container)
    else:
        stop_reason = run.stop_reason if run.stopping else None
        run = _begin_attempt(run, max(event.attempt, 1), event.container, event.share_mib, event.created_at)
        run = _enter(run, Phase.STOPPING if stop_reason else Phase.STARTING, stop_reason=stop_reason, gpus=())
    return run, []


def _started(run: Record, event: ev.Started, now: float) -> Transition:
    return _enter(run, Phase.RUNNING, started_at=event.at), []


def _suspended(run: Record, event: ev.Suspended, now: float) -> Transition:
    if run.suspension is None:
        return run, []
    run = replace(run, suspension=replace(run.suspension, is_complete=True))
    if run.phase is Phase.STOPPING:
        return run, []
    return _enter(run, Phase.SUSPENDED, waiting_for=run.waiting_for), []


def _resumed(run: Record, event: ev.Resumed, now: float) -> Transition:
    lasted = max(now - run.suspension.since, 0) if run.suspension else 0
    run = replace(run, suspension=None, suspended_seconds=run.suspended_seconds + lasted)
    return _enter(run, Phase.RUNNING) if run.phase is Phase.SUSPENDED else run, []


def _not_started(run: Record, event: ev.NotStarted, now: float) -> Transition:
    error = event.error
    if not run.stopping and (event.is_final or run.false_starts + 1 >= MAX_FALSE_STARTS):
        return _fail(_end_attempt(run, None, Diagnosis(error.kind, error.hint), now), error, now), []
    run = replace(run, attempts=run.attempts - 1, started_at=None, container=None)
    if run.stopping:
        return _stop(run, now), []
    run = _enter(run, Phase.QUEUED, false_starts=run.false_starts + 1, stop_reason=None)
    return run, [ev.Message(f"the container did not start, so the run is queued again: {error.message}")]


def _exited(run: Record, event: ev.Exited, now: float) -> Transition:
    may_retry = event.can_retry and not run.stopping
    run = _with_stop_reason(run, _why_stopped(run, event))
    run = replace(run, started_at=event.started_at, finished_at=event.finished_at)
    if run.stopping:
        hang = event.diagnosis if event.diagnosis and event.diagnosis.cause == "stalled" else None
        diagnosis = _stall(run) if run.stop_reason is StopReason.STALLED else hang
        return _stop(_end_attempt(run, event.code, diagnosis, now), now), []

    diagnosis = _cause(run, event)
    run = replace(
        _end_attempt(run, event.code, diagnosis, now, _failure(run, event, diagnosis)), observed=event.observed
    )
    ended, warnings = _judge(run, event, now)
    if may_retry and ended.state != "succeeded" and diagnosis and (retry := _retry(run, diagnosis, event)):
        run, how = retry
        outcome = "gave way to another job" if diagnosis.cause == "preempted" else f"failed ({diagnosis.cause})"
        said = ev.Message(f"attempt {run.attempts} {outcome}; trying again{how}")
        run = replace(run, started_at=None, finished_at=None, diagnosis=None, metrics={}, stop_reason=None)
        run = replace(run, measurements=(), best_step=None, failure=None, observed=None)
        return _enter(run, Phase.QUEUED), [said]
    return ended, warnings


def _why_stopped(run: Record, event: ev.Exited) -> StopReason | None:
    """Return the launcher's reason for this exit, if it had one."""
    if was_told_to_stop(run, event):
        return run.stop_reason
    # Without its supervisor, a job runs on until another launcher finds it past its deadline and kills it.
    is_overdue = event.finished_at >= (replace(run, started_at=event.started_at).ends_by or math.inf)
    if event.ended_by is EndedBy.WAITER:
        return StopReason.TIME_LIMIT if is_overdue else StopReason.PREEMPTED
    return StopReason.TIME_LIMIT if is_overdue and event.ended_by is EndedBy.SIGNAL else None


def _cause(run: Record, event: ev.Exited) -> Diagnosis | None:
    if run.stop_reason is StopReason.OVER_SHARE:
        is_explained = event.diagnosis and event.diagnosis.cause == "over_share"
        return (
            event.diagnosis if is_explained else Diagnosis("over_share", "It outgrew its share. Raise `gpus.memory`.")
        )
    if run.stop_reason is StopReason.PREEMPTED:
        return Diagnosis("preempted", "It is preemptible, and another job needed its room.")
    if run.stop_reason is StopReason.CHECKPOINT_FAILED:
        hint = f"The driver could not suspend or restore it. `launch rerun {run.id} --resume` runs it again."
        return Diagnosis("checkpoint_failed", hint)
    if event.why_no_gpu and not (event.diagnosis and event.diagnosis.cause in _CAUSES_OF_NO_GPU):
        return Diagnosis("driver", _NO_GPU_HINT)
    if event.ended_by not in _CAUSES:
        return event.diagnosis
    cause, what = _CAUSES[event.ended_by]
    return Diagnosis(cause, f"{what} `launch rerun {run.id} --resume` runs it again in the same output folder.")


def _failure(run: Record, event: ev.Exited, diagnosis: Diagnosis | None) -> Failure | None:
    """The output of a job that was stopped does not say why it was."""
    if diagnosis and (run.stop_reason or event.ended_by is not EndedBy.PROGRAM):
        return Failure(re.split(r"(?<=\.)\s", diagnosis.hint)[0])
    return event.failure or (Failure(f"exit {event.code}") if event.code else None)


def _stall(run: Record) -> Diagnosis:
    hint = (
        f"It had no output, no CPU time and no GPU work for {format_duration(run.job.idle_timeout or 0)}, its "
        f"`idle_timeout`. `launch logs {run.id}` shows how far it came."
    )
    if len(run.gpus) > 1:
        hint += "\nWhere NCCL hangs between consumer cards, try NCCL_P2P_DISABLE=1, as `env: {NCCL_P2P_DISABLE: 1}`."
    return Diagnosis("stalled", hint)


def _judge(run: Record, event: ev.Exited, now: float) -> Transition:
    """Finish a run by its last exit. Exit code 0 is a success only if the program has ended by itself."""
    driver_failure = run.diagnosis if run.diagnosis and run.diagnosis.cause == "driver" else None
    if event.why_no_gpu and run.diagnosis:
        message = f"the job was given a GPU, and {event.why_no_gpu}"
        return _fail(run, LaunchError(Exit.UNFIT, "driver", message, run.diagnosis.hint), now), []
    if driver_failure and run.require_gpu:
        return _fail(run, LaunchError(Exit.UNFIT, "driver", _DRIVER_FAILURE, driver_failure.hint), now), []
    if event.code or run.stop_reason:
        return _finish(run, "failed", event.code or 1, now, exit_source="job"), []
    if event.ended_by is EndedBy.PROGRAM:
        warnings = [ev.Message(_DRIVER_FAILURE, is_warning=True)] if driver_failure else []
        return _finish(run, "succeeded", 0, now, exit_source="job"), warnings
    return _finish(run, "failed", Exit.TERMINATED, now), []


def _retry(run: Record, diagnosis: Diagnosis, event: ev.Exited) -> tuple[Record, str] | None:
    """If the run deserves another attempt, return its record for that, and the end of the message that says so."""
    if event.was_crowded_out and diagnosis.cause == "cuda_oom" and run.free_retries < MAX_FREE_RETRIES:
        return replace(run, free_retries=run.free_retries + 1), f", which uses up no retry\n{diagnosis.hint}"
    if event.is_in_search and diagnosis.cause == "engine_restart" and run.free_retries < MAX_FREE_RETRIES:
        return replace(run, free_retries=run.free_retries + 1), ", which uses up no retry"
    if run.job.preemptible and diagnosis.cause in ("preempted", "checkpoint_failed"):
        return replace(run, preemptions=run.preemptions + 1), ", which uses up no retry"
    retries_left = run.attempts - run.free_retries - run.preemptions <= run.job.retries
    if diagnosis.cause not in _NEED_MORE_MEMORY:
        return (run, "") if diagnosis.cause in RETRYABLE and retries_left else None
    if event.larger_demand and (retries_left or run.job.gpus.memory_mib == "auto"):
        return replace(run, retry_demand=event.larger_demand), f" with {event.larger_demand}"
    return None


def _lost(run: Record, event: ev.Lost, now: float) -> Transition:
    error = LaunchError(Exit.NO_RESULT, "lost", event.why, f"`launch rerun {run.id}` runs it again.")
    return _failed(run, ev.Failed(error), now)


def _failed(run: Record, event: ev.Failed, now: float) -> Transition:
    if run.phase in ATTEMPT_PHASES:
        run = _end_attempt(run, None, None, now)
    if run.stopping:
        return _stop(run, now), []
    if isinstance(event.error, PrepareError):
        return _fail(replace(run, diagnosis=event.error.diagnosis), event.error, now, event.error.failure), []
    return _fail(replace(run, diagnosis=None), event.error, now), []


def _stop_requested(run: Record, event: ev.StopRequested, now: float) -> Transition:
    run = _note_stop(run, event)
    if run.phase in WAITING_PHASES:
        return (_stop(run, now), []) if run.stopping else (_with_stop_reason(run, None), [])
    return _enter(run, Phase.STOPPING, is_stop_forced=run.is_stop_forced or event.force), []


def _sweep_stop_requested(sweep: Record, event: ev.StopRequested, now: float) -> Transition:
    """Note that all of a sweep is cancelled. The back end sends the event to each of its runs too."""
    return _note_stop(sweep, event), []


def _runs_changed(sweep: Record, event: ev.RunsChanged, now: float) -> Transition:
    runs = event.runs
    if all(run.phase is Phase.FINISHED for run in runs):
        return _finish_sweep(sweep, event, now), []
    phases = {run.phase for run in runs}
    held = next((run for run in runs if run.phase is Phase.HELD), None)
    if held and held.hold_reason is HoldReason.USER and phases & {Phase.PREPARING, Phase.QUEUED}:
        held = None
    if under_way := phases & set(ATTEMPT_PHASES):
        phase = (
            Phase.STOPPING if sweep.stopping else Phase.SUSPENDED if under_way == {Phase.SUSPENDED} else Phase.RUNNING
        )
    elif held:
        phase = Phase.HELD
    elif any(run.attempts for run in runs):
        phase = Phase.RUNNING
    else:
        phase = Phase.PREPARING if Phase.PREPARING in phases else Phase.QUEUED
    # The back end sets what a queued sweep waits for. That is out of date once the sweep's phase or its hold changes.
    is_current = phase is sweep.phase and not sweep.hold_reason
    return _enter(
        sweep,
        phase,
        hold_reason=held and held.hold_reason,
        waiting_for=held.waiting_for if held else sweep.waiting_for if is_current else None,
        started_at=sweep.started_at or next((run.started_at for run in runs if run.started_at), None),
    ), []


def _finish_sweep(sweep: Record, event: ev.RunsChanged, now: float) -> Record:
    """Finish a sweep with 0 or 1, unless all of it was cancelled or one error kept every run from starting."""
    runs, first = event.runs, event.runs[0]
    busy = [run.gpu_busy_percent for run in runs if run.gpu_busy_percent is not None]
    suggestions = [run.suggested_gpu_memory_mib or 0 for run in runs]
    sweep = replace(
        sweep,
        started_at=min((run.started_at for run in runs if run.started_at), default=None),
        attempts=sum(run.attempts for run in runs),
        peak_gpu_memory_mib=max((run.peak_gpu_memory_mib or 0 for run in runs), default=0) or None,
        peak_tensor_memory_mib=max((run.peak_tensor_memory_mib or 0 for run in runs), default=0) or None,
        gpu_busy_percent=round(sum(busy) / len(busy)) if busy else None,
        suggested_gpu_memory_mib=max(suggestions) if all(suggestions) else None,
    )
    if sweep.stopping and any(run.stopping for run in runs):
        return _stop(sweep, now)
    sweep = _with_stop_reason(sweep, None)  # A request to cancel came after all its runs had ended.
    sweep = replace(sweep, failure=next((each[0].failure for each in group_by_failure(runs)), None))
    if first.error and sweep.started_at is None and all(run.exit_code == first.exit_code for run in runs):
        return _finish(sweep, first.state, first.exit_code or 1, now, error=first.error, diagnosis=first.diagnosis)
    if not all(run.has_ended_well for run in runs):
        return _finish(sweep, "failed", 1, now)
    if (objective := sweep.job.objective) and sweep.job.is_search and sweep.backend == "docker" and not sweep.best:
        message = f"the search has no best setting, since no trial has a number for {objective.metric}"
        error = LaunchError(1, "no_best", message, f"Compare `metrics` with `launch logs {first.id}`.")
        return _fail(sweep, error, now)
    return _finish(sweep, "succeeded", 0, now)


def _enter(run: Record, phase: Phase, **changes: Any) -> Record:
    """Change the phase, and with it the state unless that is given."""
    defaults: dict[str, Any] = {"waiting_for": None, "hold_reason": None}
    defaults["state"] = "queued" if phase in WAITING_PHASES else "running"
    return replace(run, phase=phase, **defaults | changes)


def _begin_attempt(run: Record, number: int, container: str | None, share_mib: int | None, at: float) -> Record:
    run = replace(run, attempts=number, container=container, gpu_memory_mib=share_mib, **_NOT_MEASURED_YET)
    return _enter(run, Phase.STARTING, started_at=at, suspended_seconds=0.0, is_stop_forced=False)


def _end_attempt(
    run: Record, code: int | None, diagnosis: Diagnosis | None, now: float, failure: Failure | None = None
) -> Record:
    ended = AttemptResult(
        run.attempts, run.started_at, run.finished_at or now, code, run.gpus, diagnosis, run.container, failure
    )
    run = replace(run, attempt_results=(*run.attempt_results, ended), false_starts=0, suspension=None)
    return replace(run, diagnosis=diagnosis, failure=failure)


def _note_stop(run: Record, event: ev.StopRequested) -> Record:
    """Keep the first reason that ends the run."""
    if run.stopping or run.stop_reason is event.reason:
        return run
    at = min(run.stop_requested_at, event.at) if run.stop_reason else event.at
    return replace(_with_stop_reason(run, event.reason), stop_requested_at=at)


def _with_stop_reason(run: Record, reason: StopReason | None) -> Record:
    return replace(run, stop_reason=reason, stopping=STOP_EXIT_CODES.get(reason) if reason else None)


def _stop(run: Record, now: float) -> Record:
    run = replace(run, diagnosis=_PRUNED) if run.is_pruned else run
    assert run.stopping
    return _finish(run, "timed_out" if run.stopping == Exit.TIME_LIMIT else "cancelled", run.stopping, now)


def _fail(run: Record, error: LaunchError, now: float, failure: Failure | None = None) -> Record:
    state: State = "skipped" if error.kind == "skipped" else "lost" if error.kind == "lost" else "failed"
    failure = (failure or Failure(error.message.partition("\n")[0])) if state == "failed" else None
    return _finish(run, state, error.exit_code, now, error=RecordedError.of(error), failure=failure)


def _finish(run: Record, state: State, code: int, now: float, **changes: Any) -> Record:
    changes = {"exit_source": "launcher", "finished_at": run.finished_at or now} | changes
    return _enter(run, Phase.FINISHED, state=state, exit_code=int(code), **changes)


_Table = dict[type[ev.Event], tuple[tuple[Phase, ...], Callable[[Record, Any, float], Transition] | None]]
_UNFINISHED = (*WAITING_PHASES, *ATTEMPT_PHASES)
_STARTED = (Phase.RUNNING, Phase.SUSPENDED, Phase.STOPPING)

_RUN_TRANSITIONS: _Table = {
    ev.Prepared: ((Phase.PREPARING, Phase.HELD), _prepared),
    ev.Held: (WAITING_PHASES, _held),
    ev.Released: (WAITING_PHASES, _released),
    ev.Allocated: ((Phase.QUEUED,), _allocated),
    ev.Adopted: (_UNFINISHED, _adopted),
    ev.Started: ((Phase.STARTING,), _started),
    ev.Suspended: (_STARTED, _suspended),
    ev.Resumed: (_STARTED, _resumed),
    ev.NotStarted: (ATTEMPT_PHASES, _not_started),
    ev.Exited: (ATTEMPT_PHASES, _exited),
    ev.Lost: (_UNFINISHED, _lost),
    ev.Failed: (_UNFINISHED, _failed),
    ev.StopRequested: (_UNFINISHED, _stop_requested),
}
"""For each event: the phases in which it applies, and what it does."""

_SWEEP_TRANSITIONS: _Table = {
    ev.StopRequested: (_UNFINISHED, _sweep_stop_requested),
    ev.RunsChanged: (_UNFINISHED, _runs_changed),
}
