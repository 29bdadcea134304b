"""Parses and checks `entrypoint`, `devices`, `cap_add`, `tmpfs` and `ulimits`. A wrong value raises ValueError.

None may give a job a GPU that it has not reserved.
The forms are Compose's: https://github.com/compose-spec/compose-spec/blob/main/05-services.md
"""

import os
import posixpath
import re
import shlex
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from launcher.errors import suppress_and_log
from launcher.job.definition import Command, Device, Mount, Ulimit
from launcher.spelling import closest

# From capabilities(7).
_CAPABILITIES = (
    *("AUDIT_CONTROL", "AUDIT_READ", "AUDIT_WRITE", "BLOCK_SUSPEND", "BPF", "CHECKPOINT_RESTORE", "CHOWN"),
    *("DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "IPC_LOCK", "IPC_OWNER", "KILL", "LEASE"),
    *("LINUX_IMMUTABLE", "MAC_ADMIN", "MAC_OVERRIDE", "MKNOD", "NET_ADMIN", "NET_BIND_SERVICE", "NET_BROADCAST"),
    *("NET_RAW", "PERFMON", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_ADMIN", "SYS_BOOT", "SYS_CHROOT"),
    *("SYS_NICE", "SYS_PACCT", "SYS_PTRACE", "SYS_RESOURCE", "SYS_TIME", "SYS_TTY_CONFIG", "SYSLOG", "WAKE_ALARM"),
)
_REFUSED_CAPABILITIES = ("ALL", "SYS_MODULE", "SYS_RAWIO")
"""They reach the hardware past the engine's list of a container's devices."""
# Those that Docker takes: https://github.com/docker/go-units/blob/master/ulimit.go
ULIMITS = (
    *("core", "cpu", "data", "fsize", "locks", "memlock", "msgqueue", "nice", "nofile", "nproc", "rss", "rtprio"),
    *("rttime", "sigpending", "stack"),
)
# From tmpfs(5) and mount(8).
_TMPFS_OPTION = (
    r"defaults|r[ow]|a?sync|dirsync|(?:no)?(?:exec|suid|dev|mand|atime|diratime|relatime|strictatime)"
    r"|size=[0-9]+[kKmMgGtT%]?|nr_(?:inodes|blocks)=[0-9]+[kKmMgG]?|mode=[0-7]{3,5}|[ug]id=[0-9]+|mpol=[\w:=-]+"
)
_PERMISSIONS = r"(?!.*(.).*\1)[rwm]{1,3}"

# Beside NVIDIA's own: DRM, AMD's compute driver, WSL's GPU, cards bound for virtual machines, Tegra, physical memory.
_GPU_PATH = r"/dev/(?:nvidia[^/]*|dri|kfd|dxg|vfio|nvhost[^/]*|nvgpu|nvmap|mem)(?:/.*)?|/dev"
# https://www.kernel.org/doc/Documentation/admin-guide/devices.txt has NVIDIA's and DRM's. Others are set at boot.
_FIXED_GPU_MAJORS = {195, 226}
# NVIDIA's container toolkit can be set to give a container the cards that are named by mounts in this folder.
_DEVICE_LIST = r"(?:/var)?/run/nvidia-container-devices(?:/.*)?"
_OPTIONAL_HARDWARE = r"/dev/(?:infiniband|gdrdrv|knem|xpmem|fuse|kvm|net/tun)(?:/.*)?"
"""Absent from many machines on which a job file is checked, so that its absence is no sign of a typing error."""
_USE_GPUS = "ask for cards with `gpus`, which reserves them"


def entrypoint(value: Command) -> tuple[str, ...]:
    """Return the words of an entrypoint. A string is split as a shell would split it, but no shell runs it."""
    words = tuple(shlex.split(value)) if isinstance(value, str) else value
    if any("${{" in word for word in words):
        raise ValueError("cannot use ${{ … }}; put that into command")
    if isinstance(value, str) and (operator := next((word for word in words if word in ("&&", "||", "|", ";")), None)):
        raise ValueError(f"no shell runs it, so {operator} has no meaning; put the steps into command")
    if words[:1] == ("",) and words[1:]:
        raise ValueError("its first word is empty")
    return () if words == ("",) else words


def split_device(text: str) -> dict[str, str]:
    """Split `SOURCE[:TARGET][:PERMISSIONS]` into the keys of the long form."""
    source, *rest = text.split(":")
    if "=" in source and not source.startswith("/"):
        return {"source": text}
    if len(rest) > 2:
        raise ValueError(f"{text!r} is not SOURCE, SOURCE:TARGET or SOURCE:TARGET:PERMISSIONS")
    names = ("permissions",) if len(rest) == 1 and re.fullmatch(_PERMISSIONS, rest[0]) else ("target", "permissions")
    return {"source": source, **dict(zip(names, rest, strict=False))}


def device(values: Mapping[str, str]) -> Device:
    """Make a device of the keys of its long form."""
    source, permissions = values["source"], values.get("permissions", "rwm")
    if "=" in source and not source.startswith("/"):
        raise ValueError(
            f"{source} is a CDI name, which can give the job GPUs that it has not reserved; "
            "ask for cards with `gpus`, and name other devices by their paths"
        )
    if not re.fullmatch(_PERMISSIONS, permissions):
        raise ValueError(f"{permissions!r} is not a set of the permissions r, w and m")
    return Device(_absolute(source), _absolute(values.get("target", source)), permissions)


def capability(text: str) -> str:
    """Return a capability's name in capitals and without `CAP_`."""
    name = text.strip().upper().removeprefix("CAP_")
    if name in _REFUSED_CAPABILITIES:
        raise ValueError(
            f"{name} would let the job reach GPUs that it has not reserved; "
            "name what it needs, like IPC_LOCK for InfiniBand, or SYS_ADMIN and SYS_PTRACE for profilers"
        )
    if name not in _CAPABILITIES:
        guess = closest(name.replace("-", "_"), _CAPABILITIES)
        raise ValueError(f"{text!r} is not a capability of Linux; write one an item, like {guess or 'IPC_LOCK'}")
    return name


def tmpfs(items: Sequence[str]) -> dict[str, str]:
    """Return the options of each path, from items like `/scratch:size=1g,exec`."""
    found: dict[str, str] = {}
    for item in items:
        if re.fullmatch(_TMPFS_OPTION, item):
            raise ValueError(f"{item} is an option, and not a path; in [ ], quote an item that has a comma")
        path, _, options = item.partition(":")
        if (path := _absolute(path)) in found:
            raise ValueError(f"names {path} twice")
        # The kernel takes 1g, but neither 1gb nor 1GiB.
        found[path] = re.sub(r"(?<=\bsize=)([0-9]+[kKmMgGtT])i?[bB]\b", r"\1", options)
        for option in found[path].split(",") if options else ():
            if not re.fullmatch(_TMPFS_OPTION, option):
                raise ValueError(f"{option!r} is not an option of tmpfs; write them like {path}:size=1g,mode=1777,exec")
    return found


def ulimit_value(text: str) -> int:
    """Parse a limit. -1 stands for none."""
    if text.lower() == "unlimited":
        return -1
    if not re.fullmatch(r"-1|[0-9]{1,19}", text) or int(text) >= 2**63:
        raise ValueError(f"{text!r} is neither a whole number nor -1 for no limit; two limits are {{soft: 1, hard: 2}}")
    return int(text)


def ulimit(value: int | Mapping[str, int]) -> Ulimit:
    """Make a limit of one number, or of `soft` and `hard`."""
    limit = Ulimit(value, value) if isinstance(value, int) else Ulimit(**value)
    if limit.hard != -1 and not 0 <= limit.soft <= limit.hard:
        raise ValueError(f"soft is more than hard, which is {limit.hard}")
    return limit


def _absolute(path: str) -> str:
    if not path.startswith("/") or ":" in path:
        raise ValueError(f"{path!r} is not an absolute path without a colon")
    return posixpath.normpath("/" + path.lstrip("/"))


def check_device(device: Device) -> None:
    """Raise ValueError for a device that leads to a GPU, or that is none."""
    real = os.path.realpath(device.source)
    if real == "/" or leads_to_gpu(device.source):
        raise ValueError(f"{device.source} would give the job GPUs that it has not reserved; {_USE_GPUS}")
    if re.fullmatch(_GPU_PATH, device.target):
        raise ValueError(f"{device.target} is where the job's GPUs appear; choose another target")
    if not os.path.exists(real):
        if re.fullmatch(_OPTIONAL_HARDWARE, real):
            return
        raise ValueError(f"{device.source} does not exist, or you may not see it")
    inside = list(_entries(real)) if real.startswith("/dev/") else []
    if gpu := next(filter(leads_to_gpu, inside), None):
        raise ValueError(f"{device.source} holds {gpu}, which is a GPU's; {_USE_GPUS}")
    if not any(map(_is_device, (real, *inside))):
        raise ValueError(
            f"{device.source} is neither a device nor a folder of devices in /dev; files go under `mounts`"
        )


def check_mount(mount: Mount) -> None:
    """Raise ValueError if a mount is missing or asks for GPUs. One of a device is harmless: no job may open it."""
    if re.fullmatch(_DEVICE_LIST, mount.target):
        raise ValueError(f"a mount at {mount.target} could give the job GPUs that it has not reserved; {_USE_GPUS}")
    if not os.path.exists(mount.source):
        raise ValueError(f"{mount.source} does not exist, or you may not see it")


def _is_device(path: str) -> bool:
    """Tell whether a path is a device node, or a link to one."""
    with suppress_and_log(f"look at {path}", OSError):
        return stat.S_IFMT(os.stat(path).st_mode) in (stat.S_IFCHR, stat.S_IFBLK)
    return False


def leads_to_gpu(path: str) -> bool:
    """Tell whether a path is a GPU's device, a folder of them, or a link to either."""
    if re.fullmatch(_GPU_PATH, path) or re.fullmatch(_GPU_PATH, os.path.realpath(path)):
        return True
    with suppress_and_log(f"look at {path}", OSError):
        status = os.stat(path)
        return stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) in _gpu_majors()
    return False


def _gpu_majors() -> set[int]:
    with suppress_and_log("read the kernel's list of drivers", OSError):
        listed = re.findall(r"(?m)^\s*([0-9]+) (?:nvidia|kfd|vfio)", Path("/proc/devices").read_text())
        return _FIXED_GPU_MAJORS | set(map(int, listed))
    return _FIXED_GPU_MAJORS


def _entries(folder: str) -> Iterator[str]:
    for top, folders, files in os.walk(folder):
        yield from (os.path.join(top, name) for name in (*folders, *files))
