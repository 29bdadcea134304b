"""The hints that draw on what is known of the job. One that is a function takes that, and the text that matched."""

import re
from pathlib import PurePosixPath
from posixpath import join, normpath
from string import Template

from launcher.diagnosis.cuda_errors import last_oom
from launcher.diagnosis.evidence import Evidence
from launcher.host import as_devices
from launcher.job import DATA_DIR, OUTPUT_DIR, PROJECT_DIR
from launcher.units import format_size

_P2P = "Between consumer cards, try NCCL_P2P_DISABLE=1, as `env: {NCCL_P2P_DISABLE: 1}`."
_SMALL_SHM = "With `ipc: private`, /dev/shm is often too small: raise `shm_size`, or set `ipc: host`."
_INTERFACE = "Between nodes, name the network's interface in `env` as NCCL_SOCKET_IFNAME."


def filled(hint: str, evidence: Evidence) -> str:
    """Put what is known of the job in place of a hint's `$names`. A line that does not apply to the job is left out."""
    facts = {
        "cache": f"{evidence.data_dir or 'the dataset cache'} ({DATA_DIR} in the container)",
        "cards": f" ({as_devices(evidence.gpus)})" if evidence.gpus else "",
        "p2p": _P2P if evidence.may_hang_in_p2p else "",
        "small_shm": _SMALL_SHM if evidence.ipc != "host" else "",
        "interface": _INTERFACE if evidence.job and evidence.job.nodes > 1 else "",
    }
    return "\n".join(filter(None, Template(hint).safe_substitute(facts).split("\n")))


def cuda_oom(evidence: Evidence, text: str) -> str:
    """Say how much GPU memory was asked for and free, and who else was on the card."""
    oom = last_oom(text)
    card = evidence.gpus[0] if len(evidence.gpus) == 1 else None
    # torch's figures are of the very moment; ours are from a sample shortly before.
    free = _first(oom.free_mib if oom else None, evidence.free_mib)
    total = _first(oom.total_mib if oom else None, card.total_mib if card else None)
    figures = {
        "asked for {} more": oom.asked_mib if oom else None,
        "peak {}": max(evidence.peak_mib or 0, oom.held_mib if oom else 0) or None,
        "{} free": free,
        "{} on the card": total,
        "the job's share {}": evidence.share_mib,
    }
    known = ", ".join(words.format(format_size(mib)) for words, mib in figures.items() if mib is not None)
    lines = [f"{card or 'The GPU'} ran out of memory{': ' if known else ''}{known}."]
    if evidence.neighbours:
        lines.append(f"Also on the card: {', '.join(evidence.neighbours)}.")
    if re.search(r"torch/serialization\.py|torch\.load", text):
        lines.append('torch.load puts tensors back on the GPU they were saved from: pass map_location="cpu".')
    if oom and total and oom.needed_mib > total:
        lines.append(f"It needs at least {format_size(oom.needed_mib)}, more than the whole card has.")
    elif evidence.share_mib or evidence.neighbours:
        lines.append("Raise `gpus.memory`, or ask for a whole GPU with `gpus: 1`.")
    if "Maximum pool size exceeded" in text:
        lines.append("RMM's pool could not grow: raise its maximum_pool_size, if the job sets one.")
    lines.append("Use smaller batches, or neighbour sampling (NeighborLoader) in place of the full graph.")
    return "\n".join(lines)


def device_ordinal(evidence: Evidence, text: str) -> str:
    """Say which CUDA devices the job really has."""
    if not evidence.gpus:
        return 'The job has no GPU. Give it `gpus: 1`, or use the CPU (torch.load takes map_location="cpu").'
    last = len(evidence.gpus) - 1
    devices = f"cuda:0 to cuda:{last}" if last else "only cuda:0"
    if "deserialize" in text:
        advice = 'The checkpoint was saved on another device: pass map_location="cuda:0" to torch.load.'
    else:
        advice = "Count from cuda:0 and leave CUDA_VISIBLE_DEVICES alone; `gpus` in the job file picks cards."
    return f"The job has {devices}, whichever cards it is given ({as_devices(evidence.gpus)}).\n{advice}"


def gpu_architecture(evidence: Evidence, text: str) -> str:
    """Say which cards the image has no kernels for."""
    cards = dict.fromkeys(
        f"{gpu.name} (compute capability {gpu.capability[0]}.{gpu.capability[1]})"
        for gpu in evidence.gpus
        if gpu.capability
    )
    return (
        f"torch or an extension in {evidence.image or 'the image'} has no kernels for "
        f"{' or '.join(cards) or 'this GPU'}.\n"
        "`launch check` names an NGC release that is built for it. An extension of your own needs that "
        "capability in TORCH_CUDA_ARCH_LIST."
    )


