"""A job as it is handed to a back end, and the first record of it."""

import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from launcher.errors import Exit, LaunchError, folder_error
from launcher.host.identity import caller
from launcher.job import Job
from launcher.job.advice import file_warnings
from launcher.job.command import fill
from launcher.plan import run_name
from launcher.plan.advice import device_warnings
from launcher.plan.folders import can_write_as, make_output_dir
from launcher.runs.paths import RunFolder
from launcher.runs.record import GpuName, Record
from launcher.settings import Settings
from launcher.values import replace


class StoredCode(Struct, frozen=True):
    """A job whose code is stored, and the commit that it was frozen at."""

    job_id: str
    commit: str | None
    dirty: bool | None
    hash: str | None = None


class Submission(Struct, frozen=True):
    """A job with the options and settings that it was submitted with."""

    id: str
    job: Job
    settings: Settings
    backend: Literal["docker", "slurm"] = "docker"
    runs: tuple[int, ...] = ()
    """For a sweep: the points of its grid to run, counted from 1."""
    wait: float | None = None
    """Seconds to wait for free GPUs; None for no limit."""
    after: tuple[str, ...] = ()
    requested_after: tuple[str, ...] = ()
    """The jobs that `--after` named. In `after`, their reruns may stand in for them."""
    output: str | None = None
    require_gpu: bool = False
    skip_compat: bool = False
    tied: bool = False
    """The job is stopped when the process that submitted it ends."""
    terminal: int | None = None
    """A descriptor of the terminal that the job takes over."""
    idle: float | None = None
    """Seconds of silence on that terminal after which the job is stopped."""
    rerun_of: str | None = None
    rerun_of_run: str | None = None
    resumes: tuple[str, ...] = ()
    continues: tuple[str, ...] = ()
    same_code: StoredCode | None = None
    """The earlier job whose code is to run again."""
    code: StoredCode | None = None
    """Its own, once that is frozen."""
    warnings: tuple[str, ...] = ()
    """About the options and the code."""

    @property
    def folder(self) -> RunFolder:
        """The job's folder under the state folder."""
        return RunFolder(self.settings.state_dir, self.id)


@dataclass(frozen=True)
class Preview:
    """What a dry run shows. It has `docker` or `script`, as the back end submits the one or the other."""

    image: str
    command: tuple[str, ...]
    env: dict[str, str]
    gpus: tuple[GpuName, ...] = ()
    docker: tuple[str, ...] | None = None
    script: str | None = None
    warnings: tuple[str, ...] = ()


def draft_record(submission: Submission) -> Record:
    """Build the record that follows from the submission alone. Nothing is written."""
    job, folder = submission.job, submission.folder
    return Record(
        id=submission.id,
        name=run_name(job, submission.id),
        job=job,
        submitted_at=time.time(),
        user=caller(),
        backend=submission.backend,
        image=job.image,
        require_gpu=submission.require_gpu,
        code_dir=job.code,
        output_dir=submission.output or str(folder.output),
        parameters=job.parameters,
        after=submission.after,
        requested_after=submission.requested_after,
        rerun_of=submission.rerun_of,
        rerun_of_run=submission.rerun_of_run,
        resumes=submission.resumes,
        continues=submission.continues,
    )


def first_record(submission: Submission, draft: Record) -> Record:
    """Make the output folder, and complete a draft with the state of the code and a sweep's runs."""
    try:
        make_output_dir(draft.output_dir, draft.job)
    except OSError as error:
        raise folder_error(error) from None
    if code := submission.code:
        draft = replace(draft, git_commit=code.commit, git_dirty=code.dirty, code_hash=code.hash)
    return with_runs(draft, submission.runs) if submission.runs else draft


def with_runs(record: Record, numbers: Collection[int]) -> Record:
    """Turn a new record into a sweep's, with a run for each of those points of the grid, counted from 1."""
    runs = []
    wanted = set(numbers)
    for number, job in enumerate(record.job.runs(), 1):
        if number in wanted:
            run_id = f"{record.id}-{number}"
            run = replace(record, id=run_id, name=run_name(job, run_id), job=job, parameters=job.parameters)
            run = replace(run, resumes=tuple(f"{earlier}-{number}" for earlier in record.resumes))
            run = replace(run, runs=None, sweep=record.id, output_dir=f"{record.output_dir}/{number}", continues=())
            runs.append(_without_draw(run, record.job) if record.job.search == "tpe" else run)
    name = fill(record.job.name, {"job.id": record.id} | dict.fromkeys(record.job.sweep, "*"))
    return replace(record, name=name, parameters={}, runs=tuple(runs))


def _without_draw(run: Record, search: Job) -> Record:
    """Its job is one random draw, so that it is valid by itself."""
    ranges = {name: search.ranges[name] for name in search.searched}
    parameters = {name: value for name, value in run.parameters.items() if name not in ranges}
    name = fill(search.name, parameters | dict.fromkeys(ranges, "*") | {"job.id": run.id})
    return replace(run, job=replace(run.job, ranges=ranges, samples=1), parameters=parameters, name=name)


def with_draw(run: Record, draw: Mapping[str, str]) -> Record:
    """Return a run of a search with these values of the searched parameters."""
    sweep = run.job.sweep | {name: (value,) for name, value in draw.items()}
    job = replace(run.job, sweep=sweep, ranges={}, samples=None)
    return replace(run, job=job, parameters=job.parameters, name=run_name(job, run.id))


def submission_warnings(submission: Submission, gpu_count: int) -> list[str]:
    """Return the warnings that hold on any back end."""
    job, output = submission.job, submission.output
    found = [
        *submission.warnings,
        *file_warnings(job, submission.terminal is not None),
        *device_warnings(job, gpu_count),
    ]
    if output and not submission.runs and not can_write_as(output, job.user):
        found.append(f"user {job.user} may not be able to write to {output}; allow that, or give --output a new folder")
    return found


def skip_error(earlier: Iterable[Record]) -> LaunchError | None:
    """Say why a job that was to run after these will not, if one of them has ended without success."""
    for other in earlier:
        if not other.active and other.state != "succeeded":
            message = f"it was to run after {other.name} ({other.id}), whose state is {other.state}"
            return LaunchError(Exit.NO_RESULT, "skipped", message, f"`launch show {other.id}` says why.")
    return None
