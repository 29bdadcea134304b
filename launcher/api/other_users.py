"""Other users' jobs, which we know only by their containers and tickets."""

import time
from dataclasses import dataclass

from launcher.api.handle import Handle, find
from launcher.engine import Engine, ledger
from launcher.engine.container import Container
from launcher.errors import Exit, LaunchError
from launcher.runs.record import root_of
from launcher.scheduling.queue_dir import QueueDir
from launcher.settings.load import settings_to_follow_jobs

_OWNER_PATIENCE = 10.0
"""Seconds beyond the job's grace, after which the owner's supervisor counts as frozen."""


@dataclass(frozen=True)
class OthersJob:
    id: str
    name: str
    user: str


def find_any(text: str) -> Handle | OthersJob:
    """The caller's own job if there is one, else anybody's: by id, by the start of one, or by name."""
    try:
        return find(text)
    except LaunchError as error:
        if error.kind != "unknown_job" or not (found := _find_others(text)):
            raise
        return found


def _find_others(text: str) -> OthersJob | None:
    try:
        jobs = _jobs(Engine(), QueueDir(settings_to_follow_jobs().host_dir))
    except LaunchError:
        return None
    sweeps = {OthersJob(root_of(job.id), job.name, job.user) for job in jobs}
    found = {job.id: job for job in jobs if text in (job.id, job.name)}
    found = found or {job.id: job for job in sweeps if text and job.id.startswith(text)}
    if len(found) > 1:
        raise LaunchError(Exit.USAGE, "ambiguous", f"{text!r} could be {', '.join(found)}", "Give one of these ids.")
    return next(iter(found.values()), None)


def cancel_others(job: OthersJob) -> None:
    """Returns when it holds nothing and waits for nothing."""
    engine, board = Engine(), QueueDir(settings_to_follow_jobs().host_dir)

    def is_part(run_id: str) -> bool:
        return job.id in (run_id, root_of(run_id))

    def containers() -> list[Container]:
        return [Container(engine, each.container) for each in ledger.reservations(engine) if is_part(each.id)]

    # A second SIGTERM could break into a checkpoint, so a supervisor that is there gets the job's whole grace.
    patience = _OWNER_PATIENCE + max((each.grace() for each in containers()), default=0)
    insist_at, heeded = time.monotonic() + patience, True
    _drop_spent_requests(engine, board)
    board.ask_to_cancel(job.id)
    try:
        while any(is_part(each.id) for each in _jobs(engine, board)):
            if not board.ring(root_of(job.id)) or time.monotonic() > insist_at:
                held = containers()
                if not held and time.monotonic() > insist_at:
                    message = f"{job.user}'s supervisor does not withdraw {job.id} from the queue"
                    raise LaunchError(Exit.UNAVAILABLE, "not_cancelled", message, "Ask its owner to cancel it.")
                for each in held:
                    heeded = False
                    each.stop()
                    insist_at = time.monotonic() + _OWNER_PATIENCE
            time.sleep(0.1)
    finally:
        # Otherwise the request stays: a job may answer SIGTERM with exit 0, and its record must not say `succeeded`.
        if heeded:
            board.stop_asking(job.id)


def _drop_spent_requests(engine: Engine, board: QueueDir) -> None:
    """Those that we left for a supervisor, which may not remove another user's file."""
    alive = {root_of(each.id) for each in ledger.containers(engine)} | {each.id for each in board.tickets()}
    for asked in board.asked_to_cancel():
        if root_of(asked) not in alive:
            board.stop_asking(asked)


def _jobs(engine: Engine, board: QueueDir) -> list[OthersJob]:
    held = [OthersJob(each.id, each.name, each.user) for each in ledger.reservations(engine)]
    return held + [OthersJob(each.id, each.name, each.user) for each in board.tickets()]
