"""Reads the caller's records. Reconciling them first is a step of its own, which may start supervisors."""

import os
import time
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from itertools import islice

from launcher.backends.registry import get_backend
from launcher.chosen_host import named_host
from launcher.errors import LaunchError, TransientError, logger
from launcher.remote.calls import on, on_each, other_hosts, remote_callable, the_one_host
from launcher.runs.record import Record
from launcher.runs.store import History
from launcher.settings import Settings
from launcher.settings.load import settings_to_follow_jobs
from launcher.timing import notices
from launcher.values import replace

RECOVER_WAIT_S = 60.0
OUT_OF_DATE = "this record may be out of date"

_RETRY_AFTER_S = 1.0


def reconcile(
    run_id: str, settings: Settings, with_runs: bool = False, release_held: bool = False
) -> tuple[Record, LaunchError | None]:
    """Have a job's back end reconcile it, and return its record. If that failed, the record warns of the error."""
    history, problem = History(settings.state_dir), None
    record = history.get(run_id, with_runs=False)
    try:
        get_backend(record.backend).reconcile(record, settings, release_held)
    except LaunchError as error:
        logger.warning("cannot reconcile %s: %s", run_id, error)
        problem = error
    record = history.get(run_id, with_runs)
    if problem:
        record = record.with_warning(f"{OUT_OF_DATE}: {problem.message}. {problem.hint}".strip())
    if unsaved := history.unsaved_warning(record.root):
        record = record.with_warning(unsaved)
    return record, problem


def reconcile_all(settings: Settings, release_held: bool = False) -> list[tuple[Record, LaunchError | None]]:
    """Reconcile each of the caller's unfinished jobs, oldest first."""
    jobs = History(settings.state_dir).unfinished()
    return [reconcile(job.id, settings, release_held=release_held) for job in jobs]


def recover(wait: float = RECOVER_WAIT_S) -> list[Record]:
    """Give each of the caller's jobs that has lost its supervisor a new one, and return all that were unfinished.

    Held runs go on, if their secrets are set. An engine that does not answer yet, as soon after a boot, is waited
    for up to `wait` seconds. If a job cannot be recovered, the others still are, and its error is raised.
    """
    if host := the_one_host():
        secrets = {name: os.environ[name] for name in on(host, _secrets_needed)() if name in os.environ}
        return [record.with_host(host) for record in on(host, _recover_here)(wait, secrets)]
    return _recover_here(wait, {})


@remote_callable
def _secrets_needed() -> list[str]:
    return [name for job in History(settings_to_follow_jobs().state_dir).unfinished() for name in job.job.secrets]


@remote_callable
def _recover_here(wait: float, secrets: dict[str, str]) -> list[Record]:
    os.environ.update(secrets)
    settings, give_up = settings_to_follow_jobs(), time.monotonic() + wait
    History(settings.state_dir).import_all_unsaved()
    found: dict[str, Record] = {}
    while True:
        results = reconcile_all(settings, release_held=True)
        found |= {record.id: record for record, _ in results}
        problems = [(record, problem) for record, problem in results if problem]
        if not problems:
            return [reconcile(job_id, settings, with_runs=True)[0] for job_id in found]
        passing = next((problem for _, problem in problems if isinstance(problem, TransientError)), None)
        if passing is None or time.monotonic() >= give_up:
            lines = [f"cannot recover {record.name} ({record.id}): {problem.message}" for record, problem in problems]
            first = problems[0][1]
            raise LaunchError(first.exit_code, first.kind, "\n".join(lines), first.hint)
        notices.warning("waiting to try again: %s", passing.message)
        time.sleep(_RETRY_AFTER_S)


def stream_records(
    limit: int | None = None, name: str | None = None, states: Collection[str] = (), since: float = 0.0
) -> Iterator[tuple[Record, Iterator[Record] | None]]:
    """Reconcile the caller's jobs, and return them newest first. A sweep's runs come beside it, and are read lazily."""
    settings = settings_to_follow_jobs()
    fresh = {record.id: record for record, _ in reconcile_all(settings)}
    history = History(settings.state_dir)

    def is_wanted(record: Record) -> bool:
        is_named = name is None or name == record.name or fnmatchcase(record.name, name)
        return is_named and (not states or record.state in states)

    stored = history.newest_first(None if name is not None or states else limit, since)
    found = islice(filter(is_wanted, (fresh.get(record.id, record) for record in stored)), limit or None)
    return ((record, history.runs_of(record) if record.is_sweep else None) for record in found)


def records(
    limit: int | None = None, *, name: str | None = None, state: str | Collection[str] = (), since: float = 0.0
) -> list[Record]:
    """Return the caller's jobs on all their hosts, newest first. Those whose supervisor has died get a new one.

    `name` may hold wildcards, `state` is one or several, and `since` is the Unix time of the earliest submission.
    """
    asked = limit, name, [state] if isinstance(state, str) else list(state), since
    if host := named_host():
        return [record.with_host(host) for record in on(host, _records_here)(*asked)]
    found = _records_here(*asked)
    if hosts := other_hosts():
        answers, errors = on_each(hosts, lambda host: on(host, _records_here, patience_s=0)(*asked))
        found += (record.with_host(host) for host, each in answers.items() for record in each)
        for error in errors:
            notices.warning("%s, so its jobs are left out", error)
    return sorted(found, key=lambda record: -record.submitted_at)[: limit or None]


@remote_callable
def _records_here(limit: int | None, name: str | None, states: list[str], since: float) -> list[Record]:
    found = stream_records(limit, name, states, since)
    return [record if runs is None else replace(record, runs=tuple(runs)) for record, runs in found]
