"""A plan on its cards as a request to the engine, and the `docker run` that asks for the same."""

import csv
import io
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from launcher.engine import Engine, asking, labels
from launcher.engine.paths import on_engine
from launcher.host.users import caller
from launcher.job import Mount
from launcher.placement import Placement, Reservation
from launcher.plan import Plan

# What NVIDIA asks for.
_STACK = {"stack": 64 * 2**20}
_MEMLOCK = {"memlock": -1}
# The engine's log only bridges the time without a supervisor. `local` keeps bytes that are not UTF-8.
_LOG_OPTIONS = {"max-size": "20m", "max-file": "2", "compress": "false"}
# The job's own supervisor gets this long to stop it properly, before any launcher kills it.
_DEADLINE_SLACK = 10.0


@dataclass(frozen=True)
class Request:
    name: str
    plan: Plan
    placement: Placement
    env: dict[str, str]
    mounts: tuple[Mount, ...]
    labels: dict[str, str]
    user: str
    groups: tuple[str, ...]
    ulimits: dict[str, int]
    terminal: bool = False

    def create(self, engine: Engine) -> str:
        """The new container's id."""
        job = self.plan.job
        with asking("create the container"):
            created = engine.api.create_container(
                self.plan.image,
                list(self.plan.command),
                name=self.name,
                environment=self.env | {name: os.environ[name] for name in job.secrets},
                labels=self.labels,
                user=self.user,
                working_dir=job.workdir,
                stop_timeout=math.ceil(job.stop_grace),
                tty=self.terminal,
                stdin_open=self.terminal,
                host_config=self._host_config(),
            )
        return str(created["Id"])

    def _host_config(self) -> dict[str, Any]:
        job, placement = self.plan.job, self.placement
        return {
            "Init": True,
            "IpcMode": job.ipc,
            "ShmSize": (job.shm_size_mib or 0) * 2**20,
            "NetworkMode": job.network or "default",
            "DeviceRequests": gpu_requests(placement.gpus),
            "CpusetCpus": ",".join(map(str, placement.cores)),
            "Memory": placement.ram_mib * 2**20,
            "MemorySwap": placement.ram_mib * 2**20,
            "GroupAdd": list(self.groups) or None,
            "Ulimits": [{"Name": name, "Soft": limit, "Hard": limit} for name, limit in self.ulimits.items()],
            "Mounts": [
                {"Type": "bind", "Source": m.source, "Target": m.target, "ReadOnly": m.read_only} for m in self.mounts
            ],
            "LogConfig": {"Type": "none"} if self.terminal else {"Type": "local", "Config": _LOG_OPTIONS},
        }

    def docker_run(self) -> list[str]:
        """Secrets appear by name alone: `docker run` then takes them from its own environment."""
        job, placement = self.plan.job, self.placement
        options: list[tuple[str, object]] = [
            ("name", self.name),
            ("gpus", placement.gpus and f'"device={",".join(placement.gpus)}"'),
            ("ipc", job.ipc),
            ("shm-size", job.shm_size_mib and f"{job.shm_size_mib}m"),
            ("network", job.network),
            ("cpuset-cpus", ",".join(map(str, placement.cores))),
            ("memory", placement.ram_mib and f"{placement.ram_mib}m"),
            ("memory-swap", placement.ram_mib and f"{placement.ram_mib}m"),
            ("user", self.user),
            *(("group-add", group) for group in self.groups),
            *(("ulimit", f"{name}={limit}") for name, limit in self.ulimits.items()),
            ("workdir", job.workdir),
            ("stop-timeout", str(math.ceil(job.stop_grace))),
            ("log-driver", "local"),
            *(("log-opt", f"{name}={value}") for name, value in _LOG_OPTIONS.items()),
            *(("mount", _mount_option(mount)) for mount in self.mounts),
            *(("env", f"{name}={value}") for name, value in self.env.items()),
            *(("env", name) for name in job.secrets),
            *(("label", f"{name}={value}") for name, value in self.labels.items()),
        ]
        flags = [f"--{name}={value}" for name, value in options if value]
        return ["docker", "run", "--rm", "--init", *flags, self.plan.image, *self.plan.command]


def request_for(engine: Engine, plan: Plan, placement: Placement, attempt: int, terminal: bool = False) -> Request:
    job, user = plan.job, caller()
    name = f"launch-{plan.id}-{attempt}-{os.urandom(2).hex()}"
    deadline = time.time() + job.timeout + job.stop_grace + _DEADLINE_SLACK if job.timeout else None

    env = {}
    ids, groups = "0:0" if job.user == "root" else job.user, set[int]()
    if job.user == "caller":
        # A rootless engine maps the caller to 0, and can map none of the caller's other groups.
        ids = "0:0" if engine.rootless else f"{os.getuid()}:{os.getgid()}"
        groups = set() if engine.rootless else set(os.getgroups()) - {os.getgid()}
    if job.user != "root":
        # torch calls getpass.getuser(), which fails for a uid without a passwd entry unless USER is set.
        env = {"HOME": "/tmp", "USER": user, "LOGNAME": user}
    env |= plan.env_for(attempt)
    env["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
    # NGC images ask for all cards, which an engine whose default runtime is NVIDIA's would grant.
    env["NVIDIA_VISIBLE_DEVICES"] = ",".join(placement.gpus) or "void"

    return Request(
        name=name,
        plan=plan,
        placement=placement,
        env=env,
        mounts=tuple(replace(mount, source=on_engine(engine, mount.source)) for mount in plan.mounts),
        labels=labels.write(Reservation(plan.id, plan.name, user, placement, deadline=deadline), name),
        user=ids,
        groups=tuple(map(str, sorted(groups))),
        ulimits=_STACK | _MEMLOCK if engine.may_lock_memory else _STACK,
        terminal=terminal,
    )


def gpu_requests(uuids: Sequence[str]) -> list[dict[str, Any]] | None:
    return [{"DeviceIDs": list(uuids), "Capabilities": [["gpu"]]}] if uuids else None


def _mount_option(mount: Mount) -> str:
    """`--mount` takes a line of CSV."""
    fields = ["type=bind", f"source={mount.source}", f"target={mount.target}"] + ["readonly"] * mount.read_only
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(fields)
    return line.getvalue()[:-1]
