"""What a job may ask of Docker but not of Slurm. Each is refused by name."""

import re

from launcher.errors import Exit, LaunchError, usage_error
from launcher.job import Job
from launcher.runs.submission import Submission

_SLURM_CHOOSES = "Slurm chooses the cards"
_CONSTRAIN = "Choose nodes with slurm.partition or slurm.constraint."
_AS_THE_NODE = "a container there shares the node's namespaces"


def check(submission: Submission) -> None:
    """Raise for the first key or option that Slurm cannot honour."""
    job = submission.job
    for key, is_asked, why, instead in _keys(job):
        if is_asked:
            raise refusal(job, key, why, instead)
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


def _keys(job: Job) -> list[tuple[str, object, str, str]]:
    """Return each key, whether the job asks for it, why Slurm cannot do that, and any cure but to drop it."""
    odd_device = any(each.target != each.source or not {"r", "w"} <= set(each.permissions) for each in job.devices)
    per_gpu = job.slurm.tasks == "per-gpu"
    return [
        ("gpus", job.gpus.count == "all", "Slurm needs a number", "Give the GPUs of each node."),
        ("gpus.ids", job.gpus.ids, _SLURM_CHOOSES, _CONSTRAIN),
        ("gpus.model", job.gpus.model, _SLURM_CHOOSES, _CONSTRAIN),
        ("gpus.order", job.gpus.order == "fastest", "the cards keep Slurm's order", ""),
        ("pip", job.pip, "no layer can be built there", "Push an image like docker/Dockerfile."),
        ("image.build", job.build, "no image can be built there", "Push it, and name it as `image`."),
        ("ports", job.ports, _AS_THE_NODE, "Drop it, and reach the node with `ssh -J`."),
        ("preemptible", job.preemptible, "the site decides that", "Choose its slurm.qos for such jobs."),
        ("idle_timeout", job.idle_timeout, "nothing samples a job's activity there", "Use `timeout`."),
        ("search", job.search == "tpe", "all runs are submitted at once", "Use `search: random`."),
        ("prune", job.prune, "nothing compares the runs while they run", ""),
        ("priority", job.priority > 0, "Slurm lets you only lower it", "Lower your other jobs'."),
        ("shm_size", job.shm_size_mib, _AS_THE_NODE, "Drop it and `ipc`."),
        ("ipc", job.ipc != "host", _AS_THE_NODE, ""),
        ("network", job.network not in (None, "host"), _AS_THE_NODE, ""),
        ("cap_add", job.cap_add, "a container there has only your own rights", ""),
        ("ulimits", job.ulimits, "the site sets a job's limits", "Drop it; most sites lift memlock."),
        ("tmpfs", job.tmpfs, "a container there mounts only folders", "Drop it, and use /dev/shm."),
        ("devices", odd_device, "a device there keeps its path and its permissions", "Write only its path."),
        ("user", job.user != "caller", "a container there runs as you", ""),
        ("slurm.tasks", per_gpu and job.torchrun, "torchrun starts a process per GPU", "Drop per-gpu or torchrun."),
        ("slurm.tasks", per_gpu and not job.gpus.count, "the job has no GPU", ""),
    ]
