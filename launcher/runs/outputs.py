"""Output folders between jobs: a job reads those of the jobs that it runs after, and no two write into one at once."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from launcher.errors import Exit, LaunchError, suppress_and_log, usage_error
from launcher.job import INPUT_DIR, Job, Mount
from launcher.plan.folders import make_output_dir
from launcher.runs import pending
from launcher.runs.paths import RunFolder, job_owning
from launcher.runs.record import Record, root_of
from launcher.runs.store import History
from launcher.values import replace


class Earlier(Struct, frozen=True):
    """A job of `--after`, with the reruns that stand in for it."""

    named: Record
    awaited: tuple[Record, ...]
    """The jobs that must succeed."""
    output_dir: str
    other_runs: dict[int, Record] = {}
    """By number, the runs of a sweep whose output does not lie in `output_dir`."""


def with_inputs(job: Job, earlier: Sequence[Earlier]) -> tuple[Job, list[str]]:
    """Return the job with a read-only mount of each earlier job's output, and a warning for each that is gone.

    It keeps the inputs that it has under other names, as the rerun of a job does whose earlier job has no record.
    """
    for other in (other for each in earlier for other in (*each.awaited, *each.other_runs.values()) if other.active):
        with suppress_and_log("make the output folder of a run that has not started", OSError):
            make_output_dir(other.output_dir, other.job)
    new = list(_mounts(earlier))
    replaced = set(map(_input_folder, new))
    wanted = [*(mount for mount in job.inputs if _input_folder(mount) not in replaced), *new]
    taken = [Path(target) for target in (*job.data_at, *(mount.target for mount in job.mounts))]
    wanted = [mount for mount in wanted if not any(_collide(_input_folder(mount), own) for own in taken)]
    gone = [mount for mount in wanted if not os.path.isdir(mount.source)]
    warnings = [f"{mount.source} no longer exists, so the job has no {mount.target}" for mount in gone]
    return replace(job, inputs=tuple(mount for mount in wanted if mount not in gone)), warnings


def _mounts(earlier: Sequence[Earlier]) -> Iterator[Mount]:
    by_id = {each.named.id: each for each in earlier}
    names = Counter(each.named.name for each in by_id.values())
    for job_id, each in by_id.items():
        name = each.named.name
        target = f"{INPUT_DIR}/{name if names[name] == 1 and _is_usable(name) else job_id}"
        yield Mount(each.output_dir, target, True)
        yield from (Mount(run.output_dir, f"{target}/{number}", True) for number, run in each.other_runs.items())


def _input_folder(mount: Mount) -> Path:
    """Return the folder of the earlier job to which a mount belongs."""
    return Path(INPUT_DIR, Path(mount.target).relative_to(INPUT_DIR).parts[0])


def _is_usable(name: str) -> bool:
    """Tell whether a name can be a folder's, on Slurm too."""
    return name.strip(".") != "" and len(os.fsencode(name)) < 256 and not re.search(r'[/,:"\\\n]', name)


def _collide(input_folder: Path, own: Path) -> bool:
    return own == input_folder.parent or own.is_relative_to(input_folder)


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
