"""What a job may ask of Docker but not of Slurm. Each is refused by name."""

import re
from collections.abc import Callable

from msgspec import Struct

from launcher.errors import Exit, LaunchError, usage_error
from launcher.job import Job
from launcher.runs.submission import Submission


class _Key(Struct, frozen=True):
    key: str
    asked: Callable[[Job], object]
    why: str
    instead: str = ""


_SLURM_CHOOSES = "Slurm chooses the cards"
_CONSTRAIN = "Choose nodes with slurm.partition or slurm.constraint."
_AS_THE_NODE = "a container there shares the node's namespaces"
_KEYS = (
    _Key("gpus", lambda job: job.gpus.count == "all", "Slurm needs a number", "Give the GPUs of each node."),
    _Key("gpus.ids", lambda job: job.gpus.ids, _SLURM_CHOOSES, _CONSTRAIN),
    _Key("gpus.model", lambda job: job.gpus.model, _SLURM_CHOOSES, _CONSTRAIN),
    _Key("gpus.order", lambda job: job.gpus.order == "fastest", "the cards keep Slurm's order"),
    _Key("pip", lambda job: job.pip, "no layer can be built there", "Push an image like docker/Dockerfile."),
    _Key("image.build", lambda job: job.build, "no image can be built there", "Push it, and name it as `image`."),
    _Key("ports", lambda job: job.ports, _AS_THE_NODE, "Drop it, and reach the node with `ssh -J`."),
    _Key("preemptible", lambda job: job.preemptible, "the site decides that", "Choose its slurm.qos for such jobs."),
    _Key("idle_timeout", lambda job: job.idle_timeout, "nothing samples a job's activity there", "Use `timeout`."),
    _Key("priority", lambda job: job.priority > 0, "Slurm lets you only lower it", "Lower your other jobs'."),
    _Key("shm_size", lambda job: job.shm_size_mib, _AS_THE_NODE, "Drop it and `ipc`."),
    _Key("ipc", lambda job: job.ipc != "host", _AS_THE_NODE),
    _Key("network", lambda job: job.network not in (None, "host"), _AS_THE_NODE),
    _Key("cap_add", lambda job: job.cap_add, "a container there has only your own rights"),
    _Key("ulimits", lambda job: job.ulimits, "the site sets a job's limits", "Drop it; most sites lift memlock."),
    _Key("tmpfs", lambda job: job.tmpfs, "a container there mounts only folders", "Drop it, and use /dev/shm."),
    _Key(
        "devices",
        lambda job: any(each.target != each.source or not {"r", "w"} <= set(each.permissions) for each in job.devices),
        "a device there keeps its path and its permissions",
        "Write only its path.",
    ),
    _Key("user", lambda job: job.user != "caller", "a container there runs as you"),
    _Key(
        "slurm.tasks",
        lambda job: job.slurm.tasks == "per-gpu" and job.torchrun,
        "torchrun starts a process per GPU itself",
        "Drop per-gpu or torchrun.",
    ),
    _Key("slurm.tasks", lambda job: job.slurm.tasks == "per-gpu" and not job.gpus.count, "the job has no GPU"),
)


def check(submission: Submission) -> None:
    """Raise for the first key or option that Slurm cannot honour."""
    job = submission.job
    for row in _KEYS:
        if row.asked(job):
            raise refusal(job, row.key, row.why, row.instead)
    for key in ("partition", "account", "qos", "constraint", "setup_partition"):
        # These stand in #SBATCH lines, which have quoting rules of their own.
        if odd := re.search(r"""[\s"'#\\]""", getattr(job.slurm, key) or ""):
            raise refusal(job, f"slurm.{key}", f"no name of Slurm's has {odd[0]!r} in it", "Correct it.")
    if submission.wait == 0:
        message = "--no-wait cannot be honoured on Slurm, which decides only after it has taken the job"
        raise usage_error(message, "Give it a little time instead: --wait 1m.")


def refusal(job: Job, key: str, why: str, instead: str = "") -> LaunchError:
    """Build the error for a key that Slurm cannot honour."""
    message = f"{job.source}: {key} cannot be honoured on Slurm: {why}"
    return LaunchError(Exit.JOB_FILE, "job_file", message, instead or f"Drop {key}, or use --on docker.")
