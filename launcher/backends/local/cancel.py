"""Cancels a job that is known only by its containers and tickets, as another user's is."""

import time

from launcher.backends.machine import HostJob
from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.runs.record import root_of
from launcher.runtime.docker import Runtime
from launcher.scheduling.queue_dir import QueueDir

_SUPERVISOR_TIMEOUT_S = 10.0
"""Seconds beyond the job's grace, after which its supervisor counts as frozen."""
_POLL_S = 0.1


def list_jobs(runtime: Runtime, queue_dir: QueueDir) -> list[HostJob]:
    """Return the jobs and runs that have a container or a ticket."""
    held = [HostJob(each.id, each.name, each.user) for each in runtime.reservations()]
    return held + [HostJob(each.run_id, each.name, each.user) for each in queue_dir.tickets()]


def cancel_job(job: HostJob, reason: str, runtime: Runtime, queue_dir: QueueDir) -> None:
    """Ask the job's supervisor to cancel it, or else stop its containers. Return when it holds and awaits nothing."""

    def is_part(run_id: str) -> bool:
        return job.id in (run_id, root_of(run_id))

    def containers() -> list[str]:
        return [each.container for each in runtime.reservations() if is_part(each.id)]

    # A second SIGTERM could break into a checkpoint, so a supervisor that is there gets the job's whole grace.
    grace = 0.0
    for container in containers():
        with suppress_and_log("read the job's grace", LaunchError):
            grace = max(grace, runtime.stop_grace(container))
    give_up_at, was_obeyed = time.monotonic() + _SUPERVISOR_TIMEOUT_S + grace, True
    _withdraw_spent_requests(runtime, queue_dir)
    queue_dir.request_cancel(job.id, reason)
    try:
        while any(is_part(each.id) for each in list_jobs(runtime, queue_dir)):
            is_overdue = time.monotonic() > give_up_at
            if not queue_dir.wake(root_of(job.id)) or is_overdue:
                if not (held := containers()) and is_overdue:
                    message = f"{job.user}'s supervisor does not withdraw {job.id} from the queue"
                    raise LaunchError(Exit.UNAVAILABLE, "not_cancelled", message, "Ask its owner to cancel it.")
                for container in held:
                    was_obeyed = False
                    _stop_or_remove(runtime, container)
                    give_up_at = time.monotonic() + _SUPERVISOR_TIMEOUT_S
            time.sleep(_POLL_S)
    finally:
        # A request that no supervisor obeyed stays, so that the next one records who cancelled the job.
        # The owner's own request is removed by the supervisor, once the result is saved.
        if was_obeyed and not job.is_own:
            queue_dir.withdraw_cancel(job.id)


def _stop_or_remove(runtime: Runtime, container: str) -> None:
    with suppress_and_log("stop the job's container", LaunchError):
        if not runtime.remove_unstarted(container):
            runtime.container(container).stop()


def _withdraw_spent_requests(runtime: Runtime, queue_dir: QueueDir) -> None:
    """Remove the requests that we left for jobs which have ended since: a supervisor may not remove our files."""
    alive = {root_of(each.id) for each in runtime.containers()} | {root_of(each.id) for each in queue_dir.tickets()}
    for request in queue_dir.cancel_requests():
        if root_of(request.run_id) not in alive:
            queue_dir.withdraw_cancel(request.run_id)
