"""From a submission to jobs in Slurm's queue, or to the scripts that would make them."""

import shlex
import shutil
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from launcher.errors import Exit, LaunchError, folder_error
from launcher.job.advice import file_warnings
from launcher.plan import code
from launcher.plan.advice import device_warnings
from launcher.plan.cache import is_prepared
from launcher.runs import outcome
from launcher.runs.log import Stream
from launcher.runs.record import Record
from launcher.runs.store import History
from launcher.runs.submission import Preview, Submission, draft_record, first_record
from launcher.slurm import cluster, images, limits, script, tie, tracking
from launcher.slurm.images import Contents, Image
from launcher.slurm.mailbox import Order, Runtime, job_name
from launcher.slurm.request import Meeting, Request, request_for
from launcher.slurm.script import Script

_NO_RUNTIME = "found neither pyxis nor Apptainer here"


def submit(submission: Submission, secrets: Mapping[str, str]) -> socket.socket | None:
    limits.check(submission)
    settings, runtime = submission.settings, images.runtime_for(submission.job)
    if not shutil.which("sbatch") or runtime is None:
        message = _NO_RUNTIME if shutil.which("sbatch") else "this machine has no sbatch"
        hint = "Use a login node of the cluster, and load Apptainer's module or set slurm.runtime."
        raise LaunchError(Exit.UNAVAILABLE, "cluster", message, hint)
    earlier = [tracking.current(other, settings, with_runs=False) for other in submission.after]
    revision = code.revision(submission.job.code)
    try:
        draft = replace(draft_record(submission), warnings=tuple(_warnings(submission)))
        record = first_record(submission, draft, revision)
        order = _order(submission, record, revision, runtime)
        images.require(_image(order))
        _request(order).plan.create_folders()
        order.mailbox.path.mkdir(parents=True)
        order.mailbox.put("order", order)
        with tracking.alone(order.mailbox):
            _enqueue(order, record, earlier, secrets)
    except BaseException as error:
        shutil.rmtree(submission.folder.path, ignore_errors=True)
        if isinstance(error, OSError):
            raise folder_error(error) from None
        raise
    return tie.relink(record, settings) if submission.tied else None


def _enqueue(order: Order, record: Record, earlier: Sequence[Record], secrets: Mapping[str, str]) -> None:
    """The record comes first, so that whatever kills this process, Slurm has no job that the history lacks."""
    history, log = History(order.mailbox.state_dir), order.mailbox.log(record.id)
    for warning in record.warnings:
        log.say(warning, Stream.WARNING)
    log.say(f"submitting {job_name(record)} to Slurm; while it waits, `launch status` says why")
    log.close()
    try:
        history.save([record, *(record.runs or ())])
        if error := outcome.skipping(earlier):
            order.mailbox.end(*(outcome.refused(run, error) for run in order.runs()))
            return
        after = _slurm_ids(earlier)
        if order.with_setup:
            setup = _setup_script(order, after)
            after = [cluster.sbatch(setup.options, setup.text, secrets)]
        main = _main_script(order, after)
        slurm_id = cluster.sbatch(main.options, main.text, secrets)
        runs = [replace(run, slurm_id=tracking.task_id(slurm_id, run)) for run in record.runs or ()]
        history.save([replace(record, slurm_id=slurm_id), *runs])
    except BaseException:
        with suppress(LaunchError):
            cluster.scancel(f"--name={job_name(record)}")
        history.forget(record.id)
        raise


def preview(submission: Submission) -> Preview:
    limits.check(submission)
    job, runtime = submission.job, images.runtime_for(submission.job)
    order = _order(submission, draft_record(submission), code.Revision(None, None, 0), runtime or "pyxis")
    images.require(_image(order))
    after = _slurm_ids([tracking.current(other, submission.settings, False) for other in submission.after])
    notes = [
        runtime is None and f"{_NO_RUNTIME}; this is the script for pyxis",
        order.with_setup
        and f"a run would first submit SETUP_JOB, which holds no GPU:\n{_setup_script(order, after).text}",
    ]
    request = _request(order)
    return Preview(
        image=job.image,
        command=request.plan.command,
        env=request.env,
        script=_main_script(order, ["SETUP_JOB"] if order.with_setup else after).text,
        warnings=(*_warnings(submission), *(note.strip() for note in notes if note)),
    )


def _order(submission: Submission, record: Record, revision: code.Revision, runtime: Runtime) -> Order:
    order = Order(submission, replace(record, runs=record.runs and ()), revision, runtime, with_setup=True)
    job, image, data_dir = submission.job, _image(order), submission.settings.data_dir
    ready = image.file.exists() and (not job.prepare or is_prepared(job.prepare, job, image.identity, data_dir))
    return replace(order, with_setup=not ready)


def _image(order: Order) -> Image:
    job = order.record.job
    return images.image_for(job.image, job, order.runtime, order.submission.settings.data_dir)


def _request(order: Order) -> Request:
    """Of the first run, as far as it is known before there is an allocation."""
    image, contents = _image(order), Contents()
    if image.file.exists():
        with suppress(LaunchError):
            contents = images.inspect(image)
    (run,) = order.runs(*order.submission.runs[:1])
    return request_for(run, order.submission.settings, image, contents, Meeting(), attempt=1)


def _setup_script(order: Order, after: Sequence[str]) -> Script:
    image = _image(order)
    notes = [] if image.file.exists() else [f"Converts the image: {shlex.join(images.conversion(image, image.file))}"]
    return script.for_setup(order, after, notes + ["Runs `prepare`."] * bool(order.record.job.prepare))


def _main_script(order: Order, after: Sequence[str]) -> Script:
    which = " (for the first run; each has its own values)" * bool(order.submission.runs)
    intro = f"Checks each node against {order.record.job.image}, then runs, logs and records this{which}:"
    return script.for_runs(order, after, [intro, str(_request(order))])


def _slurm_ids(earlier: Sequence[Record]) -> list[str]:
    """The controller refuses a dependency on a job that it has forgotten."""
    return [other.slurm_id for other in earlier if other.active and other.slurm_id]


def _warnings(submission: Submission) -> Iterator[str]:
    job = submission.job
    yield from file_warnings(job)
    yield from device_warnings(job, script.gpus_per_node(job))
    if job.gpus.memory_mib and not job.gpus.exclusive:
        yield "gpus.memory: Slurm hands out whole GPUs, so the job shares none"
