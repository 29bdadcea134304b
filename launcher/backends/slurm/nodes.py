"""Reads the driver and GPUs of each allocated node, and judges them against the image."""

import os
import socket
from collections.abc import Iterator, Mapping, Sequence

import msgspec
from msgspec import Struct

from launcher.backends.slurm.spool import SpoolDir
from launcher.compat import judge
from launcher.errors import Exit, LaunchError
from launcher.host import Gpu, Host
from launcher.runs.record import RecordedError
from launcher.runs.submission import Submission
from launcher.units import format_size
from launcher.values import replace

_MARK = b"pyg-launch node: "


class NodeReport(Struct, frozen=True):
    """What one node of an allocation has reported."""

    rank: int
    name: str
    hostname: str
    free_port: int
    host: Host
    """With the job's cards alone, in its order."""
    error: RecordedError | None = None


def report(spool: SpoolDir) -> int:
    """Print this node's driver and the job's cards on it. It runs as a task on each node."""
    with socket.create_server(("", 0)) as probe:
        port = probe.getsockname()[1]
    rank, name = int(os.environ["SLURM_NODEID"]), os.environ["SLURMD_NODENAME"]
    node = NodeReport(rank, name, socket.gethostname(), port, Host())
    if spool.batch_job().record.job.gpus.count:
        from launcher.host.gpu_reader import GpuReader  # The login node needs no NVML.

        try:
            host = GpuReader().read()
            gpus = granted(host.gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
            node = replace(node, host=replace(host, gpus=gpus, distances={}))
        except LaunchError as error:
            node = replace(node, error=RecordedError.of(error))
    os.write(1, b"\n" + _MARK + msgspec.json.encode(node) + b"\n")
    return 0


def granted(gpus: Sequence[Gpu], visible: str | None) -> tuple[Gpu, ...]:
    """Return the job's cards. Slurm's numbers count those that the job's cgroup shows, as NVML's do there."""
    names = [gpu.uuid for gpu in gpus] if visible is None else visible.split(",")
    return tuple(replace(gpu, processes=()) for name in names for gpu in gpus if name in (gpu.number, gpu.uuid))


def parse(output: bytes) -> list[NodeReport]:
    """Read the nodes' reports from a step's output, into which a site's prolog may print too."""
    lines = [line.removeprefix(_MARK) for line in output.splitlines() if line.startswith(_MARK)]
    return sorted((msgspec.json.decode(line, type=NodeReport) for line in lines), key=lambda node: node.rank)


def check(nodes: Sequence[NodeReport], submission: Submission, image_env: Mapping[str, str]) -> Iterator[str]:
    """Yield warnings about the nodes. One unfit card refuses the job, since Slurm's choice leaves no other."""
    for node in nodes:
        try:
            yield from (f"{node.name}: {warning}" for warning in _check(node, submission, image_env))
        except LaunchError as error:
            hint = f"{error.hint}\nslurm.partition or slurm.constraint chooses other nodes."
            raise LaunchError(Exit.UNFIT, error.kind, f"{node.name}: {error.message}", hint) from None


def _check(node: NodeReport, submission: Submission, image_env: Mapping[str, str]) -> Iterator[str]:
    job = submission.job
    if node.error:
        raise LaunchError(Exit.UNFIT, node.error.kind, node.error.message, node.error.hint)
    verdict = judge(job.image, image_env, node.host)
    if submission.skip_compat:
        verdict = verdict.overridden()
    if not verdict.gpus or not all(each.ok for each in verdict.gpus):
        raise verdict.refusal()
    needed = job.gpus.memory_mib if isinstance(job.gpus.memory_mib, int) else 0
    for gpu in node.host.gpus:
        if gpu.total_mib and gpu.total_mib < needed:
            message = f"{gpu} has {format_size(gpu.total_mib)}, and gpus.memory asks for {format_size(needed)}"
            raise LaunchError(Exit.UNFIT, "too_small", message, "Ask for less, or for larger cards.")
    yield from verdict.warnings
    yield from (each.warning for each in verdict.gpus if each.warning)
