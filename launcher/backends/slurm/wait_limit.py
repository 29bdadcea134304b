"""`--wait` on a cluster. The login node and the allocation both ask, since either may be the first to know."""

from dataclasses import replace

from launcher.backends.slurm.spool import SETUP, BatchJob
from launcher.errors import Exit, LaunchError
from launcher.runs.record import root_of
from launcher.units import format_duration


def overdue(batch_job: BatchJob, now: float) -> LaunchError | None:
    """Return the error if --wait is up. It counts from the end of whatever had to go first, to the first start."""
    submission, spool = batch_job.submission, batch_job.spool
    if submission.wait is None or any(name.endswith(".running") for name in spool.names()):
        return None
    before = [replace(spool, id=root_of(other)).path / f"{other}.ended" for other in submission.after]
    before += [spool.path / f"{SETUP}.ended"] * batch_job.with_setup
    if not all(file.exists() for file in before):
        return None
    if now <= max([batch_job.record.submitted_at, *(file.stat().st_mtime for file in before)]) + submission.wait:
        return None
    message = f"Slurm did not start the job within {format_duration(submission.wait)}"
    return LaunchError(Exit.BUSY, "busy", message, "Try later, or allow more time with --wait.")
