"""Turns a plan into the srun command that starts its containers, under pyxis or Apptainer."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from launcher.backends.slurm import script, unsupported
from launcher.backends.slurm.cluster import pyxis_options
from launcher.backends.slurm.images import ImageFile
from launcher.backends.slurm.spool import BatchJob, ContainerTool
from launcher.errors import Exit, LaunchError
from launcher.job import CACHE_DIR, Job, Mount
from launcher.job.env_file import read_for_run
from launcher.plan import Plan, make_plan
from launcher.plan.run import with_env_files
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record
from launcher.runs.secrets import secret_values
from launcher.settings import Settings
from launcher.values import replace

_TASK_PROGRAM = str(Path(__file__).with_name("task.py"))
# Only the task itself knows its rank.
_WITH_RANK = 'export RANK="$SLURM_PROCID" LOCAL_RANK="$SLURM_LOCALID"; exec "$@"'
_WITH_USER_BIN = f'PATH="$PATH:{CACHE_DIR}/.local/bin"; '
# Apptainer refuses to pass HOME on. Under pyxis, srun and enroot see the variables, and would obey these.
_NOT_FROM_ENV_FILE = {"apptainer": r"HOME", "pyxis": r"HOME|PATH|(LD|SLURM|SRUN|ENROOT|PYXIS)_.*"}
# A file that is also used on one machine often has these, with which the tasks would not find each other.
_IGNORED_IN_ENV_FILE = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_CAPABILITIES = "NVIDIA_DRIVER_CAPABILITIES"
# enroot's conf/hooks/98-nvidia.sh and 99-mellanox.sh
_READ_BY_HOOKS = re.compile(r"(?:NVIDIA|MELLANOX)_\w+", re.ASCII)


class Rendezvous(Struct, frozen=True):
    """Where the tasks find each other: a free port of the first node."""

    host: str = "FIRST_NODE"
    port: str = "FREE_PORT"


class SrunRequest(Struct, frozen=True):
    """One step that runs a plan on the job's nodes."""

    plan: Plan
    env: dict[str, str]
    image: ImageFile
    with_gpus: bool
    hook_env: dict[str, str]
    """What enroot's hooks read, under pyxis."""
    from_files: dict[str, str]
    """The variables of `env_file`. They are read on the node, so that Slurm does not store them with the job."""

    @property
    def secrets(self) -> set[bytes]:
        """The values to mask in the step's output."""
        job = self.plan.job
        return secret_values(job, self.from_files | {name: os.environ[name] for name in job.secrets})

    def srun(self) -> list[str]:
        """Return the arguments of the srun command."""
        return [word for line in self._lines() for word in line]

    def __repr__(self) -> str:
        """The command as it would be typed, which has no secret in it."""
        return " \\\n  ".join(map(shlex.join, self._lines()))

    def srun_env(self) -> dict[str, str]:
        """Return srun's environment. Secrets travel there, since any user of a node can read a command line."""
        if self.image.tool == "pyxis":
            return dict(os.environ) | self.from_files | self.hook_env
        secrets = self.from_files | {name: os.environ[name] for name in self.plan.job.secrets}
        return dict(os.environ) | {f"APPTAINERENV_{name}": value for name, value in secrets.items()}

    def _lines(self) -> list[list[str]]:
        job = self.plan.job
        srun = ["srun", *script.flags(script.shape(job)), "--kill-on-bad-exit=1", "--quiet"]
        container = self._pyxis() if self.image.tool == "pyxis" else self._apptainer()
        ranks = [] if job.torchrun else [["sh", "-c", _WITH_USER_BIN + _WITH_RANK, "launch"]]
        variables = [[f"{name}={value}"] for name, value in self.env.items()]
        # `env` comes last, since a shell drops variables with names like a.b.
        return [srun, *container, *ranks, ["env"], *variables, list(self.plan.command)]

    def _pyxis(self) -> list[list[str]]:
        """The flags are those of https://github.com/NVIDIA/pyxis/blob/main/args.c."""
        job = self.plan.job
        kept = [*job.secrets, *self.from_files, *self.hook_env]
        options = {
            # Slurm adds its own variables. The caller's others stay out, as they do under Docker.
            "export": ",".join(["PATH", "HOME", *kept]),
            "container-image": self.image.file,
            "container-mounts": ",".join(self._binds()),
            "container-workdir": job.workdir,
            # For any other name, the image's value wins.
            "container-env": ",".join([*kept, "CUDA_VISIBLE_DEVICES"]),
            "container-entrypoint" if job.entrypoint is None else "no-container-entrypoint": True,
            "container-writable": True,
            "no-container-mount-home": True,
            "no-container-remap-root": True,
        }
        return [[flag] for flag in script.flags(options)]

    def _apptainer(self) -> list[list[str]]:
        # Like Docker's, but not --compat, whose bare /dev has no InfiniBand.
        isolation = ["--cleanenv", "--no-eval", "--no-mount=home,cwd", "--writable-tmpfs"]
        verb = "run" if self.image.from_registry and self.plan.job.entrypoint is None else "exec"
        return [
            ["--export=ALL", sys.executable, "-I", _TASK_PROGRAM],
            ["apptainer", "--silent", verb, *isolation, *(["--nv"] if self.with_gpus else [])],
            *([f"--bind={bind}"] for bind in self._binds()),
            [f"--pwd={self.plan.job.workdir}", str(self.image.file)],
        ]

    def _binds(self) -> list[str]:
        """Return the mounts, the outer ones first, or they would hide the inner."""
        devices = (Mount(device.source, device.target) for device in self.plan.job.devices)
        mounts = sorted((*self.plan.mounts, *devices), key=lambda mount: mount.target.count("/"))
        for path in (path for mount in mounts for path in (mount.source, mount.target)):
            if why := _why_unmountable(path, self.image.tool):
                raise unsupported.refusal(self.plan.job, "mounts", why, "Rename that folder.")
        return [f"{mount.source}:{mount.target}" + (":ro" if mount.read_only else "") for mount in mounts]


