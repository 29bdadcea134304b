"""Sets up a supervisor for a new job, or for one that has lost its supervisor. All of this may block."""

import os
import time
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from msgspec import Struct

from launcher.backends.local.admission import Admission, admit, gpu_reader_for, queue_warnings, ticket_for
from launcher.backends.local.link import Takeover
from launcher.backends.local.lock import SupervisorLock
from launcher.errors import Exit, LaunchError, logger, suppress_and_log
from launcher.host.files import remove_tree
from launcher.host.identity import boot_id
from launcher.job import Job
from launcher.runs.log import Stream
from launcher.runs.paths import RunFolder
from launcher.runs.record import EngineIdentity, Record, RecoveryInfo
from launcher.runs.store import History, unreadable
from launcher.runs.submission import Submission, draft_record, first_record, submission_warnings
from launcher.runtime.docker import Runtime
from launcher.scheduling.allocator import Allocator, busy_error
from launcher.scheduling.watcher import Watcher
from launcher.supervisor.job import Supervisor
from launcher.supervisor.recovery import TakeoverState, hold_for
from launcher.supervisor.terminal import Session
from launcher.supervisor.workspace import Workspace
from launcher.values import replace

if TYPE_CHECKING:
    from launcher.job.env_file import FileVariables

_AFTER_A_WAIT = (
    *("launcher.images.job_image", "launcher.images.store", "packaging.requirements", "pathspec"),
    *("launcher.runtime.docker.build", "launcher.runtime.docker.sdk"),
)


class ProcessParts(Struct, frozen=True):
    """The parts of a supervisor's process that are there before it has a job."""

    lock: SupervisorLock
    on_output: Callable[[], None]
    is_cancelled: Callable[[], bool]


def for_new_job(submission: Submission, process: ProcessParts) -> Supervisor:
    """Admit and record a job, and return its supervisor. After a refusal, nothing of the job is left."""
    admission, allocator = admit(submission)
    from_files = _read_env_files(submission.job)
    try:
        process.lock.acquire()
        process.lock.reserve_space()
        record = _first_record(submission, admission, allocator, from_files)
        workspace = Workspace(record, submission.settings, process.lock, process.on_output, from_files)
        if submission.wait == 0 and not submission.after:
            _refuse_if_busy(record, admission, allocator, workspace)
        if process.is_cancelled():
            raise LaunchError(Exit.TERMINATED, "cancelled", "cancelled while the job was being submitted")
        workspace.save_new(record)
    except Exception:
        remove_tree(submission.folder.path)
        raise
    _import_what_comes_later(record)
    logger.info("accepted %s: it needs %s, in %s", record.id, admission.demand, admission.image_name)
    session = None if submission.terminal is None else Session(submission.terminal, submission.idle)
    supervisor = Supervisor(record, admission, workspace, allocator, Watcher(allocator), record.boot_id, session)
    for warning in record.warnings:
        supervisor.records.say(record.id, warning, Stream.WARNING)
    return supervisor


def for_takeover(takeover: Takeover, process: ProcessParts) -> Supervisor | None:
    """Return a supervisor for a job that has none, or None if the job needs none."""
    history = History(takeover.settings.state_dir)
    runtime = Runtime()
    _check_engine(history.get(takeover.id, with_runs=False), runtime.info.identity)
    if not process.lock.acquire() or (record := history.get(takeover.id)).supervisor_pid is None:
        return None
    run_count = record.recovery.run_count if record.recovery else history.count_records(record.id) - 1
    if len(record.runs or ()) < run_count:
        raise unreadable(record.id, "some of its runs are missing, or in a form that this version does not know")

    absent_for = time.time() - process.lock.last_heartbeat
    logger.info(
        "taking over %s, whose supervisor %s was last seen %.0fs ago", record.id, record.supervisor_pid, absent_for
    )
    from_files = None
    with suppress_and_log("read the job's env files", LaunchError):
        from_files = _read_env_files(record.job)
    hold = hold_for(
        record, absent_for, os.environ, takeover.release_held, from_files.digest(record.id) if from_files else None
    )
    found = TakeoverState(runtime.containers(record.user), hold, takeover.tied)
    settings = replace(
        record.recovery.settings if record.recovery else takeover.settings, state_dir=takeover.settings.state_dir
    )
    workspace = Workspace(record, settings, process.lock, process.on_output, from_files)
    record = replace(record, supervisor_pid=os.getpid())
    workspace.save([record], record)
    if takeover.release_held:
        RunFolder(settings.state_dir, record.id).crashes.unlink(missing_ok=True)
    process.lock.reserve_space()
    _import_what_comes_later(record)
    allocator = Allocator.on(runtime, gpu_reader_for(record.job), settings)
    return Supervisor(record, found, workspace, allocator, Watcher(allocator), boot_id())


def _import_what_comes_later(record: Record) -> None:
    """Load what most jobs never need, if this one will: by then, the package may have been upgraded or removed."""
    if isinstance(record.job.metrics, dict):
        import_module("re2")
    if record.job.prune or record.job.search == "tpe":
        import_module("launcher.scheduling.study")
    for name in (
        _AFTER_A_WAIT if record.after and (record.job.pip or record.job.build or not record.image_digest) else ()
    ):
        import_module(name)


def _read_env_files(job: Job) -> "FileVariables | None":
    if not job.env_file:
        return None
    from launcher.job.env_file import read_for_run

    return read_for_run(job)


def _first_record(
    submission: Submission,
    admission: Admission,
    allocator: Allocator,
    from_files: "FileVariables | None",
) -> Record:
    draft = replace(
        draft_record(submission),
        image=admission.image_name,
        image_digest=admission.image.digest if admission.image else None,
        cpu_fallback=admission.cpu_fallback,
        driver=admission.host.driver,
        engine=allocator.runtime.info.identity,
        boot_id=boot_id(),
    )
    warnings = [
        *submission_warnings(submission, admission.demand.count),
        *admission.warnings(),
        *queue_warnings(allocator),
    ]
    saved = RecoveryInfo(
        submission.settings,
        admission.demand,
        wait=submission.wait,
        skip_compat=submission.skip_compat,
        tied=submission.tied,
        visible_devices=admission.visible_devices,
        run_count=len(submission.runs),
        env_files_digest=from_files.digest(submission.id) if from_files else None,
    )
    # These are the root's alone, so they are not in the draft, which a sweep's runs copy.
    record = first_record(submission, draft)
    return replace(record, supervisor_pid=os.getpid(), recovery=saved, warnings=tuple(dict.fromkeys(warnings)))


def _refuse_if_busy(record: Record, admission: Admission, allocator: Allocator, workspace: Workspace) -> None:
    """Under --no-wait, refuse before a pull of many gigabytes, and before --detach has returned."""
    earlier = workspace.observations(record.job) if admission.shares_cards else []
    demand = admission.demand_given(record.job.parameters, earlier)
    occupancy = allocator.reconcile()
    decision = allocator.decide(ticket_for(record, demand), occupancy)
    if not decision.placements and not decision.awaited:
        raise busy_error(decision, occupancy, "now")


def _check_engine(record: Record, ours: EngineIdentity) -> None:
    """Refuse to judge a job by an engine that has never had its containers."""
    if record.engine and not record.engine.is_same_as(ours):
        message = f"it belongs to the engine at {record.engine.address}, not to the one at {ours.address}"
        raise LaunchError(Exit.UNAVAILABLE, "other_engine", message, f"Set DOCKER_HOST={record.engine.address}")
