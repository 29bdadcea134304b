"""The diagnosis of an attempt that has ended."""

import re

from launcher.diagnosis import hints
from launcher.diagnosis.evidence import Diagnosis, Evidence
from launcher.diagnosis.final_error import STOPPED, error_text
from launcher.diagnosis.signatures import NO_CUDA, SIGNATURES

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
            return Diagnosis(row.cause, row.hint if isinstance(row.hint, str) else row.hint(evidence, text))
    return None
