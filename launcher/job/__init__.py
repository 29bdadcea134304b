"""Job files: their keys, their loader, and the command that they describe."""

from launcher.job.model import (
    CACHE_DIR,
    DATA_DIR,
    DEFAULT_IMAGE,
    GUARD_DIR,
    MAX_RUNS,
    OUTPUT_DIR,
    PROJECT_DIR,
    Command,
    Gpus,
    Job,
    Mount,
    Prepare,
    Slurm,
)

__all__ = [
    "CACHE_DIR",
    "DATA_DIR",
    "DEFAULT_IMAGE",
    "GUARD_DIR",
    "MAX_RUNS",
    "OUTPUT_DIR",
    "PROJECT_DIR",
    "Command",
    "Gpus",
    "Job",
    "Mount",
    "Prepare",
    "Slurm",
]
