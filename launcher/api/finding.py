"""Finds the caller's jobs, on this machine or on the host that has them."""

import re
from collections.abc import Sequence

from launcher.api.handle import Handle, active_here, find_within
from launcher.api.remote_handle import RemoteHandle
from launcher.chosen_host import HERE, choice, named_host
from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.remote.calls import on, on_each, other_hosts, remote_callable
from launcher.runs.paths import sent_dir
from launcher.runs.record import Record, root_of
from launcher.runs.store import History
from launcher.settings.load import settings_to_follow_jobs
from launcher.timing import notices

_ID = re.compile(r"[0-9a-f]{8}(-[0-9]+)?")


def find(name_or_id: str) -> Handle:
    """Return a handle on one of the caller's jobs, by id, by the start of one, or by name."""
    (host,) = hosts_of([name_or_id])
    return RemoteHandle(host, on(host, _find_here)(name_or_id)) if host else find_within(name_or_id)


def find_active() -> list[Handle]:
    """Return handles on the caller's jobs that wait or run, on the chosen host or else on this one, oldest first."""
    if host := named_host():
        return [RemoteHandle(host, record) for record in on(host, _active_here)()]
    return active_here()


def hosts_of(names: Sequence[str]) -> list[str | None]:
    """Return the host of each job, or None for this machine. Of several with a name, the active or latest counts."""
    if named_host() or choice() == HERE:
        return [named_host()] * len(names)
    found: dict[str, str | None] = {name: host for name in names if (host := remembered_host(name))}
    if (open_names := [name for name in names if name not in found]) and (hosts := other_hosts()):
        own = _matches_here(open_names)
        if asked := [name for name in open_names if name not in own or own[name].id != name]:
            answers, errors = on_each(hosts, lambda host: on(host, _matches_here, patience_s=0)(asked))
            everywhere = [(None, own), *answers.items()]
            found |= {name: _best_host(name, everywhere, errors) for name in asked}
    return [found.get(name) for name in names]


def remember_host(job_id: str, host: str) -> None:
    """Note where a job has been sent, so that its id finds it without a search."""
    with suppress_and_log(f"note the host of {job_id}", OSError):
        (sent_dir(settings_to_follow_jobs().state_dir) / job_id).write_text(host)


def remembered_host(name: str) -> str | None:
    """Return the host to which this machine has sent the job with that id, if it has."""
    if not _ID.fullmatch(name):
        return None
    file = sent_dir(settings_to_follow_jobs().state_dir, make=False) / root_of(name)
    return file.read_text() if file.is_file() else None


def _best_host(
    name: str, matches: Sequence[tuple[str | None, dict[str, Record]]], errors: Sequence[LaunchError]
) -> str | None:
    found = {host: each[name] for host, each in matches if name in each}
    found = {host: each for host, each in found.items() if name in (each.id, each.name)} or found
    if not found and errors:
        raise LaunchError(
            errors[0].exit_code, errors[0].kind, f"no job {name!r} was found, and {errors[0]}", errors[0].hint
        )
    if not found:
        hint = "`launch history` lists your jobs on all of them."
        raise LaunchError(Exit.USAGE, "unknown_job", f"you have no job {name!r} on any of your hosts", hint)
    rivals = [
        f"{each.id} on {host or 'this machine'}" for host, each in found.items() if each.active or each.name != name
    ]
    if rivals[1:]:
        raise LaunchError(Exit.USAGE, "ambiguous", f"{name!r} could be {', '.join(rivals)}", "Give one of these ids.")
    host = max(found, key=lambda each: (found[each].active, found[each].submitted_at))
    if others := [each or "this machine" for each in found if each != host]:
        where = host or "this machine"
        notices.warning(
            "this is %s on %s; there is also a job %r on %s", found[host].id, where, name, ", ".join(others)
        )
    for error in errors if found[host].id != name else ():
        notices.warning("%s, so a job %r there was not considered", error, name)
    return host


@remote_callable
def _find_here(name: str) -> Record:
    return History(settings_to_follow_jobs().state_dir).find(name)


@remote_callable
def _matches_here(names: list[str]) -> dict[str, Record]:
    found = {}
    for name in names:
        try:
            found[name] = _find_here(name)
        except LaunchError as error:
            if error.kind != "unknown_job":
                raise
    return found


@remote_callable
def _active_here() -> list[Record]:
    return [job for job in History(settings_to_follow_jobs().state_dir).unfinished() if job.active]
