"""Decides, from values alone, what a new supervisor does with each run of a job that it takes over."""

from collections.abc import Container, Iterable, Iterator, Mapping

from msgspec import Struct

from launcher.backends.local.cancel_files import StopRequest
from launcher.errors import Exit, LaunchError, logger
from launcher.placement import Placement, Reservation
from launcher.runs.events import Event, Held, Lost, NotStarted, Released, StopRequested
from launcher.runs.record import ATTEMPT_PHASES, HoldReason, Phase, Record, StopReason
from launcher.runs.steering import WHILE_HELD
from launcher.runtime.errors import UNRECOGNISED

UNATTENDED_AFTER_S = 24 * 3600.0
HELD_BY_USER = Held(HoldReason.USER, WHILE_HELD)


class TakeoverState(Struct, frozen=True):
    """What a new supervisor has found out about its job, beside the record."""

    containers: list[Reservation]
    """All of the user's, in any state."""
    hold: Held | None
    """Why no run may start."""
    tied: bool = False
    """Whether the job's own viewer has started this supervisor."""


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


def sort_containers(runs: Iterable[Record], found: Iterable[Reservation]) -> tuple[dict[str, Reservation], list[str]]:
    """Return the container to adopt for each run that has one, and the ids of those that are only left over."""
    by_id = {run.id: run for run in runs}
    ours = sorted((each for each in found if each.id in by_id), key=_age)
    adopted = {each.id: each for each in ours if _is_unaccounted(each, by_id[each.id])}
    return adopted, [each.container for each in ours if adopted.get(each.id) is not each]


def removed_container(run: Record) -> Reservation | None:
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


def implied_stops(root: Record, found: TakeoverState, now: float) -> Iterator[StopRequest]:
    """Yield the requests to cancel that follow from the record itself."""
    if root.is_sweep and root.stopping and root.stop_reason:
        yield StopRequest(root.id, root.stop_reason, root.stop_requested_at)
    if root.recovery and root.recovery.tied and not found.tied:
        logger.info("cancelling the job: it was tied to a viewer, and that link ended with its supervisor")
        yield StopRequest(root.id, StopReason.CANCELLED, now)


def instead_of_queueing(root: Record, hold: Held | None) -> Event | None:
    """Return what becomes of a run that is to wait for GPUs, if this supervisor cannot start it."""
    if root.recovery is None:
        return Lost("its supervisor was killed while it waited, and version 0.1 stored too little to start it")
    if root.job.session:  # Its terminal or its token is gone.
        return StopRequested(StopReason.CANCELLED, at=0.0)
    return hold


def events_without_container(
    whole: Record, adopted: Mapping[str, Reservation], hold: Held | None
) -> Iterator[tuple[str, Event]]:
    """Yield the event for each unfinished run that has no container."""
    for run in whole.runs_or_self:
        if run.id in adopted or run.phase is Phase.FINISHED:
            continue
        if run.phase is Phase.STARTING:  # Any launcher removes a container that stays unstarted.
            gone = "it is gone, and there is no record that it ran"
            yield run.id, NotStarted(LaunchError(Exit.UNAVAILABLE, UNRECOGNISED, gone))
        elif run.phase in ATTEMPT_PHASES:
            yield run.id, Lost("its supervisor was killed and its container is gone")
        else:
            yield (
                run.id,
                HELD_BY_USER
                if run.is_held_by_user and not whole.job.session
                else instead_of_queueing(whole, hold) or Released(),
            )
