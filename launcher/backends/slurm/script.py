"""What is asked of Slurm: the options of sbatch, and the script that holds them."""

import math
import shlex
from collections.abc import Mapping, Sequence
from itertools import groupby

from launcher.backends.slurm.spool import SETUP, BatchJob, job_name
from launcher.job import Job


def gpus_per_node(job: Job) -> int:
    """Return the GPUs that the job asks for on each node."""
    assert isinstance(job.gpus.count, int)
    return job.gpus.count


def tasks_per_node(job: Job) -> int:
    """Return the tasks that srun starts on each node."""
    return gpus_per_node(job) if job.slurm.tasks == "per-gpu" else 1


def cpus_per_task(job: Job) -> int | None:
    """Return each task's part of the job's cores, if it asks for any."""
    return job.cpus and math.ceil(job.cpus / tasks_per_node(job))


def minutes(job: Job) -> int | None:
    """Return the allocation's time limit, which all attempts share."""
    return math.ceil(job.timeout * (job.retries + 1) / 60) if job.timeout else None


def shape(job: Job) -> dict[str, object]:
    """Return the options for both sbatch and srun: from Slurm 22.05, a step does not inherit --cpus-per-task."""
    return {
        "nodes": job.nodes,
        "ntasks-per-node": tasks_per_node(job),
        "cpus-per-task": cpus_per_task(job),
        "gpus-per-node": gpus_per_node(job),
    }


def flags(options: Mapping[str, object]) -> list[str]:
    """Format options as `--name=value`, leaving out those that are unset."""
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items() if value]


def for_setup(batch_job: BatchJob, after: Sequence[str], notes: Sequence[str]) -> str:
    """Build the script of the set-up job. `timeout` does not cover that, so it gets the partition's limit."""
    job = batch_job.record.job
    own: dict[str, object] = {"nodes": 1, "ntasks": 1, "cpus-per-task": job.cpus}
    where = {"partition": job.slurm.setup_partition} if job.slurm.setup_partition else _where(job)
    return _script(batch_job, SETUP, own | where, after, notes)


def for_runs(batch_job: BatchJob, after: Sequence[str], notes: Sequence[str]) -> str:
    """Build the script of the job itself, or of the array of a sweep."""
    job, numbers = batch_job.record.job, batch_job.submission.runs
    array = numbers and ranges(numbers) + (f"%{job.parallel}" if job.parallel else "")
    limit = minutes(job)
    time = limit and f"{limit // 60:02}:{limit % 60:02}:00"
    return _script(batch_job, "run", shape(job) | {"array": array, "time": time} | _where(job), after, notes)


def _where(job: Job) -> dict[str, str | None]:
    return {"partition": job.slurm.partition, "qos": job.slurm.qos, "constraint": job.slurm.constraint}


def _script(batch_job: BatchJob, role: str, own: dict[str, object], after: Sequence[str], notes: Sequence[str]) -> str:
    job, spool = batch_job.record.job, batch_job.spool
    options = flags(
        {
            "job-name": job_name(batch_job.record),
            **own,
            "mem": job.ram_mib and f"{job.ram_mib}M",
            "account": job.slurm.account,
            "nice": -job.priority,
            "dependency": after and ":".join(["afterok", *after]),
            "kill-on-invalid-dep": after and "yes",
            "no-requeue": True,
            "export": "ALL",
            "chdir": "/",
            "output": "/dev/null",
        }
    )
    lines = [
        "#!/bin/sh",
        *(f"#SBATCH {option}" for option in options),
        "",
        *(f"# {line}".rstrip() for note in notes for line in note.splitlines()),
        f"exec {shlex.join(spool.command(role))} >>{shlex.quote(str(spool.batch_log))} 2>&1",
    ]
    return "\n".join(lines) + "\n"


def ranges(numbers: Sequence[int]) -> str:
    """Format ascending numbers as in `1-3,7`."""
    groups = ([number for _, number in group] for _, group in groupby(enumerate(numbers), lambda n: n[1] - n[0]))
    return ",".join(f"{group[0]}-{group[-1]}" if group[1:] else str(group[0]) for group in groups)
