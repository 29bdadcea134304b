"""The processes that a batch script starts on the allocation: one sets a job up, and one runs each run."""

import os
import time
from collections.abc import Callable

from msgspec import Struct

from launcher.backends.slurm import images
from launcher.backends.slurm.attempts import SlurmAttempts, refuse_if_not_started
from launcher.backends.slurm.spool import SETUP, BatchJob, SpoolDir
from launcher.backends.slurm.srun import Rendezvous, on_one_cpu_node, plan_for, request_for, variables_of_env_files
from launcher.backends.slurm.steps import StepRunner, StoppedError
from launcher.errors import LaunchError, as_launch_error
from launcher.job import Job
from launcher.plan.cache import prepare_once
from launcher.runs.events import Event, Failed, Lost, StopRequested
from launcher.runs.files.job_files import JobFiles
from launcher.runs.log import Stream
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record, StopReason
from launcher.runs.transitions import advance
from launcher.scheduling import fail_fast
from launcher.values import replace


class _Interruption(Struct, frozen=True):
    """What has cut a process's work short, as events that finish a run."""

    events: list[Event]
    warning: str | None = None

    def finish(self, run: Record) -> Record:
        return advance(run.with_warning(self.warning) if self.warning else run, *self.events)


def run(spool: SpoolDir) -> int:
    """Check, start, log and record one run. Return its exit code, for the jobs that depend on it."""
    batch_job = spool.batch_job()
    numbers = [int(os.environ["SLURM_ARRAY_TASK_ID"])] if batch_job.submission.runs else []
    record = spool.updated(*batch_job.runs(*numbers))
    steps = StepRunner(batch_job, record)
    attempts = SlurmAttempts(batch_job, steps, replace(record, slurm_id=steps.slurm_id))

    def work() -> None:
        if error := batch_job.wait_error() or _reason_to_skip(batch_job):
            raise error
        attempts.run()

    interruption = _carry_out(work, steps, spool, record.id)
    record = interruption.finish(attempts.record) if interruption else attempts.record
    spool.end(record)
    return record.exit_code or 0


def set_up(spool: SpoolDir) -> int:
    """Convert the image and run `prepare`, without a GPU. A failure ends the runs, which Slurm then never starts."""
    batch_job = spool.batch_job()
    job, settings = batch_job.record.job, batch_job.submission.settings
    log, steps = spool.log(spool.id, job.log_limit_mib), StepRunner(batch_job, batch_job.record)
    image = images.image_for(batch_job)
    files = JobFiles(batch_job.record, spool.state_dir)

    def prepare(step: Job, key: str) -> tuple[int, str]:
        record = replace(batch_job.record, id=f"prepare-{key}", job=on_one_cpu_node(step))
        peers, contents = Rendezvous("127.0.0.1", "0"), images.inspect(image)
        with files.step(plan_for(record, settings, image, peers), contents.env) as plan:
            request = request_for(record, plan, image, contents, peers, variables_of_env_files(batch_job, image))
            # Stdout is the job's alone.
            result = steps.run(
                request.srun(),
                lambda _, data: log.write(Stream.STDERR, data),
                request.srun_env(),
                secrets=request.secrets,
            )
            refuse_if_not_started(result, plan)
        return result.code, result.output

    def work() -> None:
        images.obtain(image, steps.run, log.say)
        if job.prepare:
            with files.code_folder() as code_dir:
                recipe_file = batch_job.submission.folder.recipe
                prepare_once(job, image.identity, settings.data_dir, code_dir, recipe_file, prepare, log.say)

    if interruption := _carry_out(work, steps, spool, spool.id):
        spool.end(*map(interruption.finish, batch_job.runs()))
        return 1
    spool.put(f"{SETUP}.ended", True)
    return 0


def _reason_to_skip(batch_job: BatchJob) -> LaunchError | None:
    """Reading ends at the first success, so the tasks of a large array do not each read all the others."""
    job, runs = batch_job.record.job, []
    for other in filter(None, map(batch_job.spool.latest, batch_job.run_ids if job.fail_fast else ())):
        if other.state == "succeeded":
            return None
        runs.append(other)
    return fail_fast.reason_to_skip(job, runs, time.time())


def _carry_out(work: Callable[[], None], steps: StepRunner, spool: SpoolDir, run_id: str) -> _Interruption | None:
    try:
        try:
            steps.listen()
            work()
        finally:
            steps.ignore_signals()
    except StoppedError:
        return _why_stopped(steps, spool, run_id)
    except Exception as error:
        debug_log = RunFolder(spool.state_dir, spool.id).debug_log
        return _Interruption([Failed(as_launch_error(error, debug_log))])
    return None


def _why_stopped(steps: StepRunner, spool: SpoolDir, run_id: str) -> _Interruption:
    spool.names()  # Makes NFS look again for the request to cancel.
    ended = Lost("its step was stopped")
    if requests := spool.stop_requests(run_id):
        return _Interruption([*requests, ended])
    entry = steps.entry()
    if entry and (entry.state == "TIMEOUT" or entry.reason == "TimeLimit"):
        reason, why = StopReason.TIME_LIMIT, "its time limit is up"
    else:
        reason, why = StopReason.CANCELLED, "it was cancelled or preempted"
    return _Interruption([StopRequested(reason, at=0.0), ended], f"Slurm ended the job: {why}")
