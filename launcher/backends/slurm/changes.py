"""Holds, releases and updates jobs that wait in Slurm's queue, through `scontrol`."""

from collections.abc import Iterable, Iterator, Sequence

from launcher.backends.slurm import cluster, script, unsupported
from launcher.backends.slurm.cluster import QueueEntry
from launcher.backends.slurm.spool import SpoolDir
from launcher.errors import Exit, LaunchError, folder_error, suppress_and_log, usage_error
from launcher.job import Job
from launcher.runs.record import Record
from launcher.runs.requests import Request, affected, resubmit_hint
from launcher.runs.store import History
from launcher.settings import Settings
from launcher.values import replace

_PLACES = {"partition": "Partition", "qos": "QOS", "constraint": "Features", "account": "Account"}


def carry_out(change: Request, target: Record, settings: Settings) -> None:
    """Ask the controller for a change. The caller then has the history follow."""
    if change.action in ("suspend", "resume"):
        hint = "There, only the cluster's admin can: `scontrol suspend`."
        raise usage_error(f"{change.action} cannot be honoured on Slurm", hint)
    runs = {run.slurm_id: run for run in affected(change, target)}
    pending = [each for each in cluster.own_jobs() if each.id in runs and each.state == "PENDING"]
    if change.action == "release":
        _release([runs[each.id] for each in pending if each.is_held])
    elif not pending:
        message = f"cannot {change.action} {target.name} ({target.id}): Slurm has started it"
        raise LaunchError(Exit.USAGE, "wrong_phase", message, "Only a job that waits can be held or updated.")
    elif change.action == "hold":  # After an admin's plain `hold`, the job's owner could not release it.
        cluster.call(["scontrol", "uhold", _as_one_id(each.id for each in pending)])
    else:
        _update(change, target, pending, SpoolDir(settings.state_dir, target.root))


def _release(runs: Sequence[Record]) -> None:
    for priority in {run.job.priority for run in runs}:
        slurm_id = _as_one_id(run.slurm_id or "" for run in runs if run.job.priority == priority)
        cluster.call(["scontrol", "release", slurm_id])
        with suppress_and_log("set the priority of a released job, which may have started", LaunchError):
            _set(slurm_id, f"Nice={-priority}")


def _update(change: Request, target: Record, pending: Sequence[QueueEntry], spool: SpoolDir) -> None:
    job, history = change.updated(target.job), History(spool.state_dir)
    unsupported.check(replace(spool.batch_job().submission, job=job))
    _refuse_new_shape(target, job)
    try:
        with spool.history_lock():
            file = spool.add_update(change)  # First, since the job may start at any moment.
            try:
                _tell_controller(change, job, target, pending)
            except LaunchError:
                file.unlink()
                raise
            changed_ids = {target.slurm_id, *(each.id for each in pending)}
            changed = [each for each in history.get(target.id).self_and_runs if each.slurm_id in changed_ids]
            history.save(replace(each, job=change.updated(each.job)) for each in changed)
    except OSError as error:
        raise folder_error(error) from None


def _tell_controller(change: Request, job: Job, target: Record, pending: Sequence[QueueEntry]) -> None:
    if "parallel" in change.keys and target.is_sweep:
        _set(target.slurm_id or "", f"ArrayTaskThrottle={job.parallel or 0}")
    if fields := list(_fields(change, job)):
        _set(_as_one_id(each.id for each in pending), *fields)
    # A new nice value would end a hold, so a held job gets it when it is released.
    if "priority" in change.keys and (queued := [each.id for each in pending if not each.is_held]):
        _set(_as_one_id(queued), f"Nice={-job.priority}")


def _set(slurm_id: str, *fields: str) -> None:
    cluster.call(["scontrol", "update", f"JobId={slurm_id}", *fields])


def _refuse_new_shape(target: Record, after: Job) -> None:
    before = target.job
    differences = {
        "gpus": before.gpus != after.gpus,
        "cpus": before.cpus != after.cpus,
        "ram": before.ram_mib and not after.ram_mib,
        "timeout": before.timeout and not after.timeout,
        "slurm": any(
            vars(before.slurm)[key] != new and not (new and key in _PLACES) for key, new in vars(after.slurm).items()
        ),
    }
    if key := next((key for key, differs in differences.items() if differs), None):
        raise unsupported.refusal(
            after, f"this change of {key}", "the job's request is fixed by now", resubmit_hint(target.id)
        )


def _fields(change: Request, job: Job) -> Iterator[str]:
    """Yield the arguments of `scontrol update`. The other keys matter only to our own process on the allocation."""
    if {"timeout", "retries"} & set(change.keys) and job.timeout:
        yield f"TimeLimit={script.minutes(job)}"
    if "ram" in change.keys and job.ram_mib:
        yield f"MinMemoryNode={job.ram_mib}"
    if "slurm" in change.keys:
        yield from (f"{field}={value}" for key, field in _PLACES.items() if (value := getattr(job.slurm, key)))


def _as_one_id(slurm_ids: Iterable[str]) -> str:
    """Name a job, or some tasks of one array as in 12_[1-3,7]."""
    parts = [each.partition("_") for each in slurm_ids]
    tasks = sorted(int(task) for _, _, task in parts if task)
    return f"{parts[0][0]}_[{script.ranges(tasks)}]" if tasks else parts[0][0]
