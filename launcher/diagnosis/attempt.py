"""The cause of an attempt's failure or of its time-out, and what the launcher itself saw of it."""

import re
import shutil
from collections.abc import Mapping

from msgspec import Struct

from launcher.diagnosis import hints
from launcher.diagnosis.evidence import Diagnosis, Evidence
from launcher.diagnosis.final_error import STOPPED, error_text
from launcher.diagnosis.signatures import NO_CUDA, SIGNATURES
from launcher.errors import suppress_and_log
from launcher.host import as_devices
from launcher.units import format_duration, format_size

RETRYABLE = frozenset(
    {
        "cuda_oom",
        "dataset_download",
        "engine_restart",
        "gpu_access_lost",
        "gpu_busy",
        "gpu_fault",
        "nccl_timeout",
        "port_in_use",
    }
)
"""Causes that a retry can fix."""

_SIGNS_OF_A_KILLED_PROCESS = ("nccl_error", "nccl_timeout", "segfault", "worker_died")

_NEARLY_ALL = 0.9
_START_UP = 0.25
"""The part of the run in which a job that then hangs may have worked."""
_COMPUTING_CORES = 0.1

_PACKAGES = ("python", "torch", "torch_geometric")


def diagnose(evidence: Evidence) -> Diagnosis | None:
    """Name the cause of a failure.

    Returns None for an unknown failure, and for a success unless CUDA could not start.
    """
    if re.search(NO_CUDA, evidence.output):
        return Diagnosis("driver", hints.driver(evidence, evidence.output))
    # The entrypoint says this to every job without a GPU, too.
    if evidence.gpus and "WARNING: The NVIDIA Driver was not detected" in evidence.output:
        hint = "The container got no NVIDIA driver, so no work was done on a GPU. Run `launch doctor`."
        return Diagnosis("driver", hint)
    if evidence.exit_code == 0:
        return None
    diagnosis = None if evidence.exit_code in STOPPED else _recognise(evidence)
    # Also when the kernel chose a worker, and the job went down with an exit code of its own.
    if evidence.oom_killed and (diagnosis is None or diagnosis.cause in _SIGNS_OF_A_KILLED_PROCESS):
        return Diagnosis("host_oom", hints.host_oom(evidence, ""))
    return diagnosis


def _recognise(evidence: Evidence) -> Diagnosis | None:
    text = error_text(evidence.output)
    for row in SIGNATURES:
        is_said = (
            re.search(row.pattern, text) and re.search(row.within, text) and re.search(row.context, evidence.output)
        )
        if is_said and (row.condition is None or row.condition(evidence)):
            return row.diagnosis(evidence, text)
    return None


class Progress(Struct, frozen=True):
    """The signs of progress in an attempt, up to the moment when it was told to stop."""

    ran_s: float
    silent_s: float
    """Since its last output."""
    working_s: float = 0
    """For how long its cards' load was unlike that of a kernel that only waits."""
    opened_cards: bool = True
    cores: float | None = None
    """How many it kept busy on average."""


def diagnose_timeout(evidence: Evidence, progress: Progress) -> Diagnosis | None:
    """Return `stalled` for a job that seems to have hung between consumer cards, and None for one that was slow.

    A collective that hangs spins, so such a job is not idle.
    """
    is_silent = progress.silent_s >= _NEARLY_ALL * progress.ran_s
    worked_on_gpu = progress.working_s > _START_UP * progress.ran_s
    worked_on_cpu = not progress.opened_cards and (progress.cores or 0) >= _COMPUTING_CORES
    if not evidence.may_hang_in_p2p or not is_silent or worked_on_gpu or worked_on_cpu:
        return None
    return Diagnosis(
        "stalled",
        f"It printed nothing for the last {format_duration(round(progress.silent_s))} of its run, on "
        f"{len(evidence.gpus)} consumer cards. NCCL often hangs between such cards at its first collective operation.\n"
        "Try NCCL_P2P_DISABLE=1, as `env: {NCCL_P2P_DISABLE: 1}`. "
        "If the job is only quiet, raise `timeout`.",
    )


def describe_observed(evidence: Evidence, packages: Mapping[str, str], output_dir: str) -> str:
    """Name the attempt's cards and their memory, its RAM and disk, and the versions that it ran with."""
    figures = {"peak {}": evidence.peak_mib, "share {}": evidence.share_mib, "{} free": evidence.free_mib}
    cards = [as_devices(evidence.gpus)]
    cards += (words.format(format_size(mib)) for words, mib in figures.items() if mib is not None)
    machine = [f"RAM limit {format_size(evidence.ram_mib)}"] if evidence.ram_mib else []
    if evidence.oom_killed:
        machine.append("the kernel killed a process for lack of RAM")
    with suppress_and_log("measure the output's disk", OSError):
        machine.append(f"{format_size(shutil.disk_usage(output_dir).free // 2**20)} free on the output's disk")
    versions = [evidence.image, *(f"{name} {packages[name]}" for name in _PACKAGES if name in packages)]
    if evidence.gpus and evidence.host and evidence.host.driver:
        versions.append(f"driver {evidence.host.driver}")
    return "; ".join(text for part in (cards, machine, versions) if (text := ", ".join(filter(None, part))))
