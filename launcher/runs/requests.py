"""What an owner can ask of a job that has been submitted, whichever back end has it."""

from typing import Literal

from msgspec import Struct

from launcher.errors import Exit, LaunchError, usage_error
from launcher.job import Job
from launcher.runs.events import Held, StopRequested
from launcher.runs.record import WAITING_PHASES, HoldReason, Phase, Record, StopReason
from launcher.values import replace

Action = Literal["cancel", "hold", "release", "update", "suspend", "resume"]

HELD_BY_USER = Held(HoldReason.USER, "`launch release`: it is held")
RESOURCES = {
    **{key: key for key in ("gpus", "cpus", "timeout", "idle_timeout", "stop_grace", "retries", "priority")},
    "ram": "ram_mib",
    "preemptible": "preemptible",
    "parallel": "parallel",
    "slurm": "slurm",
}
"""The keys that can change for any run that waits, with their fields of `Job`."""
CONTENTS = {
    key: key for key in ("command", "env", "workdir", "mounts", "data_at", "metrics", "objective", "ports", "notify")
}
"""Those that can change only for a whole job that has not begun, so that a sweep's runs stay comparable."""


class Request(Struct, frozen=True):
    """One request about a job, a sweep or one of its runs. Carrying it out twice does no harm."""

    action: Action
    run_id: str
    job: Job | None = None
    """For an update: the job as it is to be."""
    keys: tuple[str, ...] = ()
    """For an update: the keys that it sets."""
    stop: StopRequested | None = None
    """For a cancel: why, since when, and whether it allows no grace."""
    note: str = ""
    """For a cancel: a warning for the job's record, which says who has asked."""

    @classmethod
    def to_cancel(cls, run_id: str, reason: StopReason, at: float, force: bool = False, note: str = "") -> "Request":
        """Return a request to cancel."""
        return cls("cancel", run_id, stop=StopRequested(reason, at, force), note=note)

    def updated(self, job: Job) -> Job:
        """Return a job or one of its runs with the keys of this update."""
        fields = [(RESOURCES | CONTENTS)[key] for key in self.keys]
        return replace(job, **{field: getattr(self.job, field) for field in fields})


def affected(request: Request, target: Record) -> list[Record]:
    """Return the runs of a job or a sweep that a change is for. Raise if there is none."""
    runs, label = target.runs_or_self, f"{target.name} ({target.id})"
    if not target.active:
        hint = f"`launch rerun {target.id}` runs it again."
        raise LaunchError(Exit.USAGE, "ended", f"{label} has ended: {target.state}", hint)
    if request.action in ("hold", "update"):
        found = [run for run in runs if run.phase in WAITING_PHASES]
    elif request.action == "release":
        found = [run for run in runs if run.active and (target.is_sweep or run.phase is not Phase.SUSPENDED)]
    else:
        found = [run for run in runs if run.phase in (Phase.RUNNING, Phase.SUSPENDED)]
    if not found:
        what = "waits" if request.action in ("hold", "update") else "runs"
        message = (
            f"no run of {label} {what}" if target.is_sweep else f"cannot {request.action} {label}: it is {target.phase}"
        )
        raise LaunchError(Exit.USAGE, "wrong_phase", message, _hint_for_wrong_phase(request.action, target))
    _check_keys(request, target)
    return found


def resubmit_hint(job_id: str) -> str:
    """Say how to get a change that `launch update` cannot make."""
    return f"To submit it again with the change: `launch cancel {job_id}; launch rerun {job_id} --set KEY=VALUE`."


def _hint_for_wrong_phase(action: Action, target: Record) -> str:
    if action == "update":
        return f"Only a job that waits can be updated. {resubmit_hint(target.id)}"
    if target.phase is Phase.SUSPENDED:
        return f"`launch resume {target.id}` lets it go on."
    if target.phase is Phase.HELD:
        return f"`launch release {target.id}` lets it go on."
    if action == "hold":
        return f"`launch suspend {target.id}` frees a running job's GPUs."
    if action == "suspend" and target.phase in WAITING_PHASES:
        return f"`launch hold {target.id}` keeps it from starting."
    return "`launch status` shows how it stands."


def _check_keys(request: Request, target: Record) -> None:
    has_begun = target.sweep or any(run.attempts for run in target.runs_or_self)
    for key in request.keys:
        if (key in CONTENTS and has_begun) or (key == "parallel" and target.sweep):
            why = "only for a whole sweep" if target.sweep else "only before the first run starts"
            raise usage_error(f"`{key}` can change {why}", resubmit_hint(target.id))
