"""The processes that a batch script starts on the allocation: one sets a job up, and one runs each run."""

import os
import time
from collections.abc import Sequence

from launcher.backends.slurm import images
from launcher.backends.slurm.attempts import SlurmAttempts, refuse_if_not_started
from launcher.backends.slurm.spool import SETUP, BatchJob, SpoolDir
from launcher.backends.slurm.srun import Rendezvous, on_one_cpu_node, plan_for, request_for, variables_of_env_files
from launcher.backends.slurm.steps import StepRunner, StoppedError
from launcher.errors import LaunchError, as_launch_error
from launcher.job import Job
from launcher.plan.cache import prepare_once
from launcher.runs.events import Failed, Lost, StopRequested
from launcher.runs.files.job_files import JobFiles
from launcher.runs.log import Stream
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record, StopReason
from launcher.runs.transitions import advance
from launcher.scheduling import fail_fast
from launcher.values import replace


def run(spool: SpoolDir) -> int:
    """Check, start, log and record one run. Return its exit code, for the jobs that depend on it."""
    batch_job = spool.batch_job()
    numbers = [int(os.environ["SLURM_ARRAY_TASK_ID"])] if batch_job.submission.runs else []
    record = spool.updated(*batch_job.runs(*numbers))
    steps = StepRunner(batch_job, record)
    attempts = SlurmAttempts(batch_job, steps, replace(record, slurm_id=steps.slurm_id))
    try:
        with steps.stoppable():
            if error := batch_job.wait_error() or _reason_to_skip(batch_job):
                raise error
            attempts.run()
        record = attempts.record
    except Exception as error:
        (record,) = _finish([attempts.record], error, steps, spool)
    spool.end(record)
    return record.exit_code or 0


def set_up(spool: SpoolDir) -> int:
    """Convert the image and run `prepare`, without a GPU. A failure ends the runs, which Slurm then never starts."""
    batch_job = spool.batch_job()
    job, settings = batch_job.record.job, batch_job.submission.settings
    log, steps = spool.log(spool.id, job.log_limit_mib), StepRunner(batch_job, batch_job.record)
    image = images.image_for(batch_job)
    files = JobFiles(batch_job.record, spool.state_dir)

    def to_stderr(_: Stream, data: bytes) -> None:  # Stdout is the job's alone.
        log.write(Stream.STDERR, data)

    def prepare(step: Job, key: str) -> tuple[int, str]:
        record = replace(batch_job.record, id=f"prepare-{key}", job=on_one_cpu_node(step))
        peers, known = Rendezvous("127.0.0.1", "0"), images.inspected(image)
        with files.step(plan_for(record, settings, known, peers), known.env) as plan:
            request = request_for(record, plan, known, peers, variables_of_env_files(batch_job, known))
            result = steps.run(request.srun(), to_stderr, request.srun_env(), secrets=request.secrets)
            refuse_if_not_started(result, plan)
        return result.code, result.output

    try:
        with steps.stoppable():
            images.obtain(image, steps.run, log.say)
            if job.prepare:
                with files.code_folder() as code_dir:
                    recipe_file = batch_job.submission.folder.recipe
                    prepare_once(job, image.identity, settings.data_dir, code_dir, recipe_file, prepare, log.say)
    except Exception as error:
        spool.end(*_finish(batch_job.runs(), error, steps, spool))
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


def _finish(runs: Sequence[Record], error: Exception, steps: StepRunner, spool: SpoolDir) -> list[Record]:
    """Return the final records of runs whose work an exception has cut short."""
    if not isinstance(error, StoppedError):
        failed = Failed(as_launch_error(error, RunFolder(spool.state_dir, spool.id).debug_log))
        return [advance(run, failed) for run in runs]
    spool.names()  # Makes NFS look again for the request to cancel.
    if not (requests := spool.stop_requests(steps.run_id)):
        entry = steps.entry()
        if entry and (entry.state == "TIMEOUT" or entry.reason == "TimeLimit"):
            reason, why = StopReason.TIME_LIMIT, "its time limit is up"
        else:
            reason, why = StopReason.CANCELLED, "it was cancelled or preempted"
        requests = [StopRequested(reason, at=0.0)]
        runs = [run.with_warning(f"Slurm ended the job: {why}") for run in runs]
    return [advance(run, *requests, Lost("its step was stopped")) for run in runs]
