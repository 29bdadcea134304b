"""Ends the reservations that their own launcher should have ended.

The engine is the ledger: a reservation is a labelled container, and ends when that does.
"""

from collections.abc import Iterable

from launcher.errors import LaunchError, TransientError, logger
from launcher.placement import Reservation
from launcher.runtime.interface import Runtime

STALE_AFTER_S = 30.0
"""A container that has not been started for so long has lost its launcher."""


def end_expired(runtime: Runtime, reservations: Iterable[Reservation], now: float) -> list[Reservation]:
    """Remove stale containers and kill those past their deadline, whoever owns them. Return the other reservations."""
    return [each for each in reservations if not _end_if_expired(runtime, each, now)]


def _end_if_expired(runtime: Runtime, held: Reservation, now: float) -> bool:
    try:
        if held.state == "created":
            if now > held.created + STALE_AFTER_S and runtime.remove_unstarted(held.container):
                logger.info("removed the container of %s, which was never started", held)
                return True
        elif held.deadline and now > held.deadline:
            # The label was written before the start, which may have been slow.
            delay = (runtime.started_at(held.container) or now) - held.created
            if now > held.deadline + delay:
                runtime.container(held.container).stop(grace=0)
                logger.info("killed the container of %s, which was past its deadline", held)
                return True
    except TransientError:
        raise
    except LaunchError as error:
        logger.info("cannot end the expired reservation of %s: %s", held, error)
    return False
