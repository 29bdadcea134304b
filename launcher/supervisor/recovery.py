"""Decides what a new supervisor does with each run of a job that it takes over."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from launcher.errors import Exit, LaunchError, logger
from launcher.placement import Placement, Reservation
from launcher.runs.events import Event, Held, Lost, NotStarted, Released, StopRequested
from launcher.runs.record import ATTEMPT_PHASES, HoldReason, Phase, Record, StopReason
from launcher.runs.requests import Request
from launcher.runtime.errors import UNRECOGNISED
from launcher.supervisor.workspace import Workspace

UNATTENDED_AFTER_S = 24 * 3600.0


class TakeoverState(Struct, frozen=True):
    """What a new supervisor has found out about its job, beside the record."""

    containers: list[Reservation]
    """All of the user's, in any state."""
    hold: Held | None
    """Why no run may start."""
    tied: bool = False
    """Whether the job's own viewer has started this supervisor."""


class Leftovers(Struct, frozen=True):
    """What an earlier supervisor has left of the job's runs."""

    to_adopt: dict[str, Reservation]
    to_remove: list[str]
    logged_until: dict[str, float]
    """For each run with a container to adopt: when its log was last written to."""
    metrics: dict[str, dict[str, Any]]
    """Of the runs whose containers are gone."""


def hold_for(
    root: Record,
    absent_for: float,
    environment: Container[str],
    release_held: bool,
    env_files_digest: str | None = None,
) -> Held | None:
    """Return why the job's runs must stay out of the queue, if they must."""
    if not release_held and (absent_for > UNATTENDED_AFTER_S or root.hold_reason is HoldReason.UNATTENDED):
        return Held(HoldReason.UNATTENDED, "`launch recover`: it is held, since it had no supervisor for over a day")
    if unset := [name for name in root.job.secrets if name not in environment]:
        waiting_for = f"its secrets: it is held until you export {', '.join(unset)} and run `launch recover`"
        return Held(HoldReason.SECRETS_UNSET, waiting_for)
    if root.recovery and root.recovery.env_files_digest not in (None, env_files_digest):
        waiting_for = "its env files to have the values of its submission: restore them and run `launch recover`"
        return Held(HoldReason.ENV_FILE_CHANGED, f"{waiting_for}, or cancel it and rerun it")
    return None


def find_leftovers(runs: Sequence[Record], found: Iterable[Reservation], workspace: Workspace) -> Leftovers:
    """Sort the job's containers. One that is gone is adopted too, if it has recorded its ending. This blocks."""
    by_id = {run.id: run for run in runs}
    ours = sorted((each for each in found if each.id in by_id), key=_age)
    adopted = {each.id: each for each in ours if _is_unaccounted(each, by_id[each.id])}
    to_remove, metrics = [each.container for each in ours if adopted.get(each.id) is not each], {}
    for run in (run for run in runs if run.id not in adopted):
        if (removed := _removed_container(run)) and workspace.guard_folder(run.id).ending():
            adopted[run.id] = removed
        elif run.started_at and run.active:
            metrics[run.id] = workspace.metrics_reader(run).read()
    return Leftovers(adopted, to_remove, {run_id: workspace.logged_until(run_id) for run_id in adopted}, metrics)


def _removed_container(run: Record) -> Reservation | None:
    """Return what stands for the container of a run that was under way, if the engine no longer has that."""
    if run.phase not in ATTEMPT_PHASES or not run.container:
        return None
    placement = Placement(tuple(gpu.uuid for gpu in run.gpus), run.gpu_memory_mib)
    return Reservation(
        run.id, run.name, run.user, placement, container=run.container, state="exited", attempt=run.attempts
    )


def _age(container: Reservation) -> tuple[int, bool, float]:
    """Order a run's containers. One attempt has several if some never started."""
    return container.attempt, container.state != "created", container.created


def _is_unaccounted(container: Reservation, run: Record) -> bool:
    if run.phase is Phase.FINISHED or any(result.container == container.container for result in run.attempt_results):
        return False
    if container.container == run.container:
        return True
    if run.phase in ATTEMPT_PHASES and container.state == "created" and run.container:
        return False  # Left by a false start. The record's own container, even if it is gone, says more.
    return container.attempt >= run.attempts + (run.phase not in ATTEMPT_PHASES)


def implied_cancels(root: Record, found: TakeoverState, now: float) -> Iterator[Request]:
    """Yield the requests to cancel that follow from the record itself."""
    if root.is_sweep and root.stopping and root.stop_reason:
        yield Request.to_cancel(root.id, root.stop_reason, root.stop_requested_at)
    if root.recovery and root.recovery.tied and not found.tied:
        logger.info("cancelling the job: it was tied to a viewer, and that link ended with its supervisor")
        yield Request.to_cancel(root.id, StopReason.CANCELLED, now)


def instead_of_queueing(root: Record, hold: Held | None) -> Event | None:
    """Return what becomes of a run that is to wait for GPUs, if this supervisor cannot start it."""
    if root.recovery is None:
        return Lost("its supervisor was killed while it waited, and its record holds too little to start it")
    if root.job.session:  # Its terminal or its token is gone.
        return StopRequested(StopReason.CANCELLED, at=0.0)
    return hold


def event_without_container(run: Record) -> Event:
    """Return the event for an unfinished run that has no container."""
    if run.phase is Phase.STARTING:  # Any launcher removes a container that stays unstarted.
        return NotStarted(LaunchError(Exit.UNAVAILABLE, UNRECOGNISED, "it is gone, and there is no record that it ran"))
    if run.phase in ATTEMPT_PHASES:
        return Lost("its supervisor was killed and its container is gone")
    return Released()
