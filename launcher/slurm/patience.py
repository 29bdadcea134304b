"""`--wait` on a cluster. The login node and the allocation both ask, since either may be the first to know."""

from contextlib import suppress
from dataclasses import replace

from launcher.errors import Exit, LaunchError
from launcher.runs.record import root_of
from launcher.slurm.mailbox import SETUP, Order
from launcher.units import format_duration


def overdue(order: Order, now: float) -> LaunchError | None:
    """--wait counts from the end of whatever had to go first, and only until the first start."""
    submission, mailbox = order.submission, order.mailbox
    if submission.wait is None or any(name.endswith(".running") for name in mailbox.names()):
        return None
    before = [replace(mailbox, id=root_of(other)).path / f"{other}.ended" for other in submission.after]
    before += [mailbox.path / f"{SETUP}.ended"] * order.with_setup
    with suppress(FileNotFoundError):
        if now > max([order.record.submitted_at, *(file.stat().st_mtime for file in before)]) + submission.wait:
            message = f"Slurm did not start the job within {format_duration(submission.wait)}"
            return LaunchError(Exit.BUSY, "busy", message, "Try later, or allow more time with --wait.")
    return None
