"""Turns a submission into jobs in Slurm's queue, or into the scripts that would make them."""

import shlex
import shutil
from collections.abc import Mapping, Sequence

from launcher.backends.slurm import cluster, images, script, unsupported
from launcher.backends.slurm.spool import BatchJob, ContainerTool, job_name
from launcher.backends.slurm.srun import Rendezvous, SrunRequest, plan_for, request_for, variables_of_env_files
from launcher.errors import Exit, LaunchError, folder_error, suppress_and_log
from launcher.host.files import remove_tree
from launcher.job.env_file import read_for_run
from launcher.plan.cache import use_prepared
from launcher.plan.folders import create_folders
from launcher.runs.events import Failed, Prepared
from launcher.runs.log import Stream
from launcher.runs.record import Record
from launcher.runs.store import History
from launcher.runs.submission import Preview, Submission, draft_record, first_record, skip_error, submission_warnings
from launcher.runs.transitions import advance
from launcher.values import replace

_NO_RUNTIME = "found neither pyxis nor Apptainer here"


def submit(submission: Submission, earlier: Sequence[Record], secrets: Mapping[str, str]) -> None:
    """Record a job and hand it to sbatch. `earlier` holds the jobs of `--after`. A refused job leaves nothing."""
    unsupported.check(submission)
    runtime = images.tool_for(submission.job)
    if not shutil.which("sbatch") or runtime is None:
        message = _NO_RUNTIME if shutil.which("sbatch") else "this machine has no sbatch"
        hint = "Use a login node of the cluster, and load Apptainer's module or set slurm.runtime."
        raise LaunchError(Exit.UNAVAILABLE, "cluster", message, hint)
    try:
        # Whatever must go before the runs is a Slurm job too, so they are queued from the start.
        draft = replace(advance(draft_record(submission), Prepared()), warnings=tuple(_warnings(submission)))
        record = first_record(submission, draft)
        batch_job = _batch_job(submission, record, runtime)
        if record.job.env_file:
            batch_job = replace(batch_job, env_files_digest=read_for_run(record.job).digest(record.id))
        images.require(images.image_for(batch_job))
        create_folders(_request(batch_job).plan)
        batch_job.spool.create(batch_job)
        with batch_job.spool.history_lock():
            _enqueue(batch_job, record, earlier, secrets)
    except BaseException as error:
        remove_tree(submission.folder.path)
        if isinstance(error, OSError):
            raise folder_error(error) from None
        raise


def _enqueue(batch_job: BatchJob, record: Record, earlier: Sequence[Record], secrets: Mapping[str, str]) -> None:
    """Save the record and then call sbatch, so that whatever kills us, Slurm has no job that the history lacks."""
    history, log = History(batch_job.spool.state_dir), batch_job.spool.log(record.id)
    for warning in record.warnings:
        log.say(warning, Stream.WARNING)
    log.say(f"submitting {job_name(record)} to Slurm; while it waits, `launch status` says why")
    log.close()
    try:
        history.save(record.self_and_runs)
        if error := skip_error(earlier):
            batch_job.spool.end(*(advance(run, Failed(error)) for run in batch_job.runs()))
            return
        after = _slurm_ids(earlier)
        if batch_job.with_setup:
            after = [cluster.sbatch(_setup_script(batch_job, after), secrets)]
        slurm_id = cluster.sbatch(_main_script(batch_job, after), secrets)
        runs = [replace(run, slurm_id=f"{slurm_id}_{run.number}") for run in record.runs or ()]
        history.save([replace(record, slurm_id=slurm_id), *runs])
    except BaseException:
        with suppress_and_log("take the job out of Slurm's queue", LaunchError):
            cluster.scancel(f"--name={job_name(record)}")
        history.forget(record.id)
        raise


def preview(submission: Submission, earlier: Sequence[Record]) -> Preview:
    """Return the script that `submit` would hand to sbatch."""
    unsupported.check(submission)
    job, runtime = submission.job, images.tool_for(submission.job)
    batch_job = _batch_job(submission, draft_record(submission), runtime or "pyxis")
    images.require(images.image_for(batch_job))
    after = _slurm_ids(earlier)
    notes = [
        runtime is None and f"{_NO_RUNTIME}; this is the script for pyxis",
        batch_job.with_setup
        and f"a run would first submit SETUP_JOB, which holds no GPU:\n{_setup_script(batch_job, after)}",
    ]
    request = _request(batch_job)
    return Preview(
        image=job.image,
        command=request.plan.command,
        env=request.env,
        script=_main_script(batch_job, ["SETUP_JOB"] if batch_job.with_setup else after),
        warnings=(*_warnings(submission), *(note.strip() for note in notes if note)),
    )


def _batch_job(submission: Submission, record: Record, runtime: ContainerTool) -> BatchJob:
    batch_job = BatchJob(submission, replace(record, runs=record.runs and ()), runtime, with_setup=True)
    job, image, data_dir = submission.job, images.image_for(batch_job), submission.settings.data_dir
    ready = image.file.exists() and use_prepared(job, image.identity, data_dir, job.code, submission.folder.recipe)
    return replace(batch_job, with_setup=not ready)


def _request(batch_job: BatchJob) -> SrunRequest:
    """Build the first run's request, as far as it is known before there is an allocation."""
    image = images.image_for(batch_job)
    if image.file.exists():
        with suppress_and_log("inspect the image", LaunchError):
            image = images.inspected(image)
    (run,) = batch_job.runs(*batch_job.submission.runs[:1])
    plan = plan_for(run, batch_job.submission.settings, image, Rendezvous())
    return request_for(run, plan, image, Rendezvous(), variables_of_env_files(batch_job, image))


def _setup_script(batch_job: BatchJob, after: Sequence[str]) -> str:
    image = images.image_for(batch_job)
    notes = [] if image.file.exists() else [f"Converts the image: {shlex.join(images.conversion(image, image.file))}"]
    if batch_job.record.job.prepare:
        notes.append("Runs `prepare`.")
    return script.for_setup(batch_job, after, notes)


def _main_script(batch_job: BatchJob, after: Sequence[str]) -> str:
    which = " (for the first run; each has its own values)" if batch_job.submission.runs else ""
    intro = f"Checks each node against {batch_job.record.job.image}, then runs, logs and records this{which}:"
    return script.for_runs(batch_job, after, [intro, str(_request(batch_job))])


def _slurm_ids(earlier: Sequence[Record]) -> list[str]:
    """Return the ids to depend on. The controller refuses a job that it has forgotten."""
    return [other.slurm_id for other in earlier if other.active and other.slurm_id]


def _warnings(submission: Submission) -> list[str]:
    job = submission.job
    found = submission_warnings(submission, script.gpus_per_node(job))
    if job.gpus.memory_mib and not job.gpus.exclusive:
        found.append("gpus.memory: Slurm hands out whole GPUs, so the job shares none")
    return found
