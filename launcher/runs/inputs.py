"""Gives a job the outputs of the jobs that it runs after."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.errors import suppress_and_log
from launcher.job import INPUT_DIR, Job, Mount
from launcher.plan.folders import make_output_dir
from launcher.runs.record import Record


@dataclass(frozen=True)
class Earlier:
    """A job of `--after`, with the reruns that stand in for it."""

    named: Record
    awaited: tuple[Record, ...]
    """The jobs that must succeed."""
    output_dir: str
    other_runs: dict[int, Record] = field(default_factory=dict)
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