def driver(evidence: Evidence, text: str) -> str:
    """Say which driver the image needs."""
    if re.search(r"(?i)error 802\b", text):
        return (
            "CUDA could not start (error 802): GPUs that are joined by NVSwitch need the fabric manager.\n"
            "Start it with `sudo systemctl start nvidia-fabricmanager`; its version must be the driver's."
        )
    version = evidence.host.driver if evidence.host else None
    found = f"driver {version}" if version else "this host's driver"
    if built := re.search(r"built for NVIDIA Driver Release ([0-9]{3,4}(?:\.[0-9]{1,3})?)", text):
        needed = f"driver {built[1]} or later"
    elif cuda := re.search(r"(?:cuda ?>= ?|CUDA Version )([0-9]{1,2}\.[0-9]{1,2})", text):
        needed = f"a driver for CUDA {cuda[1]} or later"
    else:
        needed = "a driver as new as the image's CUDA"
    why = " Forward compatibility is for data-centre GPUs only." if re.search(r"(?i)error 804", text) else ""
    return (
        f"CUDA could not start on {found}, so no work was done on a GPU.{why}\n"
        f"Install {needed}, or use an older image; `launch check {evidence.image or 'IMAGE'}` says more."
    )


def shared_memory(evidence: Evidence, text: str) -> str:
    """Say whose /dev/shm was too small, which depends on `ipc`."""
    if evidence.ipc != "host":
        return "The container's own /dev/shm is too small. Raise `shm_size`, or set `ipc: host`."
    return (
        "With `ipc: host` the job uses the host's /dev/shm, which is full (`df -h /dev/shm`) or was emptied "
        "by logind's RemoveIPC when you logged out.\n"
        "Run `loginctl enable-linger`, or give the job `ipc: private` and a `shm_size`."
    )


def host_oom(evidence: Evidence, text: str) -> str:
    """Say that RAM ran out, and not GPU memory."""
    if evidence.ram_mib:
        found, advice = f"its {format_size(evidence.ram_mib)} of RAM", "Raise `ram`"
    else:
        found, advice = "the host's RAM", "Reserve enough with `ram`"
    return (
        f"The job ran out of {found}, not of GPU memory.\n"
        f"{advice}, or use fewer loader workers and ranks: each may hold its own copy of the graph."
    )


def permission(evidence: Evidence, text: str) -> str:
    """Say where a job may write. The path decides the advice, and is not repeated."""
    job, found = evidence.job, re.search(r"(?:denied|file system): '([^'\n]{1,4096})'", text)
    path = PurePosixPath(normpath(join(job.workdir if job else PROJECT_DIR, found[1]))) if found else None
    places = f"A job may write in {OUTPUT_DIR}, {DATA_DIR}, its code's folder, /tmp and its `mounts`."
    has_read_only_mount = job and any(each.read_only for each in (*job.mounts, *job.inputs))
    if "Read-only file system" in text and not has_read_only_mount and (not path or path.is_relative_to(PROJECT_DIR)):
        return (
            "The job wrote to something read-only, such as a file of the project that is too large for its view.\n"
            f"Move old checkpoints and logs out of the project, write to {OUTPUT_DIR}, or set `snapshot: false`."
        )
    if "Read-only file system" in text:
        return f"The job wrote to a folder that is mounted read-only.\n{places}"
    mounted = (PROJECT_DIR, DATA_DIR, OUTPUT_DIR, *(mount.target for mount in (job.mounts if job else ())))
    if (job and job.user == "root") or (path and any(map(path.is_relative_to, mounted))):
        return (
            "The job's user has no permission for a file or folder of the host.\n"
            "See its owner and mode there with `ls -ld`: an earlier container may have left it to root."
        )
    return (
        f"The job does not run as root, and has no permission for a path in the image.\n{places} "
        "Point it there, or set `user: root`. For a dataset's folder, `data_at` puts the cache in that place."
    )


def nccl_timeout(evidence: Evidence, text: str) -> str:
    """Say why ranks wait for each other in vain."""
    if evidence.may_hang_in_p2p and re.search(r"SeqNum=[12]\b", text):
        return f"NCCL's first collective operation never ended.\n{_P2P}"
    return (
        "One rank did not join a collective operation in time. Every rank must run the same number of "
        "batches, and none may evaluate or download alone for long.\n"
        "`env: {NCCL_DEBUG: INFO}` shows more."
    )


def missing_library(evidence: Evidence, text: str) -> str:
    """Say where a shared library would come from: the driver, CUDA or the system's packages."""
    if re.search(r"lib(?:cuda|nvidia-ml)\.so[.0-9]{0,20}: cannot", text):
        if evidence.gpus:
            return "The driver's libraries did not reach the container. Run `launch doctor --probe`."
        return "The program needs the driver's libraries, which only a job with a GPU has. Give it `gpus: 1`."
    if re.search(r"lib(?:cu(?:d|blas|sparse|rand|solver|fft|pti)|nv|nccl|torch|c10)\w{0,30}\.so", text):
        return (
            "A package needs a CUDA or torch library that the image does not have in that version.\n"
            "Install the build of that package that is made for the image's torch and CUDA, or choose another `image`."
        )
    return (
        "The image lacks a system library. Add its package in a Dockerfile, with `image: {build: .}`.\n"
        "OpenCV needs libgl1, or `pip: [opencv-python-headless]` in place of opencv-python; RDKit needs libxrender1."
    )


def _first(*figures: float | None) -> float | None:
    return next((figure for figure in figures if figure is not None), None)
