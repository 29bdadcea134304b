"""Turns a plan and its cards into a request to the engine, or into the equal `docker run` line."""

import csv
import io
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from launcher.host import Gpu
from launcher.host.identity import caller
from launcher.job import GUARD_DIR, PROJECT_DIR, Mount, Port, Ulimit
from launcher.placement import Placement, Reservation
from launcher.placement.reservation import longest_reservation_s
from launcher.plan.run import Plan, with_env_files
from launcher.project.view import overlay_options
from launcher.runtime import labels
from launcher.runtime.gpu_access import GpuAccess, GpuRequest
from launcher.values import replace

if TYPE_CHECKING:
    from launcher.job.env_file import FileVariables

# What NVIDIA asks for.
_STACK = {"stack": Ulimit(64 * 2**20, 64 * 2**20)}
_MEMLOCK = {"memlock": Ulimit(-1, -1)}
_NO_GPUS = GpuRequest()
_SHM = "/dev/shm"


class Dialect(Struct, frozen=True):
    """What Docker and Podman must each be told, to do the same."""

    log_driver: str
    """The engine's log only bridges the time without a supervisor. It must keep bytes that are not UTF-8."""
    log_options: Mapping[str, str]
    pids_limit: int | None = None
    splits_mounts_at_commas: bool = False
    tmpfs_owner: str = "uid={uid},gid={gid}"
    """The options that give a tmpfs to the container's user."""


DOCKER = Dialect("local", {"max-size": "20m", "max-file": "2", "compress": "false"})
# By default it allows 2,048 threads, which the loader workers of a large host exceed.
PODMAN = Dialect("k8s-file", {"max-size": "40m"}, pids_limit=-1, splits_mounts_at_commas=True, tmpfs_owner="U")


class EngineTraits(Struct, frozen=True):
    """The properties of an engine that shape a request to it."""

    rootless: bool
    may_lock_memory: bool
    """Whether `--ulimit memlock=-1` will work, as far as is known."""
    host_path: Callable[[str], str]
    gpu_request: Callable[[Sequence[Gpu]], GpuRequest] = GpuAccess().request
    dialect: Dialect = DOCKER
    shm_bytes: int | None = None
    """The size of the host's /dev/shm."""

    @property
    def has_overlay_volumes(self) -> bool:
        """Whether it can mount an overlay. Podman's socket drops a volume's options, and gives an empty volume."""
        return not self.rootless and self.dialect is DOCKER


class ContainerRequest(Struct, frozen=True):
    """Everything that the engine is told about a job's container."""

    name: str
    plan: Plan
    placement: Placement
    env: dict[str, str]
    mounts: tuple[Mount, ...]
    labels: dict[str, str]
    user: str
    groups: tuple[str, ...]
    ulimits: dict[str, Ulimit]
    gpus: GpuRequest
    dialect: Dialect
    interactive: bool = False
    from_files: "FileVariables | None" = None
    """The variables of `env_file`, which are secrets. None of them is in `env`."""
    shm_bytes: int | None = None
    overlay_options: str | None = None
    """With these, the project's place has an overlay instead of a bind mount."""
    wrapper: tuple[str, ...] = ()
    """What runs the command in place of the image's entrypoint."""

    def recording_its_ending(self, image_entrypoint: Sequence[str], stop_signal: int) -> "ContainerRequest":
        """Return the request with the guard's script around the entrypoint and the command."""
        env = dict(self.env)
        receiver = "group" if env.pop("TINI_KILL_PROCESS_GROUP", None) else "program"
        # A shell drops variables with names like a.b.
        dropped = [f"{name}={value}" for name, value in env.items() if not name.isidentifier()]
        script = ("/bin/sh", f"{GUARD_DIR}/entrypoint.sh", str(stop_signal), receiver)
        kept = image_entrypoint if self.plan.job.entrypoint is None else ()
        return replace(self, env=env, wrapper=(*script, *(["env", *dropped] if dropped else []), *kept))

    @property
    def entrypoint(self) -> tuple[str, ...]:
        """The program that takes the place of the image's entrypoint, or nothing if that stays."""
        return self.wrapper or (() if self.plan.job.entrypoint is None else self.plan.command[:1])

    @property
    def arguments(self) -> tuple[str, ...]:
        """What follows the entrypoint."""
        return self.plan.command if self.wrapper else self.plan.command[len(self.entrypoint) :]

    @property
    def tmpfs(self) -> dict[str, str]:
        """The options of each tmpfs. One inside a mount takes its mount point's mode, so it must be the user's."""
        uid, _, gid = self.user.partition(":")
        found = dict(self.plan.job.tmpfs)
        for path, options in found.items():
            if "id=" not in options and any(path.startswith(f"{mount.target}/") for mount in self.mounts):
                found[path] = f"{options},{self.dialect.tmpfs_owner.format(uid=uid, gid=gid)}".lstrip(",")
        # What a killed job leaves in the host's own would hold RAM for good.
        if self.plan.job.ipc == "host" and not any(Path(_SHM).is_relative_to(mount.target) for mount in self.mounts):
            found.setdefault(_SHM, "exec,mode=1777" + (f",size={self.shm_bytes}" if self.shm_bytes else ""))
        return found

    @property
    def published_ports(self) -> tuple[Port, ...]:
        """The ports that the engine must pass on. On the host's network there are none."""
        return () if self.plan.job.network == "host" else self.plan.ports

    def docker_run(self) -> list[str]:
        """Return the arguments of an equal `docker run`. Secrets appear by name, so it takes them from its caller."""
        job, placement = self.plan.job, self.placement
        options: list[tuple[str, object]] = [
            ("name", self.name),
            *self.gpus.options(),
            ("ipc", job.ipc),
            ("shm-size", job.shm_size_mib and f"{job.shm_size_mib}m"),
            ("network", job.network),
            *(("publish", f"127.0.0.1:{port.host}:{port.container}") for port in self.published_ports),
            ("cpuset-cpus", ",".join(map(str, placement.cores))),
            ("memory", placement.ram_mib and f"{placement.ram_mib}m"),
            ("memory-swap", placement.ram_mib and f"{placement.ram_mib}m"),
            ("user", self.user),
            *(("group-add", group) for group in self.groups),
            *(("ulimit", f"{name}={limit}") for name, limit in self.ulimits.items()),
            *(("cap-add", name) for name in job.cap_add),
            *(("device", device) for device in job.devices),
            *(("tmpfs", f"{path}:{options}".removesuffix(":")) for path, options in self.tmpfs.items()),
            *(("entrypoint", program) for program in self.entrypoint),
            ("workdir", job.workdir),
            ("stop-timeout", str(math.ceil(job.stop_grace))),
            ("pids-limit", self.dialect.pids_limit),
            ("log-driver", self.dialect.log_driver),
            *(("log-opt", f"{name}={value}") for name, value in self.dialect.log_options.items()),
            *(("mount", _mount_option(mount)) for mount in self.mounts),
            *(("env", f"{name}={value}") for name, value in self.env.items()),
            *(("env", name) for name in job.secrets),
            *self._env_file_options(),
            *(("label", f"{name}={value}") for name, value in self.labels.items()),
        ]
        flags = [f"--{name}={value}" for name, value in options if value]
        return ["docker", "run", "--rm", "--init", *flags, self.plan.image, *self.arguments]

    def _env_file_options(self) -> Iterator[tuple[str, str]]:
        if self.from_files and self.from_files.suits_docker:
            yield from (("env-file", path) for path in self.from_files.paths)
        elif self.from_files:
            yield from (("env", name) for name in self.from_files.values)


