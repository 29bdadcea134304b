"""The failures that we recognise in what the engine, its GPU hook or the SDK says."""

import re

from launcher.diagnosis import hints
from launcher.diagnosis.evidence import Diagnosis, Evidence
from launcher.diagnosis.signatures import Signature

_ENGINE = "the messages of Docker Engine"
_SDK = "https://github.com/docker/docker-py"
_HOOK = "https://github.com/NVIDIA/libnvidia-container"
_TOOLKIT = "https://github.com/NVIDIA/nvidia-container-toolkit"

# The first row that matches wins. Case does not matter.
SIGNATURES = (
    Signature(
        "toolkit_snap",
        r"(?:nvidia|CDI).{0,600}/snap/docker/|/snap/docker/.{0,600}(?:nvidia|CDI)",
        "Docker from a snap brings its own NVIDIA toolkit, and the host's breaks it. Remove nvidia-container-toolkit "
        "and libnvidia-container1 from the host, see that `nvidia-smi` works, and run `sudo snap restart docker`.",
        "https://github.com/canonical/docker-snap: README.md, NVIDIA support",
    ),
    Signature(
        "cdi_outdated",
        r"unresolvable CDI devices|failed to stat CDI host device|CDI device injection failed"
        r"|(?:fulfil mount request|cannot stat|error mounting).{0,200}(?:libnvidia|libcuda).{0,300}no such file",
        "The engine gives GPUs through CDI, whose specification lacks this card or is of another driver. Run\n"
        "`sudo nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml` if that file exists, since it wins.\n"
        "Otherwise write /etc/cdi/nvidia.yaml. Do so again after each change of driver or cards.",
        "https://github.com/cncf-tags/container-device-interface: pkg/cdi/cache.go, container-edits_unix.go",
    ),
    Signature(
        "toolkit_mode",
        r"invoking the NVIDIA Container Runtime Hook directly",
        "In its modes `cdi` and `csv`, the NVIDIA Container Toolkit needs its own runtime, which Docker lacks. Run\n"
        "`sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker`.",
        f"{_TOOLKIT}: cmd/nvidia-container-runtime-hook/hook_config.go",
    ),
    Signature(
        "gpu_unknown",
        r"failed to get device handle from (?:UUID|index)|device error: \S{1,100}: unknown device"
        r"|unsupported device id",
        "The NVIDIA Container Toolkit does not find this card. See whether `nvidia-smi -L` still lists it, and what "
        "`dmesg` says. `launch doctor` tries each card.",
        f"{_TOOLKIT}: pkg/nvcdi/lib-nvml.go, lib-csv.go; {_HOOK}: src/cli/common.c",
    ),
    Signature(
        "toolkit_missing",
        r"could not select device driver|unknown or invalid runtime name: nvidia"
        r"|failed to discover GPU vendor|no known GPU vendor found"
        r"|nvidia-container-(?:runtime-hook|cli).{0,40}(?:not found|no such file or)"
        r'|nvidia-container-runtime"?: (?:executable file not found|no such file or)',
        "Docker cannot hand out GPUs. Install the NVIDIA Container Toolkit (package "
        "nvidia-container-toolkit), then run\n"
        "`sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker`.\n"
        "Docker from a snap brings its own, and must not get the host's: run `sudo snap restart docker`.",
        "https://github.com/NVIDIA/nvidia-docker/issues/1034",
    ),
    Signature("driver", r"unsatisfied condition: cuda ?>=", hints.driver, f"{_HOOK}: src/cli/dsl.c"),
    Signature(
        "driver",
        r"driver/library version mismatch|ERROR_LIB_RM_VERSION_MISMATCH",
        "The driver was upgraded, and the old kernel module is still loaded. Reboot the host.",
        "NVML: NVML_ERROR_LIB_RM_VERSION_MISMATCH",
    ),
    Signature(
        "driver",
        r"nvml error: driver not loaded|load library failed: libnvidia-ml"
        r"|failed to initialize NVML: (?:Driver Not Loaded|ERROR_DRIVER_NOT_LOADED|ERROR_LIBRARY_NOT_FOUND)",
        "The engine finds no NVIDIA driver. See whether `nvidia-smi` works on its machine; Docker Desktop "
        "for Linux does not see the host's driver. Docker from a snap finds it after `sudo snap restart docker`.",
        f"https://github.com/NVIDIA/nvidia-docker/issues/1711; {_TOOLKIT}: pkg/nvcdi/lib-nvml.go",
    ),
    Signature(
        "toolkit_rootless",
        r"nvidia-container-cli.{0,300}(?:bpf_prog_query|devices\.allow).{0,80}(?:not permitted|denied)",
        "A rootless engine cannot set device rules: put `no-cgroups = true` in "
        "/etc/nvidia-container-runtime/config.toml.\n"
        "That setting is host-wide, and breaks GPU containers of an engine that runs as root.",
        f"{_HOOK}/issues/154",
    ),
    Signature(
        "rootless_ipc",
        r"mount mqueue.{0,120}not permitted",
        "Rootless Docker before 23.0 cannot share the host's IPC. Upgrade it, or set `ipc: private` and `shm_size`.",
        "https://github.com/moby/moby/pull/44863",
    ),
    Signature(
        "ulimit_refused",
        # 8 is memlock. We ask for that ourselves, and start again without it.
        r"error setting rlimit type (?!8\b)|setrlimit `RLIMIT_(?!MEMLOCK)",
        "The engine may not raise a limit that far. Lower it under `ulimits`; for `nofile`, "
        "`cat /proc/sys/fs/nr_open` shows the most that the kernel allows.",
        "https://github.com/opencontainers/runc: libcontainer/init_linux.go",
    ),
    Signature(
        "device_missing",
        r"error gathering device information",
        "The engine's host lacks a device that the job names under `devices`. Load its driver, or take it out.",
        "https://github.com/moby/moby: oci/devices_linux.go",
    ),
    Signature(
        "network_missing",
        r"\bnetwork [\w.-]{1,300} not found|unable to find network with name",
        "The engine has no network of the name under `network`. `docker network ls` lists those that it has.",
        f"{_ENGINE} and Podman",
    ),
    Signature(
        "disk_full",
        r"no space left on device|disk quota exceeded",
        "The engine's disk is full. `docker system df` shows what fills it; "
        "remove images that nobody needs with `docker image rm`.",
        "errno: ENOSPC, EDQUOT",
    ),
    Signature(
        "credential_helper",
        r"docker-credential-|credentials store error|error getting credentials",
        "Docker's credential helper does not work. Install it, or remove `credsStore` and `credHelpers` "
        "from ~/.docker/config.json.",
        f"{_SDK}: docker/credentials/store.py",
    ),
    Signature(
        "engine_permission",
        r"connection aborted.{0,20}PermissionError|permission denied while trying to connect"
        r"|docker\.sock.{0,40}permission denied|permission denied.{0,80}(?:docker\.sock|socket)",
        "You may not use Docker's socket. Run `sudo usermod -aG docker $USER`, then log in again.",
        f"{_SDK}: docker/api/client.py",
    ),
    Signature(
        "engine_down",
        r"connection aborted.{0,20}(?:FileNotFound|ConnectionRefused)Error|is the docker daemon running",
        "No engine answers. Start it with `sudo systemctl start docker`, or check DOCKER_HOST and `docker context ls`.",
        f"{_SDK}: docker/api/client.py",
    ),
    Signature(
        "registry_limit",
        r"toomanyrequests|429 Too Many Requests",
        "The registry limits pulls. Try later, or `docker login` for a higher limit.",
        _ENGINE,
    ),
    Signature(
        "registry_login",
        r"unauthorized|authentication required|pull access denied|no basic auth credentials"
        r"|access to the resource is denied|denied: .{0,300}Access Denied|Incorrect Repository Format"
        r"|failed to fetch (?:anonymous|oauth) token.{0,600}\b40[13]\b",
        "The registry wants a login, or has no image of that name. Run `docker login REGISTRY`; for nvcr.io "
        "the user is `$oauthtoken` and the password an NGC API key.\n"
        "An expired login fails for public images too: `docker logout nvcr.io`.\n"
        "A name there has the form nvcr.io/nvidia/pyg:TAG, and nvcr.io refuses some countries and networks.",
        f"{_ENGINE}, containerd and nvcr.io",
    ),
    Signature(
        "image_platform",
        r"no matching manifest for|exec format error",
        "The image is not built for this host's processor. `docker manifest inspect IMAGE` lists its kinds.",
        _ENGINE,
    ),
    Signature(
        "image_missing",
        r"manifest unknown|manifest for .{1,300} not found|failed to resolve reference .{1,600}: not found",
        "The registry has no such tag. NVIDIA does not publish PyG every month; its tags are listed at "
        "https://catalog.ngc.nvidia.com/orgs/nvidia/containers/pyg/tags",
        _ENGINE,
    ),
    Signature(
        "registry_unreachable",
        r"dial tcp|TLS handshake timeout|Client\.Timeout exceeded|x509: ",
        "The engine cannot reach the registry, or does not trust its certificate. It has proxy settings of "
        "its own, apart from your shell's: see `docker info`.",
        "Go's net and crypto/x509 packages",
    ),
)


def diagnose_engine(message: str) -> Diagnosis | None:
    """Name the cause of an error message from the engine, or return None."""
    for row in SIGNATURES:
        if re.search(row.pattern, message, re.IGNORECASE):
            return row.diagnosis(Evidence(), message)
    return None
