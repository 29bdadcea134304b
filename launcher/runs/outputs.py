"""Keeps two active jobs from writing into one output folder."""

import os
from collections.abc import Sequence
from pathlib import Path

from launcher.errors import Exit, LaunchError, usage_error
from launcher.runs import pending
from launcher.runs.paths import RunFolder, job_owning
from launcher.runs.record import Record, root_of
from launcher.runs.store import History


def check_output(draft: Record, state_dir: str) -> None:
    """Raise if a new job's output folder is another active job's, or has just been removed. Hold `pending.lock`."""
    history = History(state_dir)
    owner = job_owning(draft.output_dir, state_dir)
    if owner and not RunFolder(state_dir, owner).path.exists() and not history.count_records(owner):
        message = f"{draft.output_dir} was removed with the job {owner}"
        raise usage_error(message, "Drop --resume or --output to start anew.")
    for other in writing_to(draft, [*pending.under_way(state_dir), *history.unfinished()], history):
        message = f"{other.name} ({other.id}) is {other.state} and writes to {other.output_dir}"
        hint = f"Give another --output, add `--after {other.id}`, or `launch cancel {other.id}`."
        raise LaunchError(Exit.USAGE, "output_in_use", message, hint)


def writing_to(draft: Record, jobs: Sequence[Record], history: History) -> list[Record]:
    """Return the jobs that may write into a new job's output folder while it runs.

    Their folder is the same, or one lies inside the other. Those that it runs after, directly or not, do not count.
    """
    active = {job.id: job for job in jobs if job.active}
    before = list(draft.after)
    for run_id in before:
        if job := active.get(root_of(run_id)):
            before += [other for other in job.after if other not in before]
    ours = Path(draft.output_dir)

    def is_in_the_way(job: Record) -> bool:
        theirs = Path(os.path.realpath(job.output_dir))
        if job.id in before or not (ours.is_relative_to(theirs) or theirs.is_relative_to(ours)):
            return False
        over = (run for run in history.runs_of(job) if not run.active or run.id in before)
        return not any(ours.is_relative_to(theirs / str(run.number)) for run in over)

    return list(filter(is_in_the_way, active.values()))
