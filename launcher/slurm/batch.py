"""The process that the script starts on the allocation: it checks, starts, logs and records one run."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from launcher.diagnosis import Evidence, diagnose
from launcher.errors import Exit, LaunchError, folder_error
from launcher.job import Job
from launcher.plan.cache import prepare_once
from launcher.runs import outcome
from launcher.runs.log import Stream
from launcher.runs.record import Finding, Record
from launcher.slurm import images
from launcher.slurm.attempts import Attempts, refuse_if_not_started
from launcher.slurm.mailbox import SETUP, Mailbox
from launcher.slurm.patience import overdue
from launcher.slurm.request import Meeting, on_one_cpu_node, request_for
from launcher.slurm.steps import Steps, Stopped


class _Stop(NamedTuple):
    code: int
    warnings: tuple[str, ...] = ()


def run(mailbox: Mailbox) -> int:
    """The exit code is the run's, for the jobs that depend on it."""
    order = mailbox.order()
    (record,) = order.runs(int(os.environ["SLURM_ARRAY_TASK_ID"])) if order.submission.runs else order.runs()
    steps = Steps(order, record.id)
    attempts = Attempts(order, steps, replace(record, slurm_id=steps.slurm_id))

    def work() -> None:
        if error := overdue(order, time.time()):
            raise error
        attempts.run()

    cut = _carry_out(work, steps, mailbox, record.id)
    record = _cut_short(attempts.record, cut) if cut else attempts.record
    mailbox.end(record)
    return record.exit_code or 0


def set_up(mailbox: Mailbox) -> int:
    """What needs no GPU. If it fails, it ends the runs, which Slurm then never starts."""
    order = mailbox.order()
    job, settings, log = order.record.job, order.submission.settings, mailbox.log(mailbox.id)
    steps = Steps(order, mailbox.id)
    image = images.image_for(job.image, job, order.runtime, settings.data_dir)
    finding = None

    def prepare(step: Job, key: str) -> int:
        nonlocal finding
        record = replace(order.record, id=f"prepare-{key}", job=on_one_cpu_node(step))
        request = request_for(record, settings, image, images.inspect(image), Meeting("127.0.0.1", "0"), 1)
        request.plan.create_folders()
        # Stdout is the job's alone.
        ending = steps.run(request.srun(), lambda _, data: log.write(Stream.STDERR, data), request.srun_env())
        refuse_if_not_started(ending)
        found = diagnose(Evidence(output=ending.output, exit_code=ending.code, data_dir=settings.data_dir))
        finding = Finding(found.cause, found.hint) if found else None
        return ending.code

    def work() -> None:
        images.obtain(image, steps.run, log.say)
        if job.prepare:
            prepare_once(job.prepare, job, image.identity, settings.data_dir, prepare, log.say)

    if cut := _carry_out(work, steps, mailbox, mailbox.id):
        mailbox.end(*(_cut_short(replace(record, diagnosis=finding), cut) for record in order.runs()))
        return 1
    mailbox.put(f"{SETUP}.ended", True)
    return 0


def _carry_out(work: Callable[[], None], steps: Steps, mailbox: Mailbox, run_id: str) -> _Stop | LaunchError | None:
    """What cut the work short, if anything did."""
    try:
        try:
            steps.listen()
            work()
        finally:
            steps.ignore_signals()
    except Stopped:
        mailbox.names()
        if code := mailbox.stop_code(run_id):
            return _Stop(code)
        entry = steps.entry()
        if entry and (entry.state == "TIMEOUT" or entry.reason == "TimeLimit"):
            return _Stop(Exit.TIME_LIMIT, ("Slurm ended the job: its time limit is up",))
        return _Stop(Exit.TERMINATED, ("Slurm ended the job: it was cancelled or preempted",))
    except (LaunchError, OSError) as error:
        return folder_error(error)
    return None


def _cut_short(record: Record, cut: _Stop | LaunchError) -> Record:
    if isinstance(cut, LaunchError):
        return outcome.refused(record, cut)
    return outcome.stopped(replace(record, warnings=record.warnings + cut.warnings), cut.code)
