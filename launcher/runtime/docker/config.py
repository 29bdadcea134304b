"""Translates our requests into the arguments of the SDK's `create_container`."""

import math
import os
from collections.abc import Sequence
from typing import Any

from launcher.job import Mount
from launcher.runtime.request import LOG_OPTIONS, ContainerRequest, OneShotRequest


def for_job(request: ContainerRequest) -> dict[str, Any]:
    """Return the arguments for a job's container. This is the one place where its secrets are read."""
    job, placement = request.plan.job, request.placement
    return {
        "image": request.plan.image,
        "command": list(request.plan.command),
        "name": request.name,
        "environment": request.env | {name: os.environ[name] for name in job.secrets},
        "labels": request.labels,
        "user": request.user,
        "working_dir": job.workdir,
        "stop_timeout": math.ceil(job.stop_grace),
        "tty": request.interactive,
        "stdin_open": request.interactive,
        "host_config": {
            "Init": True,
            "IpcMode": job.ipc,
            "ShmSize": (job.shm_size_mib or 0) * 2**20,
            "NetworkMode": job.network or "default",
            "DeviceRequests": _device_requests(placement.gpus),
            "CpusetCpus": ",".join(map(str, placement.cores)),
            "Memory": placement.ram_mib * 2**20,
            "MemorySwap": placement.ram_mib * 2**20,
            "GroupAdd": list(request.groups) or None,
            "Ulimits": [{"Name": name, "Soft": limit, "Hard": limit} for name, limit in request.ulimits.items()],
            "Mounts": _binds(request.mounts),
            "LogConfig": {"Type": "none"} if request.interactive else {"Type": "local", "Config": LOG_OPTIONS},
        },
    }


def for_one_shot(request: OneShotRequest) -> dict[str, Any]:
    """Return the arguments for a helper container."""
    host = {"NetworkMode": "none", "Mounts": _binds(request.mounts), "DeviceRequests": _device_requests(request.gpus)}
    arguments = {"image": request.image, "command": list(request.command), "host_config": host}
    if not request.gpus:
        arguments["environment"] = {"NVIDIA_VISIBLE_DEVICES": "void"}
    if request.as_root:
        arguments |= {"entrypoint": list(request.command[:1]), "command": list(request.command[1:]), "user": "0:0"}
    return arguments


def _binds(mounts: Sequence[Mount]) -> list[dict[str, Any]]:
    return [{"Type": "bind", "Source": m.source, "Target": m.target, "ReadOnly": m.read_only} for m in mounts]


def _device_requests(uuids: Sequence[str]) -> list[dict[str, Any]] | None:
    return [{"DeviceIDs": list(uuids), "Capabilities": [["gpu"]]}] if uuids else None
