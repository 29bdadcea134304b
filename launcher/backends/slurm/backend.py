"""The Slurm back end as commands see it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from launcher.backends.slurm import changes, submit, tie
from launcher.backends.slurm.tracking import Tracker
from launcher.backends.watch import Watch
from launcher.errors import usage_error
from launcher.job import Job
from launcher.runs.record import Record, StopReason
from launcher.runs.requests import Request
from launcher.runs.submission import Preview, Submission
from launcher.settings import Settings

if TYPE_CHECKING:
    from launcher.runtime.interface import Process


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
        link = partial(tie.start, submission.id, submission.settings)
        return Watch(link(), relink=link)

    def reconcile(self, record: Record, settings: Settings, release_held: bool = False) -> None:
        """Bring what the allocation has written, and what the controller knows, into the history."""
        self._tracker.reconcile(record, settings)

    def cancel(self, record: Record, settings: Settings, reason: StopReason, force: bool = False) -> None:
        """Have Slurm drop what waits, and signal what runs."""
        self._tracker.cancel(record, settings, reason, force)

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
