"""Puts the status together from the host and the caller's history, and does without either where it must."""

import sys
from collections.abc import Iterator, Mapping, Sequence

from launcher.api.records import reconcile_all
from launcher.backends.machine import QueuedJob, RunningJob, SearchStatus, Status
from launcher.backends.registry import get_machine
from launcher.chosen_host import named_host
from launcher.errors import LaunchError, logger, suppress_and_log
from launcher.remote.calls import on, on_each, other_hosts, remote_callable
from launcher.runs.record import Phase, Record, root_of
from launcher.runs.store import History
from launcher.settings import Settings
from launcher.settings.load import load_settings
from launcher.values import replace


def status() -> Status:
    """Return the GPUs of this machine and the caller's other hosts, who holds them, and why each queued job waits.

    It reconciles first: the caller's jobs may get new supervisors, and any user's expired reservation is ended.
    """
    return next(statuses())


def statuses() -> Iterator[Status]:
    """Yield the status again and again, over one connection: NVML can take seconds to start."""
    own = _statuses_here()
    while True:
        if host := named_host():
            found = on(host, _status_here)()
            yield _joined(Status(found.driver), {host: found})
        elif hosts := other_hosts():
            answers, errors = on_each(hosts, lambda host: on(host, _status_here, patience_s=0)())
            found = Status()
            with suppress_and_log("show this machine beside the others", LaunchError):  # A laptop has no engine.
                found = next(own, found) if sys.platform == "linux" else found
            found.warnings += (error.message for error in errors)
            yield _joined(found, answers)
        else:
            yield next(own)


def _joined(status: Status, others: Mapping[str, Status]) -> Status:
    for host, found in others.items():
        status.hosts[host] = found.driver
        status.warnings += (f"{host}: {warning}" for warning in found.warnings)
        for name in ("gpus", "running", "queued", "searches"):
            getattr(status, name).extend(replace(each, host=host) for each in getattr(found, name))
    return status


@remote_callable
def _status_here() -> Status:
    return next(_statuses_here())


def _statuses_here() -> Iterator[Status]:
    settings, machine = load_settings(), get_machine()
    while True:
        own, warnings = _own_jobs(settings)
        try:
            found = machine.status(settings)
        except LaunchError as error:
            # A cluster's login node needs no engine.
            if "slurm" not in {settings.backend, *(record.backend for record in own)}:
                raise
            logger.info("showing only the jobs on Slurm: %s", error)
            found = Status()
        if found.warnings:  # The driver may have taken most of a minute to fail.
            own, warnings = _own_jobs(settings)
        found.warnings += warnings
        _add_own_jobs(found, own, History(settings.state_dir))
        yield found


def _own_jobs(settings: Settings) -> tuple[list[Record], list[str]]:
    """Return the caller's active jobs, and warnings. Without the history, the host can still be shown."""
    try:
        results = reconcile_all(settings)
    except LaunchError as error:
        return [], [f"{error.message}. {error.hint}"]
    doubts = [f"{job.name} ({job.id}) may be out of date: {error.message}" for job, error in results if error]
    return [job for job, _ in results if job.active], doubts


def _add_own_jobs(status: Status, own: Sequence[Record], history: History) -> None:
    """Add the figures of the caller's running jobs, and the jobs that have neither a container nor a ticket."""
    by_id = {record.id: record for record in own}
    for at, job in enumerate(status.running):
        if root_of(job.id) in by_id:
            with suppress_and_log(f"read the record of {job.id}", LaunchError):
                status.running[at] = _with_figures(job, by_id.get(job.id) or history.get(job.id))
    running, places = {job.id for job in status.running}, {job.id: at for at, job in enumerate(status.queued)}
    for record in own:
        waiting, held = _count_waiting(record, history)
        if record.id in places and held:
            row = status.queued[places[record.id]]
            status.queued[places[record.id]] = replace(row, runs=waiting, reason=f"{row.reason}; {held} of them held")
        elif waiting and record.id not in running and record.id not in places:
            status.queued.append(_queued(record, waiting, is_held=held == waiting))
        if record.state == "running" and record.backend != "docker":
            status.running.append(_on_cluster(record))
        if record.best:
            status.searches.append(SearchStatus(record.id, record.name, record.job.objective, record.best))


def _with_figures(job: RunningJob, record: Record) -> RunningJob:
    ends_by = record.ends_by if record.started_at else job.ends_by
    return replace(job, metrics=record.metrics, ports=record.ports, ends_by=ends_by)


def _count_waiting(record: Record, history: History) -> tuple[int, int]:
    """Return how many of a job's runs wait, and how many of those are held."""
    if record.is_sweep:
        with suppress_and_log(f"count the runs of {record.id}", LaunchError):
            return history.count_waiting(record.id)
    return int(record.state == "queued"), int(record.phase is Phase.HELD)


def _queued(record: Record, runs: int, is_held: bool) -> QueuedJob:
    waits_for = record.waiting_for
    if record.state == "running" and not waits_for:
        waits_for = "Slurm" if record.backend == "slurm" else "its own runs"
    demand = record.recovery and record.recovery.demand
    return QueuedJob(
        id=record.id,
        name=record.name,
        user=record.user,
        since=record.submitted_at,
        reason=f"waiting for {waits_for}" if waits_for else "starting",
        needs=str(demand or ""),
        runs=runs,
        priority=record.job.priority,
        preemptible=record.job.preemptible,
        phase="held" if is_held else "preparing" if record.phase is Phase.PREPARING else "queued",
    )


def _on_cluster(record: Record) -> RunningJob:
    since, ends_by = record.started_at or record.submitted_at, None if record.is_sweep else record.ends_by
    return RunningJob(
        record.id, record.name, record.user, since, backend=record.backend, metrics=record.metrics, ends_by=ends_by
    )
