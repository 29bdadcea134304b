"""A look at each allocated node, and the verdict on what it shows."""

import json
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec

from launcher.compat import judge
from launcher.errors import Exit, LaunchError
from launcher.host import Gpu, Host
from launcher.runs.record import Failure, failure
from launcher.runs.submission import Submission
from launcher.slurm.mailbox import Mailbox
from launcher.units import format_size

_MARK = b"pyg-launch node: "


@dataclass(frozen=True)
class Node:
    rank: int
    name: str
    hostname: str
    free_port: int
    host: Host
    """With the job's cards alone, in its order."""
    error: Failure | None = None


def look(mailbox: Mailbox) -> int:
    """Runs as a task on each node, with the job's cards."""
    with socket.create_server(("", 0)) as probe:
        port = probe.getsockname()[1]
    node = Node(int(os.environ["SLURM_NODEID"]), os.environ["SLURMD_NODENAME"], socket.gethostname(), port, Host())
    if mailbox.order().record.job.gpus.count:
        from launcher.host.nvml import Driver

        try:
            host = Driver().read()
            gpus = granted(host.gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
            node = replace(node, host=replace(host, gpus=gpus, distances={}))
        except LaunchError as error:
            node = replace(node, error=failure(error))
    os.write(1, b"\n" + _MARK + msgspec.json.encode(node) + b"\n")
    return 0


def granted(gpus: Sequence[Gpu], visible: str | None) -> tuple[Gpu, ...]:
    """Slurm's numbers count the cards that the job's cgroup shows, as NVML's do there. MIG goes by UUID."""
    names = [gpu.uuid for gpu in gpus] if visible is None else visible.split(",")
    return tuple(replace(gpu, processes=()) for name in names for gpu in gpus if name in (gpu.number, gpu.uuid))


def parse(output: bytes) -> list[Node]:
    """A site's prolog may print into the same stream."""
    lines = [line.removeprefix(_MARK) for line in output.splitlines() if line.startswith(_MARK)]
    return sorted((msgspec.convert(json.loads(line), Node) for line in lines), key=lambda node: node.rank)


def falls_back(nodes: Sequence[Node], submission: Submission) -> bool:
    job = submission.job
    allowed = job.gpus.count != 0 and job.cpu_fallback is not None and not submission.require_gpu
    return allowed and all(node.host.driver is None and not node.error for node in nodes)


def check(nodes: Sequence[Node], submission: Submission, image_env: Mapping[str, str]) -> Iterator[str]:
    """Yields warnings. One unfit card refuses the job, since Slurm's choice leaves no other to take."""
    for node in nodes:
        try:
            yield from (f"{node.name}: {warning}" for warning in _check(node, submission, image_env))
        except LaunchError as error:
            hint = f"{error.hint}\nslurm.partition or slurm.constraint chooses other nodes."
            raise LaunchError(Exit.UNFIT, error.kind, f"{node.name}: {error.message}", hint) from None


def _check(node: Node, submission: Submission, image_env: Mapping[str, str]) -> Iterator[str]:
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
