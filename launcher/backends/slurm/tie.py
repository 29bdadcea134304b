"""The process on the login node that cancels a tied job when its viewer is gone."""

import select
import socket

from launcher.backends.detached import DetachedProcess
from launcher.backends.slurm.spool import SpoolDir
from launcher.backends.slurm.tracking import Tracker
from launcher.errors import suppress_and_log
from launcher.runs.record import StopReason
from launcher.runs.store import History
from launcher.settings import Settings

_POLL_S = 0.25


def start(job_id: str, settings: Settings) -> socket.socket | None:
    """Start the process that cancels a tied job when its viewer ends, and return the link to it.

    The process writes to the link as it polls, and closes it when the job has ended.
    """
    if not History(settings.state_dir).get(job_id, with_runs=False).active:
        return None
    spool = SpoolDir(settings.state_dir, job_id)
    with (spool.path / "tie.log").open("ab") as crashes:
        child = DetachedProcess(spool.command("tie"), stderr=crashes.fileno())
    child.reap_when_it_ends()
    return child.link


def cancel_when_viewer_ends(spool: SpoolDir) -> int:
    """Poll the job until it ends, and cancel it if the viewer's link closes first."""
    settings, link, tracker = spool.batch_job().submission.settings, socket.socket(fileno=0), Tracker()
    link.setblocking(False)
    while (record := tracker.current(spool.id, settings)).active:
        with suppress_and_log("wake the viewer", OSError):
            link.send(b".")
        if select.select([link], [], [], _POLL_S)[0]:  # The viewer sends nothing, so this is its end.
            tracker.cancel(record, settings, StopReason.CANCELLED)
            break
    return 0
