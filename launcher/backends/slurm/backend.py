"""The Slurm back end as commands see it, and the process that cancels a tied job when its viewer is gone."""

import select
import socket
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from launcher.backends.detached import DetachedProcess
from launcher.backends.interface import Watch
from launcher.backends.slurm import changes, cluster, submit
from launcher.backends.slurm.spool import SpoolDir, job_name
from launcher.backends.slurm.tracking import Tracker
from launcher.errors import suppress_and_log, usage_error
from launcher.job import Job
from launcher.runs.record import Record, StopReason
from launcher.runs.requests import Request
from launcher.runs.store import History
from launcher.runs.submission import Preview, Submission
from launcher.settings import Settings

if TYPE_CHECKING:
    from launcher.runtime.docker.process import Process


_POLL_S = 0.25


class SlurmBackend:
    """Implements `Backend` for a cluster."""

    def __init__(self) -> None:
        self._tracker = Tracker()

    def with_time_limit(self, job: Job, settings: Settings) -> Job:
        """Return the job as it is: the cluster has limits of its own."""
        return job

    def prepare(self, submission: Submission) -> Preview:
        """Return the batch script."""
        return submit.preview(submission, self._earlier(submission))

    def submit(self, submission: Submission, secrets: Mapping[str, str]) -> Watch:
        """Hand the job to sbatch. A tied job gets a process here that cancels it when the caller is gone."""
        submit.submit(submission, self._earlier(submission), secrets)
        if not submission.tied:
            return Watch()
        link = partial(_tie, submission.id, submission.settings)
        return Watch(link(), relink=link)

    def reconcile(self, record: Record, settings: Settings, release_held: bool = False) -> None:
        """Bring what the allocation has written, and what the controller knows, into the history."""
        self._tracker.reconcile(record, settings)

    def cancel(self, record: Record, settings: Settings, reason: StopReason, force: bool = False) -> None:
        """Have Slurm drop the job's tasks that wait, and signal those that run."""
        record = History(settings.state_dir).get(record.id, with_runs=False)
        if not record.active:
            return
        # A job that starts from now on finds this, and stops by itself. On a full disk, the signal will do.
        with suppress_and_log("leave the request to cancel", OSError):
            SpoolDir(settings.state_dir, record.root).request_stop(record.id, reason)
        name = job_name(record)
        # Never with a task's id: given a filter, scancel takes all waiting tasks with it.
        if record.sweep is None:
            cluster.scancel("--state=PENDING", f"--name={name}")
        ours = [each for each in cluster.own_jobs() if each.name == name and not each.ended]
        ours = [each for each in ours if record.sweep is None or each.id == record.slurm_id]
        if waiting := [each.id for each in ours if each.state not in ("RUNNING", "COMPLETING")]:
            cluster.scancel(*waiting)
        # A plain scancel would allow the site's KillWait instead of the job's stop_grace.
        if running := [cluster.address(each.id, each.number) for each in ours if each.state == "RUNNING"]:
            cluster.scancel("--batch", f"--signal={'QUIT' if force else 'TERM'}", *running)

    def change(self, record: Record, settings: Settings, change: Request) -> None:
        """Have `scontrol` hold, release or update what waits."""
        changes.carry_out(change, record, settings)
        self._tracker.reconcile(record, settings, ask_now=True)

    def watch(self, record: Record, settings: Settings) -> Watch:
        """Return a watch that polls."""
        return Watch()

    def start_process(self, record: Record, command: Sequence[str], terminal: bool) -> "Process":
        """Refuse, and say how Slurm gives a shell."""
        hint = f"`srun --overlap --jobid {record.slurm_id} --pty bash` gives a shell on its node."
        raise usage_error("exec cannot be honoured on Slurm", hint)

    def _earlier(self, submission: Submission) -> list[Record]:
        return [self._tracker.current(other, submission.settings) for other in submission.after]


def _tie(job_id: str, settings: Settings) -> socket.socket | None:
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
            SlurmBackend().cancel(record, settings, StopReason.CANCELLED)
            break
    return 0
