"""Decides whether a job that asks for GPUs runs on the CPU instead."""

from launcher.job import Job

CPU_IMAGE = "pyg-launch-cpu"


def fallback_image(job: Job, require_gpu: bool, has_driver: bool) -> str | None:
    """Return the image for running on the CPU, or None if the job keeps its own.

    Only a machine with no NVIDIA driver at all falls back. A broken driver or card is an error.
    """
    return job.cpu_fallback if job.gpus.count and not has_driver and not require_gpu else None


def fallback_warning(subject: str, image: str) -> str:
    """Word the warning for a job that falls back. `subject` is as in `this host has`."""
    return f"{subject} no NVIDIA GPU, so the job runs on the CPU, in {image}"
