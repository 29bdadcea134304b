"""Changes a job that has been submitted, whichever back end has it."""

import time
from collections.abc import Iterable, Sequence

from launcher.api.records import reconcile
from launcher.backends.registry import get_backend
from launcher.errors import usage_error
from launcher.job import Job
from launcher.job.keys import JOB
from launcher.runs.record import Phase, Record
from launcher.runs.requests import CONTENTS, RESOURCES, Action, Request, affected, resubmit_hint
from launcher.settings import Settings
from launcher.settings.load import load_settings
from launcher.timing import notice_if_slow

_RESTORE_TIMEOUT_S = 300.0
_POLL_S = 0.05


def change_job(run_id: str, settings: Settings, action: Action, overrides: Sequence[str] = ()) -> Record:
    """Carry out an action on a job, a sweep or a run, and return its record. `overrides` are those of an update."""
    record = reconcile(run_id, settings, with_runs=True)[0]
    change = Request(action, run_id)
    affected(change, record)
    if action == "update":
        change = Request(action, run_id, _updated_job(record, overrides), _keys_of(overrides))
        affected(change, record)
    get_backend(record.backend).change(record, settings, change)
    give_up = time.monotonic() + _RESTORE_TIMEOUT_S
    with notice_if_slow(f"{record.name} ({run_id}) to be restored"):
        while True:
            record = reconcile(run_id, settings, with_runs=True)[0]
            is_restoring = action == "resume" and any(map(_is_being_restored, record.runs_or_self))
            if not is_restoring or time.monotonic() > give_up:
                return record
            time.sleep(_POLL_S)


def _is_being_restored(run: Record) -> bool:
    is_to_go_on = run.suspension is not None and run.suspension.resumes and not run.waiting_for
    return is_to_go_on and run.phase in (Phase.SUSPENDED, Phase.STOPPING)


def _keys_of(overrides: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(override.partition("=")[0].partition(".")[0] for override in overrides))


def _updated_job(record: Record, overrides: Sequence[str]) -> Job:
    # Imported here: following a job needs neither the loader nor the plan.
    from launcher.job.load import with_overrides
    from launcher.plan import with_defaults

    if not overrides or not all(isinstance(each, str) for each in overrides):
        raise TypeError('an update takes strings, like update("priority=5")')
    for key in _keys_of(overrides):
        if (key in JOB.schema["properties"] and key not in RESOURCES | CONTENTS) or (
            record.job.session and key in ("command", "preemptible", "retries", "ports")
        ):
            hint = f"{resubmit_hint(record.id)}\nThese can change: {', '.join(RESOURCES | CONTENTS)}."
            raise usage_error(f"`{key}` cannot change once a job is submitted", hint)
    settings = load_settings()
    job = with_defaults(with_overrides(record.job, overrides), settings)
    return get_backend(record.backend).with_time_limit(job, settings) if "timeout" in _keys_of(overrides) else job
