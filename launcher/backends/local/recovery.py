"""Decides, from values alone, what a new supervisor does with each run of a job that it takes over."""

from collections.abc import Container, Iterable, Iterator, Mapping

from msgspec import Struct

from launcher.backends.local.attempt import NEVER_STARTED
from launcher.placement import Reservation
from launcher.runs.events import Event, Held, Lost, NotStarted, Released
from launcher.runs.record import ATTEMPT_PHASES, HoldReason, Phase, Record

UNATTENDED_AFTER_S = 24 * 3600.0


class Findings(Struct, frozen=True):
    """What a new supervisor has found out about its job, beside the record."""

    containers: list[Reservation]
    """All of the user's, in any state."""
    last_heartbeat: float
    hold: Held | None
    """Why no run may start."""
    tied: bool = False
    """Whether the job's own viewer has started this supervisor."""


def hold_for(root: Record, absent_for: float, environment: Container[str], release_held: bool) -> Held | None:
    """Return why the job's runs must stay out of the queue, if they must."""
    if not release_held and (absent_for > UNATTENDED_AFTER_S or root.hold_reason is HoldReason.UNATTENDED):
        return Held(HoldReason.UNATTENDED, "`launch recover`: it is held, since it had no supervisor for over a day")
    if unset := [name for name in root.job.secrets if name not in environment]:
        waiting_for = f"its secrets: it is held until you export {', '.join(unset)} and run `launch recover`"
        return Held(HoldReason.SECRETS_UNSET, waiting_for)
    return None


def sort_containers(runs: Iterable[Record], found: Iterable[Reservation]) -> tuple[dict[str, Reservation], list[str]]:
    """Return the container to adopt for each run that has one, and the ids of those that are only left over."""
    by_id = {run.id: run for run in runs}
    ours = sorted((each for each in found if each.id in by_id), key=_age)
    adopted = {each.id: each for each in ours if _is_unaccounted(each, by_id[each.id])}
    return adopted, [each.container for each in ours if adopted.get(each.id) is not each]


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


def events_without_container(
    runs: Iterable[Record], adopted: Mapping[str, Reservation], can_start: bool, hold: Held | None
) -> Iterator[tuple[str, Event]]:
    """Yield the event for each unfinished run that has no container. Version 0.1 stored too little to start one."""
    for run in runs:
        if run.id in adopted or run.phase is Phase.FINISHED:
            continue
        if run.phase is Phase.STARTING:  # Another launcher has removed the container, which never started.
            yield run.id, NotStarted(NEVER_STARTED)
        elif run.phase in ATTEMPT_PHASES:
            yield run.id, Lost("its supervisor was killed and its container is gone")
        elif can_start:
            yield run.id, hold or Released()
        else:
            yield run.id, Lost("its supervisor, of an earlier version, was killed while it waited")
