"""Translates our requests into the body of Docker's `/containers/create`."""

import math
import os
from collections.abc import Sequence
from typing import Any

from launcher.errors import Exit, LaunchError
from launcher.job import PROJECT_DIR, Mount
from launcher.job.definition import Device
from launcher.runtime import cdi
from launcher.runtime.gpu_access import GpuMethod, GpuRequest
from launcher.runtime.request import ContainerRequest, Dialect, OneShotRequest


def for_job(request: ContainerRequest, proxy_env: Sequence[str]) -> dict[str, Any]:
    """Return the body for a job's container. This is the one place where its secrets are read."""
    job, placement = request.plan.job, request.placement
    env = request.env | {name: os.environ[name] for name in job.secrets}
    env |= request.from_files.values if request.from_files else {}
    ports = {f"{port.container}/tcp": str(port.host) for port in request.published_ports}
    log = {"Type": request.dialect.log_driver, "Config": request.dialect.log_options}
    return {
        "Image": request.plan.image,
        "Entrypoint": request.entrypoint or None,
        "Cmd": request.arguments,
        "Env": [*proxy_env, *(f"{name}={value}" for name, value in env.items())],
        "Labels": request.labels,
        "User": request.user,
        "WorkingDir": job.workdir,
        "ExposedPorts": {name: {} for name in ports},
        "StopTimeout": math.ceil(job.stop_grace),
        **dict.fromkeys(("AttachStdout", "AttachStderr"), True),
        **dict.fromkeys(("Tty", "AttachStdin", "OpenStdin", "StdinOnce"), request.interactive),
        "HostConfig": {
            "Init": True,
            "IpcMode": job.ipc,
            "ShmSize": (job.shm_size_mib or 0) * 2**20,
            "NetworkMode": job.network or "default",
            "PortBindings": {name: [{"HostIp": "127.0.0.1", "HostPort": number}] for name, number in ports.items()},
            **_gpus(request.gpus),
            "CpusetCpus": ",".join(map(str, placement.cores)),
            "Memory": placement.ram_mib * 2**20,
            "MemorySwap": placement.ram_mib * 2**20,
            "GroupAdd": list(request.groups) or None,
            "Ulimits": [{"Name": name, "Soft": each.soft, "Hard": each.hard} for name, each in request.ulimits.items()],
            "CapAdd": list(job.cap_add) or None,
            "Tmpfs": request.tmpfs or None,
            "Devices": _devices(request.gpus, job.devices),
            "PidsLimit": request.dialect.pids_limit,
            **_mounts(request.mounts, request.dialect, request.overlay_options),
            "LogConfig": {"Type": "none"} if request.interactive else log,
        },
    }


def for_one_shot(request: OneShotRequest, dialect: Dialect) -> dict[str, Any]:
    """Return the body for a helper container."""
    return {
        "Image": request.image,
        "Entrypoint": request.command[:1],
        "Cmd": request.command[1:],
        "Env": [f"NVIDIA_VISIBLE_DEVICES={request.gpus.visible_devices}"],
        "User": request.user,
        "HostConfig": {
            "NetworkMode": "none",
            "GroupAdd": request.groups or None,
            "Devices": _devices(request.gpus),
            **_mounts(request.mounts, dialect),
            **_gpus(request.gpus),
        },
    }


def _devices(gpus: GpuRequest, others: Sequence[Device] = ()) -> list[dict[str, str]]:
    devices = [(node, node, "rwm") for node in gpus.nodes] + [(d.source, d.target, d.permissions) for d in others]
    return [dict(zip(("PathOnHost", "PathInContainer", "CgroupPermissions"), each, strict=True)) for each in devices]


def _mounts(mounts: Sequence[Mount], dialect: Dialect, overlay_options: str | None = None) -> dict[str, Any]:
    """The older form, `Binds`, splits at colons instead."""
    volumes = []
    if overlay_options:
        mounts = [mount for mount in mounts if mount.target != PROJECT_DIR]
        driver = {"Name": "local", "Options": {"type": "overlay", "device": "overlay", "o": overlay_options}}
        volumes = [{"Type": "volume", "Target": PROJECT_DIR, "VolumeOptions": {"NoCopy": True, "DriverConfig": driver}}]
    older = [m for m in mounts if dialect.splits_mounts_at_commas and {",", '"'} & set(m.source + m.target)]
    newer = [mount for mount in mounts if mount not in older]
    if both := next((mount for mount in older if ":" in mount.source + mount.target), None):
        message = f"Podman cannot mount {both.source} at {both.target}: it takes a colon or a comma in them, not both"
        raise LaunchError(Exit.JOB_FILE, "job_file", message, "Rename it.")
    binds = [{"Type": "bind", "Source": m.source, "Target": m.target, "ReadOnly": m.read_only} for m in newer]
    return {
        "Mounts": [*volumes, *binds],
        "Binds": [f"{m.source}:{m.target}:{'ro' if m.read_only else 'rw'}" for m in older] or None,
    }


def _gpus(request: GpuRequest) -> dict[str, Any]:
    if not request.names:
        return {}
    if request.method is GpuMethod.RUNTIME:
        return {"Runtime": "nvidia"}
    if request.method is GpuMethod.CDI:
        return {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": [f"{cdi.KIND}={name}" for name in request.names]}]}
    return {"DeviceRequests": [{"DeviceIDs": request.names, "Capabilities": [["gpu"]]}]}
