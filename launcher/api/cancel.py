"""Finds jobs to cancel, and cancels those that we know only by their containers and tickets.

Those are other users' jobs, and the caller's own while the history cannot be read.
"""

import signal
from typing import Any

from launcher.api.finding import find, hosts_of
from launcher.api.handle import Handle, active_here, find_within
from launcher.backends.machine import HostJob
from launcher.backends.registry import get_machine
from launcher.chosen_host import use_host
from launcher.errors import Exit, LaunchError, TransientError, suppress_and_log
from launcher.host.identity import caller
from launcher.runs.record import root_of
from launcher.settings.load import settings_to_follow_jobs
from launcher.timing import notices

_HISTORY_TIMEOUT_S = 2.0


def find_to_cancel(text: str) -> Handle | HostJob:
    """Find the caller's own job if there is one, else anybody's: by id, by the start of one, or by name."""
    host, not_elsewhere = None, None
    try:
        (host,) = hosts_of([text])
    except LaunchError as error:  # It may still be among this machine's containers and tickets.
        if error.kind == "ambiguous":
            raise
        not_elsewhere = error
    if host:
        with use_host(host):
            return find(text)
    try:
        return find_within(text, _HISTORY_TIMEOUT_S)
    except LaunchError as error:
        if error.kind not in ("unknown_job", "history"):
            raise
        jobs = _jobs_on_host(error)
        jobs = [job for job in jobs if job.is_own and text == job.name] or jobs
        found = {job.id: job for job in jobs if text in (job.id, job.name)}
        found = found or {job.id: job for job in _as_submitted(jobs) if text and job.id.startswith(text)}
        if not found:
            raise not_elsewhere or error from None
    if len(found) > 1:
        raise LaunchError(Exit.USAGE, "ambiguous", f"{text!r} could be {', '.join(found)}", "Give one of these ids.")
    return next(iter(found.values()))


def all_to_cancel() -> list[Handle | HostJob]:
    """Return the caller's jobs that wait or run. The newest is first, so that cancelling in this order starts none."""
    try:
        return [*reversed(active_here(_HISTORY_TIMEOUT_S))]
    except LaunchError as error:
        if not (own := [job for job in _as_submitted(_jobs_on_host(error)) if job.is_own]):
            raise
        return [*reversed(own)]


def request_cancel(job: Handle | HostJob) -> Handle | HostJob:
    """Ask for the caller's own job to stop, and return what to pass to `await_cancel`."""
    try:
        if isinstance(job, Handle):
            job.interrupt(signal.SIGTERM)
    except LaunchError as error:
        return _without_record(job, error)
    return job


def await_cancel(job: Handle | HostJob, reason: str = "") -> dict[str, Any]:
    """Return the job's JSON once it is gone. `reason` is for the owner, if that is somebody else."""
    if isinstance(job, Handle):
        try:
            return job.wait().to_json()
        except LaunchError as error:
            job = _without_record(job, error)
    get_machine().cancel(job, reason, settings_to_follow_jobs())
    return {"id": job.id, "name": job.name, "user": job.user, "state": "cancelled"}


def _without_record(job: Handle | HostJob, error: LaunchError) -> HostJob:
    """Go on through the engine if it is only the state folder that cannot be used. Raise any other error."""
    if error.kind not in ("history", "folder"):
        raise error
    notices.warning("the job's record cannot be updated now: %s. %s", error.message, error.hint)
    return HostJob(job.id, job.name, caller(), is_own=True)


def _jobs_on_host(history_error: LaunchError) -> list[HostJob]:
    is_unreadable = isinstance(history_error, TransientError)
    with suppress_and_log("list the jobs on this host", LaunchError):
        jobs = get_machine().jobs(settings_to_follow_jobs())
        if is_unreadable and jobs:
            notices.warning("%s; looking among the containers and tickets instead", history_error.message)
        return [HostJob(job.id, job.name, job.user, is_unreadable and job.user == caller()) for job in jobs]
    return []


def _as_submitted(jobs: list[HostJob]) -> list[HostJob]:
    """Return one entry for each job or sweep, in place of a sweep's runs."""
    return list({root_of(job.id): HostJob(root_of(job.id), job.name, job.user, job.is_own) for job in jobs}.values())
