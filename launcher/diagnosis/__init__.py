"""Why a job or the engine failed and what to do next, from their own words. Never a guess."""

from launcher.diagnosis.engine import diagnose_engine
from launcher.diagnosis.evidence import Diagnosis, Evidence, Failure
from launcher.diagnosis.final_error import find_failure
from launcher.diagnosis.job import RETRYABLE, diagnose
from launcher.diagnosis.observed import describe_observed
from launcher.diagnosis.oom import Oom, last_oom
from launcher.diagnosis.scripts import device_warnings, spawns_workers
from launcher.diagnosis.stall import Progress, diagnose_timeout

__all__ = [
    "RETRYABLE",
    "Diagnosis",
    "Evidence",
    "Failure",
    "Oom",
    "Progress",
    "describe_observed",
    "device_warnings",
    "diagnose",
    "diagnose_engine",
    "diagnose_timeout",
    "find_failure",
    "last_oom",
    "spawns_workers",
]
