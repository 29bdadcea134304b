"""A job as it is handed to a back end, and the first record of it."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from launcher.errors import folder_error
from launcher.host.users import caller
from launcher.job import Job
from launcher.plan import code, run_name
from launcher.runs import outcome
from launcher.runs.paths import RunFolder
from launcher.runs.record import GpuName, Record
from launcher.settings import Settings


@dataclass(frozen=True)
class Submission:
    id: str
    job: Job
    settings: Settings
    backend: Literal["docker", "slurm"] = "docker"
    runs: tuple[int, ...] = ()
    """For a sweep: the points of its grid to run, counted from 1."""
    wait: float | None = None
    """Seconds to wait for room; None for no limit."""
    after: tuple[str, ...] = ()
    output: str | None = None
    require_gpu: bool = False
    skip_compat: bool = False
    tied: bool = False
    """The job is stopped when the process that submitted it ends."""
    terminal: int | None = None
    """A descriptor of the terminal that the job takes over."""
    idle: float | None = None
    """Seconds of silence on that terminal after which the job is stopped."""

    @property
    def folder(self) -> RunFolder:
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
    """What follows from the submission alone. Nothing is written."""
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
        code_dir=str(folder.snapshot) if job.snapshot else job.code,
        output_dir=submission.output or str(folder.output),
        parameters=job.parameters,
    )


def first_record(submission: Submission, draft: Record, revision: code.Revision) -> Record:
    """From the draft with what the back end has settled. Takes the snapshot and makes the output folder."""
    try:
        Path(draft.output_dir).mkdir(parents=True, exist_ok=True)
        if draft.job.snapshot:
            code.snapshot(draft.job.code, submission.folder.snapshot)
    except OSError as error:
        raise folder_error(error) from None
    record = outcome.at_revision(draft, revision)
    return outcome.with_runs(record, submission.runs) if submission.runs else record
