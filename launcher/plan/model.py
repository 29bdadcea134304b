"""The plan of one run: what to start, whatever starts it and on whichever cards."""

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.errors import Exit, LaunchError
from launcher.job import CACHE_DIR, DATA_DIR, OUTPUT_DIR, PROJECT_DIR, Job, Mount
from launcher.job.command import arguments, fill, needs_group_signal, variable_for
from launcher.settings import Settings

# Port 0 lets the kernel choose, so that two jobs on the host's network never meet.
_ONE_NODE = ("--nnodes=1", "--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1")


@dataclass(frozen=True)
class Plan:
    """The command, variables and mounts of one run."""

    id: str
    name: str
    job: Job
    image: str
    command: tuple[str, ...]
    env: dict[str, str]
    """Without secrets: `job.secrets` names those, and the back end reads them at the last moment."""
    mounts: tuple[Mount, ...]

    def env_for(self, attempt: int) -> dict[str, str]:
        """Return the variables of one attempt."""
        return self.env | {"LAUNCH_ATTEMPT": str(attempt), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def create_folders(self) -> None:
        """Make, as the caller, each folder that the engine would otherwise make as root inside a mount."""
        for mount in self.mounts:
            if mount.target == OUTPUT_DIR:
                make_output_dir(mount.source, self.job)
            elif mount.target in (DATA_DIR, CACHE_DIR):
                Path(mount.source).mkdir(parents=True, exist_ok=True)
            elif not Path(mount.source).exists():
                message = f"{mount.source} was moved or removed while the job waited"
                raise LaunchError(Exit.JOB_FILE, "job_file", message, "Launch the job from where it is now.")
        for mount in self.mounts:
            if point := self.on_host(mount.target, apart_from=mount):
                point.parent.mkdir(parents=True, exist_ok=True)
                if not point.exists():
                    point.mkdir(exist_ok=True) if Path(mount.source).is_dir() else point.touch()
        if workdir := self.on_host(self.job.workdir):
            workdir.mkdir(parents=True, exist_ok=True)

    def on_host(self, path: str, apart_from: Mount | None = None) -> Path | None:
        """Return where a path of the container lies on the host, or None where it is part of the image."""
        around = [m for m in self.mounts if m is not apart_from and Path(path).is_relative_to(m.target)]
        mount = max(around, key=lambda m: len(m.target), default=None)
        return mount.source / Path(path).relative_to(mount.target) if mount else None


def make_output_dir(folder: str, job: Job) -> None:
    """Make a run's output folder. One that exists already keeps its permissions."""
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
        if ":" in job.user:  # The job is neither the folder's owner nor root.
            os.chmod(folder, 0o777)


def can_write_as(folder: str, user: str) -> bool:
    """Tell whether a job's `user` can write to its output folder, by the folder's mode. A new one always allows it."""
    if ":" not in user or not os.path.isdir(folder):
        return True
    (uid, gid), status = map(int, user.split(":")), os.stat(folder)
    bit = stat.S_IWUSR if uid == status.st_uid else stat.S_IWGRP if gid == status.st_gid else stat.S_IWOTH
    return uid == 0 or bool(status.st_mode & bit)


def with_defaults(job: Job, settings: Settings) -> Job:
    """Return the job with what the settings add. Applying it twice changes nothing."""
    mounts = {mount.target: mount for mount in (*settings.mounts, *job.mounts)}
    slurm = {key: value for key, value in vars(job.slurm).items() if value is not None}
    return replace(
        job,
        mounts=tuple(mounts.values()),
        timeout=settings.timeout if job.timeout is None else job.timeout,
        notify=job.notify or settings.notify,
        log_limit_mib=job.log_limit_mib or settings.log_limit,
        slurm=replace(settings.slurm, **slurm),
    )


def run_name(job: Job, run_id: str) -> str:
    """Return the job's name with its placeholders filled in."""
    return fill(job.name, {**job.parameters, "job.id": run_id})


def make_plan(
    job: Job,
    settings: Settings,
    *,
    run_id: str,
    image: str,
    gpu_count: int,
    code_dir: str,
    output_dir: str,
    rendezvous: Sequence[str] = _ONE_NODE,
) -> Plan:
    """Build the plan for one of `Job.runs()`. `rendezvous` holds torchrun's options for finding its peers."""
    values = {**job.parameters, "job.id": run_id}
    torchrun: tuple[str, ...] = ()
    if job.torchrun:
        asked = job.gpus.count if isinstance(job.gpus.count, int) else 1
        processes = (gpu_count or asked or 1) if job.torchrun is True else job.torchrun
        torchrun = ("torchrun", *rendezvous, f"--nproc_per_node={processes}")

    env = {"PYTHONUNBUFFERED": "1"}
    mounts = [Mount(code_dir, PROJECT_DIR), Mount(settings.data_dir, DATA_DIR), Mount(output_dir, OUTPUT_DIR)]
    if job.user == "caller":
        env["XDG_CACHE_HOME"] = CACHE_DIR
        mounts.append(Mount(str(Path(settings.state_dir, "cache")), CACHE_DIR))
    if job.cpus:
        env["OMP_NUM_THREADS"] = str(max(1, job.cpus // processes) if torchrun else job.cpus)
    if needs_group_signal(job.command):
        env["TINI_KILL_PROCESS_GROUP"] = "1"
    env |= {name: fill(value, values) for name, value in job.env.items()}
    env |= {variable_for(name): value for name, value in values.items()}
    env["LAUNCH_OUTPUT_DIR"] = OUTPUT_DIR

    return Plan(
        id=run_id,
        name=run_name(job, run_id),
        job=job,
        image=image,
        command=arguments(job.command, job.args, values, torchrun),
        env=env,
        mounts=tuple({mount.target: mount for mount in (*mounts, *job.mounts)}.values()),
    )
