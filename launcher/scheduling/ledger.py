"""Ends the reservations that their own launcher should have ended.

The engine is the ledger: a reservation is a labelled container, and ends when that does.
"""

from collections.abc import Iterable, Mapping

from launcher.errors import LaunchError, TransientError, logger
from launcher.placement import Reservation
from launcher.runtime.interface import Runtime
from launcher.scheduling.activity import Deadline

STALE_AFTER_S = 30.0
"""A container that has not been started for so long has lost its launcher."""


def end_expired(
    runtime: Runtime, reservations: Iterable[Reservation], published: Mapping[str, Deadline], now: float
) -> list[Reservation]:
    """Remove stale containers and kill those past their deadline, whoever owns them. Return the other reservations."""
    return [each for each in reservations if not _end_if_expired(runtime, each, published.get(each.container), now)]


def _end_if_expired(runtime: Runtime, reservation: Reservation, published: Deadline | None, now: float) -> bool:
    deadline = reservation.deadline
    if published and reservation.is_preemptible and reservation.state == "running":
        deadline = published.at
    try:
        if reservation.state == "created":
            if now > reservation.created + STALE_AFTER_S and runtime.remove_unstarted(reservation.container):
                logger.info("removed the container of %s, which was never started", reservation)
                return True
        elif deadline and now > deadline:
            # The label was written before the start, which may have been slow.
            delay = (runtime.started_at(reservation.container) or now) - reservation.created
            if now > deadline + delay:
                runtime.container(reservation.container).stop(grace=0)
                logger.info("killed the container of %s, which was past its deadline", reservation)
                return True
    except TransientError:
        raise
    except LaunchError as error:
        logger.info("cannot end the expired reservation of %s: %s", reservation, error)
    return False