class OneShotRequest(Struct, frozen=True):
    """A short helper container without a network. It runs no CUDA, so it needs no reservation."""

    image: str
    command: tuple[str, ...]
    """It takes the place of the image's entrypoint."""
    user: str = "0:0"
    groups: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()
    gpus: GpuRequest = _NO_GPUS


def request_for(
    plan: Plan,
    placement: Placement,
    traits: EngineTraits,
    attempt: int,
    now: float,
    interactive: bool = False,
    expected_s: float | None = None,
    cards: Sequence[Gpu] = (),
    from_files: "FileVariables | None" = None,
) -> ContainerRequest:
    """Build the request for one attempt at a plan, on a placement and its cards."""
    job, user = plan.job, caller()
    name = labels.container_name(plan.id, attempt)
    # A preemptible job's time stands still while it is suspended, and a label cannot change. See `Deadline`.
    deadline = now + limit_s if (limit_s := longest_reservation_s(job)) and not job.preemptible else None
    held = Reservation(plan.id, plan.name, user, placement, deadline=deadline, expected_s=expected_s)
    held = replace(held, timeout_s=job.timeout, give_way_s=job.stop_grace if job.preemptible else None)
    ids, groups = ids_and_groups(job.user, traits.rootless)

    # torch calls getpass.getuser(), which fails for a uid without a passwd entry unless USER is set.
    env = {} if job.user == "root" else {"HOME": "/tmp", "USER": user, "LOGNAME": user}
    env |= plan.env_for(attempt)
    env["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
    # NGC images ask for all cards, which an engine whose default runtime is NVIDIA's would grant.
    gpus = traits.gpu_request(cards) if cards else _NO_GPUS
    env["NVIDIA_VISIBLE_DEVICES"] = gpus.visible_devices
    if from_files:
        env, values = with_env_files(env, from_files.values)
        from_files = replace(from_files, values=values)

    overlay = None
    if plan.overlay:
        view = next(mount.source for mount in plan.mounts if mount.target == PROJECT_DIR)
        overlay = overlay_options(*map(traits.host_path, (plan.overlay.project, view, plan.overlay.work_folder)))
    return ContainerRequest(
        name=name,
        plan=plan,
        placement=placement,
        env=env,
        mounts=tuple(replace(mount, source=traits.host_path(mount.source)) for mount in plan.mounts),
        labels=labels.write(held, name),
        user=ids,
        groups=groups,
        ulimits=(_STACK | _MEMLOCK if traits.may_lock_memory else _STACK) | job.ulimits,
        gpus=gpus,
        dialect=traits.dialect,
        interactive=interactive,
        from_files=from_files,
        shm_bytes=traits.shm_bytes,
        overlay_options=overlay,
    )


def root_job_gid() -> int:
    """Return the group of the caller's `user: root` jobs, which tells their files from those of other root processes.

    It has the number of the caller's uid, since several users may have one primary group.
    """
    return os.getuid()


def ids_and_groups(user: str, rootless: bool) -> tuple[str, tuple[str, ...]]:
    """Return the `uid:gid` and the further groups of a container, for a job's `user`."""
    if user not in ("caller", "root"):
        return user, ()
    if rootless:  # The engine maps the caller to 0, and can map none of the caller's other groups.
        return "0:0", ()
    uid, gid, groups = (0, root_job_gid(), [0]) if user == "root" else (os.getuid(), os.getgid(), os.getgroups())
    return f"{uid}:{gid}", tuple(map(str, sorted(set(groups) - {gid})))


def _mount_option(mount: Mount) -> str:
    """Format a mount for `--mount`, which takes a line of CSV."""
    fields = ["type=bind", f"source={mount.source}", f"target={mount.target}"] + ["readonly"] * mount.read_only
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(fields)
    return line.getvalue()[:-1]