def plan_for(run: Record, settings: Settings, image: ImageFile, peers: Rendezvous) -> Plan:
    """Build the plan for a run on its nodes."""
    job = run.job
    rendezvous = (
        f"--nnodes={job.nodes}",
        "--rdzv_backend=c10d",
        f"--rdzv_endpoint={peers.host}:{peers.port}",
        f"--rdzv_id={run.id}",
    )
    plan = make_plan(
        replace(job, cpus=script.cpus_per_task(job)),
        settings,
        run_id=run.id,
        image=image.name,
        gpu_count=script.gpus_per_node(job),
        code_dir=run.project_dir,
        output_dir=run.output_dir,
        rendezvous=rendezvous,
        recipe_file=RunFolder(settings.state_dir, run.root).recipe,
    )
    return replace(plan, job=job)


def request_for(
    run: Record, plan: Plan, image: ImageFile, peers: Rendezvous, from_files: dict[str, str]
) -> SrunRequest:
    """Build the step for a run's next attempt."""
    job = run.job
    with_gpus = bool(job.gpus.count) and not run.cpu_fallback
    # The node's /tmp is everybody's, so it cannot take a user's packages as it does under Docker.
    env = {"HOME": CACHE_DIR, "PYTHONUSERBASE": f"{CACHE_DIR}/.local", "USER": run.user, "LOGNAME": run.user}
    if not job.torchrun:
        tasks = script.tasks_per_node(job)
        env |= {"MASTER_ADDR": peers.host, "MASTER_PORT": peers.port}
        env |= {"WORLD_SIZE": str(job.nodes * tasks), "LOCAL_WORLD_SIZE": str(tasks)}
    env |= plan.env_for(run.attempts + 1)
    if not with_gpus:
        env["CUDA_VISIBLE_DEVICES"] = ""
    env, from_files = with_env_files(env, from_files)
    hook_env = _hook_variables(env | from_files, image.env, with_gpus)
    return SrunRequest(plan, env, image, with_gpus, hook_env, from_files)


def variables_of_env_files(batch_job: BatchJob, image: ImageFile) -> dict[str, str]:
    """Read a job's env files. Raise if their values are not those of the submission, which are stored nowhere."""
    job = batch_job.record.job
    found = read_for_run(job)
    if batch_job.env_files_digest and found.digest(batch_job.record.id) != batch_job.env_files_digest:
        message = "env_file: its values have changed since the job was submitted, so the run did not start"
        hint = f"`launch rerun {batch_job.record.id}` runs the job with the new values."
        raise LaunchError(Exit.JOB_FILE, "job_file", message, hint)
    if name := next((name for name in found.values if re.fullmatch(_NOT_FROM_ENV_FILE[image.tool], name)), None):
        why = f"{image.tool} cannot take {name} from a file"
        raise unsupported.refusal(job, "env_file", why, "Set it under `env`.")
    return {name: value for name, value in found.values.items() if name not in _IGNORED_IN_ENV_FILE}


def on_one_cpu_node(job: Job) -> Job:
    """Return the job as its `prepare` step runs: on one node and without GPUs."""
    return replace(job, nodes=1, gpus=replace(job.gpus, count=0), slurm=replace(job.slurm, tasks=None))


def _hook_variables(job_env: Mapping[str, str], image_env: Mapping[str, str], with_gpus: bool) -> dict[str, str]:
    """Return the variables that enroot's hooks must find in srun's environment, before the container exists.

    Without them, conf/hooks/98-nvidia.sh does what the image asks: for NGC's it adds every GPU, and for a plain
    image none. Its default capabilities lack libcuda, which Docker's include.
    """
    variables = {name: value for name, value in job_env.items() if _READ_BY_HOOKS.fullmatch(name)}
    if not with_gpus:
        return variables | {"NVIDIA_VISIBLE_DEVICES": "void"}
    capabilities = job_env.get(_CAPABILITIES) or image_env.get(_CAPABILITIES) or "compute,utility"
    # Slurm's CUDA_VISIBLE_DEVICES counts among all the cards that the step sees, so a shorter list would shift it.
    return variables | {"NVIDIA_VISIBLE_DEVICES": "all", _CAPABILITIES: capabilities}


def _why_unmountable(path: str, tool: ContainerTool) -> str | None:
    """Say why a tool would split or change a path, if it would.

    pyxis_slurmstepd.c puts each mount between double quotes in a shell script, which prints a line of an fstab.
    """
    if odd := re.search(r'[,:"\\\n$`]' if tool == "pyxis" else r'[,:"\\\n]', path):
        return f"{tool} cannot mount {path}, for the {odd[0]!r} in it"
    # pyxis prints no version. The release that escapes spaces is also the first with this option.
    if tool == "pyxis" and re.search(r"[ \t]", path) and (known := pyxis_options()):
        return None if "--container-unshare" in known else f"pyxis before 0.24 cannot mount {path}, for the space in it"
    return None
