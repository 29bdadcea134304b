"""Applies the life cycle's pure `step` with a log of each change of phase. Back ends call it through these."""

import time

from launcher.errors import logger
from launcher.runs.events import Event, RunsChanged
from launcher.runs.lifecycle import Transition, step
from launcher.runs.record import Record


def step_and_log(run: Record, event: Event, now: float) -> Transition:
    """Apply an event, and log it if it has changed the phase."""
    after, messages = step(run, event, now)
    if after.phase is not run.phase:
        phase = after.phase if after.active else f"{after.phase} ({after.state}, exit {after.exit_code})"
        cause = "its runs have changed" if isinstance(event, RunsChanged) else repr(event)
        logger.debug("%s: %s -> %s: %s", run.id, run.phase, phase, cause)
    return after, messages


def advance(run: Record, *events: Event) -> Record:
    """Apply events to a record that has no log here, so that the life cycle's messages do not matter."""
    for event in events:
        run, _ = step_and_log(run, event, time.time())
    return run
