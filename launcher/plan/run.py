"""The plan of one run: what to start, whatever starts it and on whichever cards."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from launcher.job import CACHE_DIR, DATA_DIR, GUARD_DIR, HOME_DIR, OUTPUT_DIR, PROJECT_DIR, Job, Mount, Port
from launcher.job.command import arguments, command_of, fill, needs_group_signal, variable_for
from launcher.plan.cache import prepared_mounts
from launcher.settings import Settings
from launcher.values import replace

# Port 0 lets the kernel choose, so that two jobs on the host's network never meet.
_ONE_NODE = ("--nnodes=1", "--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1")

CPU_IMAGE = "pyg-launch-cpu"


class Overlay(Struct, frozen=True):
    """The project, which is to show through the folder that is mounted in its place."""

    project: str
    work_folder: str


class Plan(Struct, frozen=True):
    """The command, variables and mounts of one run."""

    id: str
    name: str
    job: Job
    image: str
    command: tuple[str, ...]
    """Where the job has an `entrypoint`, this includes it, and the image's is not run."""
    env: dict[str, str]
    """Without secrets: `job.secrets` names those, and the back end reads them at the last moment."""
    mounts: tuple[Mount, ...]
    ports: tuple[Port, ...] = ()
    """Each with the host's number, which the back end chooses at the last moment."""
    overlay: Overlay | None = None

    def env_for(self, attempt: int) -> dict[str, str]:
        """Return the variables of one attempt."""
        return self.env | {"LAUNCH_ATTEMPT": str(attempt), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def with_defaults(job: Job, settings: Settings) -> Job:
    """Return the job with what the settings add. Applying it twice changes nothing."""
    mounts = {mount.target: mount for mount in (*settings.mounts, *job.mounts)}
    slurm = {key: value for key, value in vars(job.slurm).items() if value is not None}
    is_too_long = settings.max_timeout and not 0 < (settings.timeout or 0) <= settings.max_timeout
    default_timeout = None if is_too_long else settings.timeout
    return replace(
        job,
        mounts=tuple(mounts.values()),
        timeout=default_timeout if job.timeout is None else job.timeout,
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
    image_env: Mapping[str, str] = {},
    recipe_file: Path | None = None,
) -> Plan:
    """Build the plan for one of `Job.runs()`. `rendezvous` holds torchrun's options for finding its peers.

    The folder of an ordinary user's `pip install` is added to the PATH of `image_env`.
    """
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
    if (image_path := image_env.get("PATH")) and job.user != "root":
        user_base = {**image_env, **job.env}.get("PYTHONUSERBASE") or f"{job.env.get('HOME', '/tmp')}/.local"
        env["PYTHONUSERBASE"] = fill(user_base, values)
        env["PATH"] = f"{image_path}:{HOME_DIR}/.local/bin:{env['PYTHONUSERBASE']}/bin"
    if job.cpus:
        env["OMP_NUM_THREADS"] = str(max(1, job.cpus // processes) if torchrun else job.cpus)
    if needs_group_signal(job.command):
        env["TINI_KILL_PROCESS_GROUP"] = "1"
    env |= {name: fill(value, values) for name, value in job.env.items()}
    env |= {variable_for(name): value for name, value in values.items()}
    env["LAUNCH_OUTPUT_DIR"] = OUTPUT_DIR

    by_target = {mount.target: mount for mount in (*mounts, *job.inputs, *job.mounts)}
    for place in job.data_at:
        by_target.setdefault(place, replace(by_target[DATA_DIR], target=place))
    by_target |= prepared_mounts(job, by_target, code_dir, recipe_file)

    return Plan(
        id=run_id,
        name=run_name(job, run_id),
        job=job,
        image=image,
        command=arguments(command_of(job), job.args, values, torchrun, job.entrypoint or (), env),
        env=env,
        mounts=tuple(by_target.values()),
    )


def with_env_files(env: dict[str, str], from_files: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return a run's variables without those that its env files replace, and the files'. The guard stays in place."""
    replaced = set(from_files)
    if "PYTHONPATH" in replaced and env.get("PYTHONPATH", "").startswith(GUARD_DIR):
        from_files = from_files | {"PYTHONPATH": f"{GUARD_DIR}:{from_files['PYTHONPATH']}".removesuffix(":")}
        replaced.add("LAUNCH_PYTHONPATH_WAS_UNSET")
    return {name: value for name, value in env.items() if name not in replaced}, from_files


def fallback_image(job: Job, require_gpu: bool, has_driver: bool) -> str | None:
    """Return the image for running on the CPU, or None if the job keeps its own.

    Only a machine with no NVIDIA driver at all falls back. A broken driver or card is an error.
    """
    return job.cpu_fallback if job.gpus.count and not has_driver and not require_gpu else None


def fallback_warning(subject: str, image: str) -> str:
    """Word the warning for a job that falls back. `subject` is as in `this host has`."""
    return f"{subject} no NVIDIA GPU, so the job runs on the CPU, in {image}"
